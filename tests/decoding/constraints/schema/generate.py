"""Seeded random schemas and values."""

import random

_NAMES = ["city", "unit", "count", "tags", "id", "a", "ab", "né", 'q"t', "is on", "x/y"]
_CONSTANTS = ["north", "no", "", "é✿", 'say "hi"', "a\\b", "null", 1, 12, -3, 2.5, True, False, None]
_PATTERNS = [r"^[a-z]{2,5}$", r"^\d{3}-\d{2}$", r"^(?!-)[a-c-]{1,4}$", r"^(red|green)(-[0-9])?$"]


def random_tool_schema(rng: random.Random) -> dict:
    """An object schema that some value satisfies, that the mask enforces alone, and whose values are short."""
    definitions = {}
    schema = _object(rng, 2, definitions)
    return schema | ({"$defs": definitions} if definitions else {})


def _object(rng, depth, definitions):
    names = rng.sample(_NAMES, rng.randint(1, 4))
    schema = {
        "type": "object",
        "properties": {name: _value(rng, depth - 1, definitions) for name in names},
        "required": [name for name in names if rng.random() < 0.6],
    }
    return schema | ({"additionalProperties": False} if rng.random() < 0.5 else {})


def _value(rng, depth, definitions):
    kind = rng.choice(["scalar"] * 3 + ["object", "array", "set", "union", "ref"]) if depth > 0 else "scalar"
    if kind == "object":
        return _object(rng, depth, definitions)
    if kind == "array":
        items = _value(rng, depth - 1, definitions)
        return {"type": "array", "items": items, "minItems": rng.randint(0, 1), "maxItems": rng.randint(1, 3)}
    if kind == "set":
        return {"type": "array", "items": {"enum": rng.sample(_CONSTANTS[:7], 3)}, "uniqueItems": True}
    if kind == "union":
        return {"anyOf": [_value(rng, depth - 1, definitions), rng.choice([{"type": "null"}, _scalar(rng)])]}
    if kind == "ref":
        target = _object(rng, depth, definitions)
        definitions[name := f"Part{len(definitions)}"] = target
        return {"$ref": f"#/$defs/{name}"}
    return _scalar(rng)


def _scalar(rng):
    low = rng.randint(-20, 20)
    return rng.choice(
        [
            {"type": "boolean"},
            {"enum": rng.sample(_CONSTANTS, rng.randint(1, 4))},
            {"const": rng.choice(_CONSTANTS)},
            {"type": "string", "minLength": rng.randint(0, 2), "maxLength": rng.randint(2, 8)},
            {"type": "string", "pattern": rng.choice(_PATTERNS)},
            {"type": "string", "format": rng.choice(["date", "ipv4"])},
            {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 500)},
            {"type": "integer", "minimum": low, "maximum": low + 40, "multipleOf": rng.randint(2, 9)},
            {"type": "number", "exclusiveMinimum": low / 4, "maximum": low / 4 + rng.randint(1, 9)},
        ]
    )


_KEYS = ["a", "b", "c", "ab"]
_ATOMS = [None, True, False, 0, 1, 2, 3, 12, -1, 1.5, "", "a", "b", "ab", "abc", "1"]
_TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_instance(rng: random.Random, depth: int = 2):
    """A value over the few keys and atoms that `random_tangled_schema` talks about."""
    roll = rng.random() if depth else 0
    if roll < 0.35:
        return rng.choice(_ATOMS)
    if roll < 0.6:
        return [random_instance(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return {key: random_instance(rng, depth - 1) for key in rng.sample(_KEYS, rng.randint(0, 3))}


def random_tangled_schema(rng: random.Random, depth: int = 3, is_nested: bool = False):
    """Any keywords, thrown together. The result may be unsatisfiable, or need the check."""
    if rng.random() < 0.05:
        return rng.random() < 0.7
    if is_nested and rng.random() < 0.05:
        return {"$ref": "#"}

    def same():
        return random_tangled_schema(rng, depth - 1, is_nested)

    def inner():
        return random_tangled_schema(rng, depth - 1, True)

    def keys():
        return rng.sample(_KEYS, rng.randint(1, 2))

    def count():
        return rng.randint(0, 3)

    def pattern():
        return rng.choice(["^a", "b$", "b", "^[ab]*$", "^(?!ab).", "^.$|c"])

    makers = {
        "type": lambda: rng.sample(_TYPES, rng.randint(1, 3)),
        "enum": lambda: [random_instance(rng, 1) for _ in range(3)],
        "const": lambda: random_instance(rng, 1),
        "required": keys,
        "pattern": pattern,
        "multipleOf": lambda: rng.choice([2, 3, 0.5]),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {rng.choice(_KEYS): keys()},
    }
    for noun in ("imum", "Length", "Items", "Properties", "Contains"):
        makers |= {"min" + noun: count, "max" + noun: count}
    makers |= {"exclusiveMinimum": count, "exclusiveMaximum": count}
    groups = [[name] for name in makers] + [["type"]] * 4
    if depth:
        makers |= dict.fromkeys(["not", "if", "then", "else"], same)
        makers |= dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: [same() for _ in range(rng.randint(1, 3))])
        lone = ["items", "contains", "additionalProperties", "propertyNames"]
        lone += ["unevaluatedProperties", "unevaluatedItems"]
        makers |= dict.fromkeys(lone, inner)
        makers["properties"] = lambda: {key: inner() for key in keys()}
        makers["patternProperties"] = lambda: {pattern(): inner()}
        makers["prefixItems"] = lambda: [inner() for _ in range(rng.randint(1, 2))]
        makers["dependentSchemas"] = lambda: {rng.choice(_KEYS): same()}
        groups += [[name] for name in (*lone, "patternProperties", "prefixItems", "dependentSchemas")]
        groups += [["not"], ["allOf"], ["anyOf"], ["oneOf"], ["if", "then", "else"], ["properties"]] * 3
        groups += [["properties", "required"], ["contains", "minContains", "maxContains"]]
    return {name: makers[name]() for group in rng.sample(groups, rng.randint(1, 3)) for name in group}
