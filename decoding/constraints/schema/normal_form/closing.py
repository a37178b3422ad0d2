"""Closes an object that declares properties to keys that the schema never names."""

from dataclasses import replace

from decoding.constraints.schema import limits
from decoding.constraints.schema.document import Subschema
from decoding.constraints.schema.normal_form.shapes import NEVER, KeyRule, Node, Not, Object, Shape

_MAX_SHARED_KEYS = 64


def close(shapes: list[Shape], node: Node) -> list[Shape]:
    """An object that declares no properties stays open, as a free-form map."""
    closable = {shape for shape in shapes if isinstance(shape, Object) and shape.evaluated and not shape.evaluates_all}
    if not closable:
        return shapes
    names = _declared_names(node)
    # In a very wide union, each branch keeps to its own keys: they all fit in the mask that way.
    shares = len(closable) == 1 or len(names) <= min(_MAX_SHARED_KEYS, limits.MAX_UNION_WEIGHT // len(closable))
    return [
        _closed(shape, names if shares or shape.unenforced else [])
        if isinstance(shape, Object) and shape in closable
        else shape
        for shape in shapes
    ]


def _closed(shape: Object, names: list[str]) -> Object:
    properties = shape.properties | {name: shape.value(name) for name in names}
    if shape.low > sum(node is not NEVER for node in properties.values()) and not shape.evaluated_patterns:
        return shape  # `minProperties` asks for extra keys.
    rules = (*shape.rules, KeyRule(shape.evaluated_patterns, True, NEVER))
    return replace(shape, properties=properties, rules=rules)


def _declared_names(node: Node) -> list[str]:
    """The keys named by any subschema that applies to this value, in whichever branch."""
    names: list[str] = []
    terms, seen = list(node), set(node)
    for term in terms:
        inner = term.node if isinstance(term, Not) else term.in_place if isinstance(term, Subschema) else ()
        terms += [other for other in inner if other not in seen]
        seen.update(inner)
        if isinstance(term, Subschema):
            names += [*term.keywords.get("properties", ()), *term.keywords.get("required", ())]
            for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
                for name, needs in term.keywords.get(keyword, {}).items():
                    names += [name, *needs] if isinstance(needs, list) else [name]
    return list(dict.fromkeys(names))
