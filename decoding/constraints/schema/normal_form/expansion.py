"""Reads keywords into shapes, and multiplies out references and combinators."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any

from decoding.constraints.schema import limits
from decoding.constraints.schema.document import Document, Subschema
from decoding.constraints.schema.errors import Note, SchemaError, SchemaLimitError
from decoding.constraints.schema.normal_form.shapes import (
    ANY,
    NEVER,
    Array,
    Bound,
    Constant,
    Contains,
    KeyRule,
    Node,
    Not,
    Number,
    Object,
    Shape,
    String,
    StringCondition,
    Term,
    Word,
    common_multiple,
    exact,
    intersect,
    join,
    kind,
    matches_any,
    negate,
    weight,
    widened,
)
from decoding.constraints.schema.string_formats import BASE64_PATTERN, KNOWN_FORMATS

_WORDS = {text: Word(text=text) for text in ("null", "true", "false")}
_NON_OBJECTS: list[Shape] = [String(), Number(), Array(), *_WORDS.values()]
_EVERYTHING: list[Shape] = [Object(), *_NON_OBJECTS]
_TYPES = ("object", "string", "number", "array", "null", "boolean")
_MAX_SUBSET_BRANCHES = 4


class Expander:
    """Never looks into the value of a property or an item, so it ends on recursive schemas."""

    def __init__(self, document: Document, max_weight: int, max_steps: int) -> None:
        self.max_weight = max_weight
        self._document = document
        self._max_steps = max_steps
        self._budget = limits.Budget(max_steps)
        self._shapes: dict[Node, list[Shape]] = {ANY: _EVERYTHING, NEVER: []}

    def spend(self, num_steps: int, path: str = "") -> None:
        if not self._budget.spend(num_steps):
            raise SchemaLimitError(f"the schema takes more than {self._max_steps:,} steps to compile", path)

    def node(self, raw: dict[str, Any] | bool) -> Node:
        while isinstance(raw, dict):
            subschema = self._document.subschema(raw)
            if len(subschema.keywords) != 1 or subschema.targets.get("$ref") is None:
                return (subschema,) if subschema.keywords else ANY
            raw = subschema.targets["$ref"]
        return ANY if raw else NEVER

    def shapes(self, node: Node) -> list[Shape]:
        shapes = self._shapes.get(node)
        if shapes is None:
            if len(node) == 1:
                shapes = self._expand(node[0])
            else:
                shapes = _EVERYTHING
                for term in node:
                    origin = term.origin if isinstance(term, Not) else Note(term.path, "allOf")
                    shapes = self._product(shapes, self.shapes((term,)), origin)
            self._shapes[node] = shapes
        return shapes

    def _product(self, ours: list[Shape], theirs: list[Shape], origin: Note) -> list[Shape]:
        """If the product grows too large, `theirs` is left to the check."""
        if ours is _EVERYTHING or theirs is _EVERYTHING:
            return theirs if ours is _EVERYTHING else ours
        by_kind: dict[object, list[Shape]] = {}
        for shape in theirs:
            by_kind.setdefault(kind(shape), []).append(shape)
        ours = [shape for shape in ours if kind(shape) in by_kind]
        room = max(self.max_weight, weight(ours) + weight(theirs))
        work = limits.Budget(20 * room)
        product: list[Shape] = []
        for a in ours:
            for b in by_kind[kind(a)]:
                self.spend(cost := weight([a, b]), origin.path)
                if both := intersect(a, b):
                    product.append(both)
                    room -= weight([both])
                if room < 0 or not work.spend(cost):
                    return [widened(shape, origin) for shape in ours]
        return product

    def _expand(self, term: Term) -> list[Shape]:
        if isinstance(term, Not):
            return [replace(shape, excluded=(term,)) for shape in _EVERYTHING]
        if isinstance(term, Constant):
            return _constants([term.value], term.path)
        shapes = self._typed(term)
        for keyword, union in self._conditions(term):
            shapes = self._product(shapes, union, Note(term.path, keyword))
        if self._document.tracks_evaluation:
            shapes = [self._unevaluated(shape, term) for shape in shapes]
        self.spend(len(shapes), term.path)
        return shapes

    def _typed(self, subschema: Subschema) -> list[Shape]:
        keywords, path = subschema.keywords, subschema.path
        types = keywords.get("type", _TYPES)
        shapes: list[Shape] = []
        for name in [types] if isinstance(types, str) else types:
            if name == "string":
                shapes.append(_string(keywords, path))
            elif name == "object":
                shapes.append(self._object(keywords, path))
            elif name == "array":
                shapes.append(self._array(keywords, path))
            elif name == "null":
                shapes.append(_WORDS["null"])
            elif name == "boolean":
                shapes += [_WORDS["true"], _WORDS["false"]]
            elif name in ("number", "integer"):
                shapes.append(_number(keywords, path, name == "integer", self._document.draft))
            else:
                raise SchemaError(f"{name!r} is not a type", f"{path}/type", "type")
        return shapes

    def _array(self, keywords: dict[str, Any], path: str) -> Array:
        prefix, rest = keywords.get("prefixItems", ()), keywords.get("items")
        if isinstance(rest, list):
            prefix, rest = rest, keywords.get("additionalItems")
        contains = []
        if "contains" in keywords:
            counts = _counts({"minContains": 1} | keywords, "Contains")
            contains.append(Contains(self.node(keywords["contains"]), **counts))
        return Array(
            path=path,
            prefix=tuple(map(self.node, prefix)),
            rest=ANY if rest is None else self.node(rest),
            is_unique=keywords.get("uniqueItems", False),
            contains=tuple(contains),
            num_evaluated=len(prefix) if rest is None else math.inf,
            **_counts(keywords, "Items"),
        )

    def _object(self, keywords: dict[str, Any], path: str) -> Object:
        declared, required = keywords.get("properties", {}), keywords.get("required", ())
        patterns = keywords.get("patternProperties", {})
        self.spend((1 + len(declared) + len(required)) * (1 + len(patterns)), path)
        rules = [KeyRule((pattern,), False, self.node(raw)) for pattern, raw in patterns.items()]
        by_pattern = Object(rules=tuple(rules))
        properties = {name: join(self.node(raw), by_pattern.value(name)) for name, raw in declared.items()}
        rules.append(KeyRule(tuple(patterns), True, self.node(keywords.get("additionalProperties", True))))
        undeclared = Object(rules=tuple(rule for rule in rules if rule.node))
        return Object(
            path=path,
            properties=properties | {name: undeclared.value(name) for name in required if name not in declared},
            required=frozenset(required),
            rules=undeclared.rules,
            names=self.node(keywords.get("propertyNames", True)),
            evaluated=frozenset(declared),
            evaluated_patterns=tuple(patterns),
            evaluates_all="additionalProperties" in keywords,
            **_counts(keywords, "Properties"),
        )

    def _conditions(self, subschema: Subschema) -> Iterator[tuple[str, list[Shape]]]:
        """Unions that a value must also be in. Those that add no alternatives come first."""
        keywords, path = subschema.keywords, subschema.path
        for keyword, target in subschema.targets.items():
            if target is None:
                yield keyword, [widened(shape, Note(path, keyword)) for shape in _EVERYTHING]
            else:
                yield keyword, self.shapes(self.node(target))
        if "const" in keywords:
            yield "const", _constants([keywords["const"]], path)
        if "enum" in keywords:
            yield "enum", _constants(keywords["enum"], path)
        if "not" in keywords:
            yield "not", self.shapes(negate(self.node(keywords["not"]), Note(path, "not")))
        for raw in keywords.get("allOf", ()):
            yield "allOf", self.shapes(self.node(raw))
        if "anyOf" in keywords:
            yield "anyOf", self._any_of([self.node(raw) for raw in keywords["anyOf"]], Note(path, "anyOf"))
        if "oneOf" in keywords:
            yield "oneOf", self._one_of([self.node(raw) for raw in keywords["oneOf"]], Note(path, "oneOf"))
        if "if" in keywords:
            test, then, otherwise = (self.node(keywords.get(name, True)) for name in ("if", "then", "else"))
            yield "if", self.shapes(join(test, then)) + self.shapes(join(negate(test, Note(path, "if")), otherwise))
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, needs in keywords.get(keyword, {}).items():
                names = [name, *needs] if isinstance(needs, list) else [name]
                present: list[Shape] = [Object(properties=dict.fromkeys(names, ANY), required=frozenset(names))]
                if not isinstance(needs, list):
                    present = self._product(present, self.shapes(self.node(needs)), Note(path, keyword))
                yield keyword, [Object(properties={name: NEVER}), *present, *_NON_OBJECTS]

    def _any_of(self, branches: list[Node], origin: Note) -> list[Shape]:
        shapes = list(dict.fromkeys(shape for branch in branches for shape in self.shapes(branch)))
        if not self._document.tracks_evaluation:
            return shapes
        # Every branch that holds counts towards `unevaluated*`, so each set of branches is an alternative.
        overlapping = [b for b in branches if any(isinstance(s, Object | Array) for s in self.shapes(b))]
        if len(overlapping) > _MAX_SUBSET_BRANCHES:
            return [widened(s, origin) if isinstance(s, Object | Array) else s for s in shapes]
        for size in range(2, len(overlapping) + 1):
            for subset in itertools.combinations(overlapping, size):
                together = self.shapes(tuple(dict.fromkeys(itertools.chain(*subset))))
                shapes += [shape for shape in together if isinstance(shape, Object | Array)]
        return shapes

    def _one_of(self, branches: list[Node], origin: Note) -> list[Shape]:
        # Only branches that may share a value exclude each other, so a long list of constants stays linear.
        unions = [self.shapes(branch) for branch in branches]
        holders: dict[tuple[object, object], list[int]] = {}
        for index, union in enumerate(unions):
            for shape in union:
                for value in ("any", *(_listed(shape) or ["unlisted"])):
                    holders.setdefault((kind(shape), value), []).append(index)
        shapes = []
        for index, union in enumerate(unions):
            for shape in union:
                values = ("unlisted", *listed) if (listed := _listed(shape)) else ("any",)
                overlapping = {other for value in values for other in holders.get((kind(shape), value), ())}
                self.spend(len(overlapping) // 8, origin.path)
                excluded = tuple(Not(branches[other], origin) for other in sorted(overlapping - {index}))
                shapes.append(replace(shape, excluded=shape.excluded + excluded) if excluded else shape)
        return shapes

    def _unevaluated(self, shape: Shape, subschema: Subschema) -> Shape:
        keyword = "unevaluatedProperties" if isinstance(shape, Object) else "unevaluatedItems"
        if keyword not in subschema.keywords or not isinstance(shape, Object | Array):
            return shape
        node = self.node(subschema.keywords[keyword])
        if shape.unenforced or (isinstance(shape, Array) and shape.contains):
            return widened(shape, Note(subschema.path, keyword))
        if isinstance(shape, Array):
            prefix = [item if i < shape.num_evaluated else join(item, node) for i, item in enumerate(shape.prefix)]
            rest = shape.rest if shape.num_evaluated == math.inf else join(shape.rest, node)
            return replace(shape, prefix=tuple(prefix), rest=rest, num_evaluated=math.inf)
        if shape.evaluates_all:
            return shape
        patterns = shape.evaluated_patterns
        properties = {
            name: value if name in shape.evaluated or matches_any(name, patterns) else join(value, node)
            for name, value in shape.properties.items()
        }
        rules = (*shape.rules, KeyRule(patterns, True, node))
        return replace(shape, properties=properties, rules=rules, evaluates_all=True)


def _listed(shape: Shape) -> list[object]:
    """A shape's values if it lists them, each wrapped so that none equals a label."""
    return [(value,) for value in shape.values or ()] if isinstance(shape, String | Number) else []


