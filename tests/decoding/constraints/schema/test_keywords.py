"""Keywords that the mask enforces alone, and those that it leaves to the check."""

import json

import pytest

from decoding.constraints.schema import Note, Schema
from tests.decoding.constraints.schema.masks import obj

INT, STR = {"type": "integer"}, {"type": "string"}
DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"

# A schema, values that it allows, and values that it forbids.
EXACT = {
    "enum-prefixes": ({"items": {"enum": [1, 12, "a", "ab"]}}, [[1, 12, 1], ["ab", "a"]], [[2], [121], ["b"]]),
    "enum-and-type": ({"enum": [1, "a", "bb", None], "type": "string", "minLength": 2}, ["bb"], [1, "a", None]),
    "const-object": ({"const": {"a": [1], "b": None}}, [{"b": None, "a": [1]}], [{"a": [1]}, {"a": [], "b": None}]),
    "all-of": ({"allOf": [INT | {"minimum": 3}, {"maximum": 5}]}, [3, 5], [2, 6, "x"]),
    "one-of-overlap": ({"oneOf": [{"multipleOf": 1}, {"minimum": 2}], "type": "number"}, [1, 2.5], [3, 1.5]),
    "one-of-keys": (
        obj({"a": INT, "b": INT}, oneOf=[{"required": ["a"]}, {"required": ["b"]}]),
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "not": (STR | {"not": {"anyOf": [{"const": "root"}, {"pattern": "^_"}]}}, ["roots", "a_"], ["root", "_a"]),
    "if": (
        obj({"k": {"enum": ["x", "y"]}, "v": {}}, "kv")
        | {"if": obj({"k": {"const": "x"}}), "then": obj({"v": INT}), "else": obj({"v": STR})},
        [{"k": "x", "v": 1}, {"v": "s", "k": "y"}],
        [{"v": "s", "k": "x"}, {"k": "y", "v": 1}],
    ),
    "dispatch": (
        obj({"t": {"enum": [f"v{i}" for i in range(15)]}}, "t")
        | {"allOf": [{"if": obj({"t": {"const": f"v{i}"}}), "then": {"required": [f"g{i}"]}} for i in range(15)]},
        [{"t": "v14", "g14": 1}],
        [{"t": "v14", "g13": 1}],
    ),
    "dependent-required": (
        obj({"a": INT, "b": INT}, dependentRequired={"a": ["b"]}),
        [{}, {"b": 1}, {"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "dependencies": (
        obj({"a": INT, "b": {}}, dependencies={"a": obj({"b": STR})}) | {"$schema": DRAFT_7},
        [{"b": 1}, {"b": "x", "a": 1}],
        [{"b": 1, "a": 1}],
    ),
    "unique-enum": ({"items": {"enum": ["a", "b", 1]}, "uniqueItems": True}, [[1, "b", "a"], []], [["a", 1, "a"]]),
    "unique-range": ({"items": INT | {"minimum": 0, "maximum": 6}, "uniqueItems": True}, [[6, 0]], [[1, 1], [7]]),
    "contains": (
        {"contains": {"const": 1}, "minContains": 2, "maxContains": 3, "maxItems": 4},
        [[1, 0, 1], [0, 1, 1, 1]],
        [[1], [1, 1, 1, 1], [0, 0, 0, 1, 1]],
    ),
    "tuple": ({"prefixItems": [INT, STR], "items": False, "minItems": 1}, [[1], [1, "a"]], [[], ["a"], [1, "a", 1]]),
    "old-tuple": ({"items": [INT], "additionalItems": STR}, [[1, "a"]], [[1, 1]]),
    "property-counts": (
        obj({"a": INT, "b": INT, "c": INT}, "a", minProperties=2, maxProperties=2),
        [{"c": 1, "a": 1}],
        [{"a": 1}, {"b": 1, "c": 1}, {"a": 1, "b": 1, "c": 1}],
    ),
    "counted-map": ({"type": "object", "minProperties": 2}, [{"x": 1, "y": 2, "z": 3}], [{"x": 1}]),
    "property-names": ({"propertyNames": {"pattern": "^[a-z]+$", "maxLength": 2}}, [{"ab": 1}], [{"abc": 1}, {"A": 1}]),
    "pattern-properties": (
        {"patternProperties": {"^x": INT, "y$": {"minimum": 5}}, "additionalProperties": False},
        [{"x": 1, "xy": 5, "y": "s"}],
        [{"xy": 1}, {"x": "s"}, {"z": 1}],
    ),
    "unevaluated": ({"allOf": [obj({"a": INT})], "unevaluatedProperties": STR}, [{"a": 1, "z": "s"}], [{"z": 1}]),
    "root-ref": (
        obj({"kids": {"type": "array", "items": {"$ref": "#"}}}),
        [{"kids": [{"kids": [{}]}]}],
        [{"kids": [1]}],
    ),
    "ref-into-properties": (obj({"a/b": INT, "c": {"$ref": "#/properties/a~1b"}}), [{"c": 1}], [{"c": "s"}]),
    "ref-into-components": ({"$ref": "#/components/schemas/A", "components": {"schemas": {"A": INT}}}, [1], ["s"]),
    "ref-by-anchor": ({"$ref": "#n", "$defs": {"x": INT | {"$anchor": "n"}}, "maximum": 3}, [3], [4, "s"]),
    "draft-7-ref-hides-siblings": (
        {"$schema": DRAFT_7, "$ref": "#/definitions/n", "definitions": {"n": INT}, "maximum": 3},
        [4],
        ["s"],
    ),
    "draft-4-bound": (INT | {"$schema": DRAFT_4, "minimum": 1, "exclusiveMinimum": True}, [2], [1]),
    "openapi-bound": (INT | {"maximum": 1, "exclusiveMaximum": True}, [0], [1]),
    "nullable": (STR | {"nullable": True}, ["a", None], [1]),
    "unknown-format": (STR | {"format": "postcode"}, ["anything"], [1]),
    "newer-format": (
        STR | {"$schema": DRAFT_7, "format": "uuid"},
        ["-".join("a" * n for n in (8, 4, 4, 4, 12))],
        ["x"],
    ),
    "huge-lengths": (STR | {"minLength": 2, "maxLength": 2**63}, ["ab"], ["a"]),
    "length-in-characters": (STR | {"minLength": 3, "maxLength": 3}, ['🌱"\n'], ["🌱🌱", "abcd"]),
    "unanchored": (STR | {"pattern": "[0-9]{2}", "maxLength": 6}, ["Q42x"], ["4x2", "abcde42"]),
    "half-anchored": (STR | {"pattern": "^a|b$"}, ["ax", "xb"], ["xa", "bx"]),
    "lookahead": (STR | {"pattern": "^(?!-)(?!.*--)[a-z-]{3,10}$"}, ["herb-row"], ["-abc", "a--b"]),
    "password": (STR | {"pattern": r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d).{8,}$"}, ["abcDEF12"], ["abcdef12", "aB1"]),
    "escaped-in-pattern": (STR | {"pattern": '^["\\\\\n/]+$'}, ['"\\\n/'], ["n"]),
    "loose-pattern": (STR | {"$schema": DRAFT_7, "pattern": r"^[\w-.]+{x}\Z"}, ["a-b.c{x}"], ["a b{x}", "a{x}y"]),
    "steps": ({"type": "number", "multipleOf": 0.25}, [-1.75, 1000, 2.5], [0.1]),
    "round-steps": (INT | {"multipleOf": 250}, [0, -250, 12_750], [25, 1_025]),
    "remainder": (INT | {"multipleOf": 7}, [0, -14, 7_000_000_007], [8]),
}

# A schema, the keyword that is left to the check, a valid value and an invalid one.
CHECKED = {
    "unique-strings": ({"items": STR, "uniqueItems": True}, "uniqueItems", ["a", "b"], ["a", "a"]),
    "backreference": (STR | {"pattern": r"^(.)\1$"}, "pattern", "aa", "ab"),
    "word-boundary": (STR | {"pattern": r"\bcat\b"}, "pattern", "a cat", "cats"),
    "costly-pattern": (STR | {"pattern": r"^(.{1,50} ?){1,50}$"}, "pattern", "a b", "a" * 2600),
    "not-a-map-of": ({"not": {"additionalProperties": INT}}, "not", {"a": "s"}, {"a": 1}),
    "large-step": (INT | {"multipleOf": 123_456_789}, "multipleOf", 246_913_578, 123_456_790),
    "uneven-step": ({"type": "number", "multipleOf": 0.07}, "multipleOf", 0.14, 0.15),
    "regex-format": (STR | {"format": "regex"}, "format", "a+", "(a"),
}


@pytest.mark.parametrize("name", EXACT)
def test_the_mask_alone_enforces(mask, name):
    document, valid, invalid = EXACT[name]
    masked = mask(document)
    assert not masked.schema.needs_check
    for value in valid + invalid:
        is_valid = any(value is other for other in valid)
        assert masked.allows(value) == is_valid, value
        assert (masked.schema.check(json.dumps(value).encode()) is None) == is_valid, value


@pytest.mark.parametrize("name", CHECKED)
def test_a_wider_mask_is_noted_and_checked(mask, name):
    document, keyword, valid, invalid = CHECKED[name]
    masked = mask(document)
    assert masked.schema.needs_check
    assert [note.keyword for note in masked.schema.notes] == [keyword]
    assert masked.allows(valid) and masked.allows(invalid)
    assert masked.schema.check(json.dumps(valid).encode()) is None
    assert masked.schema.check(json.dumps(invalid).encode()).keyword == keyword


@pytest.mark.parametrize(
    "impossible",
    [
        {"type": "array", "enum": ["a", "b"]},
        INT | {"minimum": 1, "maximum": 6, "multipleOf": 7},
        STR | {"pattern": "^[a-z]+$", "allOf": [{"pattern": "[0-9]"}]},
        {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "minItems": 3},
        obj({"next": {"$ref": "#/properties/bad"}}, ["next"]),
    ],
)
def test_an_impossible_property_is_masked_out_or_sinks_the_schema(mask, impossible):
    masked = mask(obj({"bad": impossible, "good": INT}))
    assert masked.schema.notes == [Note("/properties/bad", "properties", "unsatisfiable")]
    assert masked.allows({"good": 1}) and masked.after('{"b') is None
    assert not masked.schema.needs_check
    assert not Schema(obj({"bad": impossible}, ["bad"])).is_satisfiable