def _counts(keywords: dict[str, Any], noun: str) -> dict[str, Any]:
    high = keywords.get("max" + noun)
    return {"low": int(keywords.get("min" + noun, 0)), "high": math.inf if high is None else int(high)}


def _string(keywords: dict[str, Any], path: str) -> String:
    tests, unenforced = [], []
    if "pattern" in keywords:
        tests.append(StringCondition("pattern", keywords["pattern"]))
    if keywords.get("format") in KNOWN_FORMATS:
        tests.append(StringCondition("format", keywords["format"]))
    if keywords.get("contentEncoding") == "base64":
        tests.append(StringCondition("pattern", BASE64_PATTERN))
    elif str(keywords.get("contentEncoding")).startswith("base"):
        unenforced.append(Note(path, "contentEncoding"))
    if keywords.get("contentMediaType") == "application/json":
        unenforced.append(Note(path, "contentMediaType"))
    return String(path=path, tests=tuple(tests), unenforced=tuple(unenforced), **_counts(keywords, "Length"))


def _number(keywords: dict[str, Any], path: str, is_integer: bool, draft: int) -> Number:
    def bounds(inclusive: str, exclusive: str) -> Iterator[Bound]:
        # In draft 4 the exclusive keyword is a flag on the inclusive one.
        strict = keywords.get(exclusive, False)
        if inclusive in keywords:
            yield Bound(exact(keywords[inclusive]), strict is True)
        if not isinstance(strict, bool):
            yield Bound(exact(strict), True)

    step = exact(keywords["multipleOf"]) if "multipleOf" in keywords else None
    if is_integer:
        step = common_multiple(step, Fraction(1)) if step else Fraction(1)
    return Number(
        path=path,
        low=max(bounds("minimum", "exclusiveMinimum"), default=None),
        high=min(bounds("maximum", "exclusiveMaximum"), key=Bound.as_upper, default=None),
        is_digits_only=is_integer and draft == 4,
        step=step,
    )


def _constants(values: list[Any], path: str) -> list[Shape]:
    shapes: list[Shape] = []
    if strings := tuple(dict.fromkeys(value for value in values if isinstance(value, str))):
        shapes.append(String(path=path, values=strings))
    if numbers := tuple(dict.fromkeys(value for value in values if type(value) in (int, float))):
        shapes.append(Number(path=path, values=numbers))
    for value in values:
        if value is None or isinstance(value, bool):
            shapes.append(_WORDS["null" if value is None else str(value).lower()])
        elif isinstance(value, list):
            prefix = tuple((Constant(item, path),) for item in value)
            shapes.append(Array(path=path, prefix=prefix, low=len(value), high=len(value)))
        elif isinstance(value, dict):
            properties: dict[str, Node] = {name: (Constant(item, path),) for name, item in value.items()}
            rules = (KeyRule((), True, NEVER),)
            shapes.append(Object(path=path, properties=properties, required=frozenset(value), rules=rules))
    return shapes
