"""Schemas that are not valid JSON Schema, read as they were plainly meant."""

import copy
import random

import pytest

from decoding.constraints.schema import Schema, SchemaError
from decoding.constraints.schema.keywords import ALL_KEYWORDS
from decoding.constraints.schema.notation import JSON, PYTHON, XML
from tests.decoding.constraints.schema.generate import random_tangled_schema, random_tool_schema
from tests.decoding.constraints.schema.masks import obj

INT, STR = {"type": "integer"}, {"type": "string"}


@pytest.mark.parametrize(
    ("written", "meant", "keywords"),
    [
        ({"type": "STRING"}, STR, "type"),
        ({"type": "dict"}, {"type": "object"}, "type"),
        ({"type": "float64"}, {"type": "number"}, "type"),
        ({"type": "any"}, {}, "type"),
        ({"type": "str, optional"}, STR, "type"),
        ({"type": ["int", "integer", None]}, {"type": ["integer", "null"]}, "type"),
        ({"type": "Optional[List[int]]"}, {"type": ["array", "null"], "items": INT}, "type"),
        ({"type": "string[]"}, {"type": "array", "items": STR}, "type"),
        ({"type": "Dict[str, int] | None"}, {"type": ["object", "null"]}, "type"),
        ({"type": "date | str"}, STR, "type"),
        ({"type": "INTEGER", "enum": ["1", "2"]}, INT | {"enum": [1, 2]}, "type enum"),
        ({"const": None, "enum": None, "default": None}, {"const": None, "default": None}, "enum"),
        ({"properties": [], "anyOf": [], "required": None}, {}, "properties anyOf required"),
        ({"const": 1, "examples": "1", "description": None}, {"const": 1}, "examples description"),
        ({"maximum": "2.5", "uniqueItems": "True"}, {"maximum": 2.5, "uniqueItems": True}, "maximum uniqueItems"),
        ({"additionalProperties": "false"}, {"additionalProperties": False}, "additionalProperties"),
        ({"items": "str", "oneOf": INT}, {"items": STR, "oneOf": [INT]}, "items oneOf"),
        (obj({"a": "int", "b": None}, "aa"), obj({"a": INT, "b": {}}, "a"), "required properties properties"),
        (
            obj({"a": INT | {"required": True}, "b": INT | {"required": "false"}}),
            obj({"a": INT, "b": INT}, "a"),
            "required required",
        ),
        (obj({"a": INT, "required": ["a"]}), obj({"a": INT}, "a"), "required"),
        (obj([INT | {"name": "a", "required": True}]), obj({"a": INT}, "a"), "properties required"),
        (obj(obj({"a": INT}, "a")), obj({"a": INT}, "a"), "properties"),
        ({"$ref": "#/$defs/Gone", "minimum": 1}, {"minimum": 1}, "$ref"),
        ({"$ref": "#gone"}, {}, "$ref"),
    ],
)
def test_a_loose_keyword_is_read_as_meant_and_reported(written, meant, keywords):
    document = obj({"p": written}, "p")
    before = copy.deepcopy(document)
    schema = Schema(document, arguments=True)
    assert schema.document == obj({"p": meant}, "p") and document == before
    assert [(r.path, r.keyword) for r in schema.rereads] == [("/properties/p", k) for k in keywords.split()]


@pytest.mark.parametrize(
    "document",
    [
        obj({"a": {"$ref": "#/$defs/N", "$defs": {"N": INT}}, "b": {"$defs": {"N": STR}}}),
        obj({"a": {"$ref": "#/$defs/N"}, "b": {"$defs": {"N": INT}}}),
        obj({"a": {"$ref": "#/$defs/N"}, "$defs": {"N": INT}}),
        obj({"a": {"$ref": "#/components/schemas/N é"}}, definitions={"N é": INT, "unused": {"$ref": "#/gone"}}),
        obj({"a": {"$ref": "N"}}, definitions={"N": INT}),
        obj({"a": {"$ref": "#/components/N"}}, components={"N": {"type": "int"}}),
        {"$schema": "http://json-schema.org/draft-07/schema#"} | obj({"a": INT | {"$ref": "#/gone"}}),
        {"$schema": "http://json-schema.org/draft-04/schema#"} | obj({"a": INT | {"exclusiveMinimum": 0}}),
        {"a": INT},
        {"a": "int", "type": STR, "description": STR},
        {"type": "object", "a": INT, "required": ["a"]},
        {"jsonSchema": obj({"a": INT})},
    ],
)
def test_misplaced_definitions_and_properties_are_found(mask, document):
    masked = mask(document, arguments=True)
    assert masked.schema.rereads and masked.allows({"a": 1}) and not masked.allows({"a": "x"})
    assert masked.schema.check(b'{"a": "x"}').path == ("a",)


def test_valid_schemas_are_taken_to_the_letter():
    odd = [{"enum": []}, INT | {"enum": ["1"]}, {"items": [INT]}, obj({"required": {}, "type": True}), {"a": INT}]
    odd += [{"minimum": 0, "exclusiveMinimum": True}, {"$ref": "#n", "definitions": {"n": {"id": "#n"}}}]
    assert not any(Schema(document).rereads for document in odd)
    assert not Schema({"type": "object", "x-meta": STR, "additionalProperties": STR}, arguments=True).rereads
    assert not Schema({"type": "object", "externalDocs": {"description": "More."}}, arguments=True).rereads


def test_rereading_one_keyword_leaves_the_valid_ones_alone():
    for seed in range(200):
        valid = random_tangled_schema(random.Random(seed))
        if isinstance(valid, dict):
            assert Schema(valid | {"title": None}).document == Schema(valid).document


def test_what_has_no_plain_meaning_is_named_after_the_rest_is_reread():
    with pytest.raises(SchemaError) as caught:
        Schema({"type": "dict", "properties": {"type": {"type": "vegetable"}}})
    assert (caught.value.path, caught.value.keyword) == ("/properties/type/type", "type")


def random_json(rng, depth=2):
    leaves = [None, True, False, 0, -1, 2, 0.5, 1e308, 5e-324, 10**400, "", "#", "#/$defs/a", "#/x/0", "a", "(", "%"]
    leaves += ["int", "object", "List[", "7", "1e999", "true", "date", "//[", "urn:a", "\0", [], {}]
    if not depth or rng.random() < 0.6:
        return copy.deepcopy(rng.choice(leaves))
    values = [random_json(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    return values if rng.random() < 0.3 else {random_key(rng): value for value in values}


def random_key(rng):
    return rng.choice([*sorted(ALL_KEYWORDS), "a", "x", "id", "name", "$dynamicAnchor", "$recursiveAnchor"])


def objects_in(value):
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] * isinstance(value, dict) + [found for member in members for found in objects_in(member)]


def damaged_schema(rng):
    document = copy.deepcopy(rng.choice([random_json, random_tool_schema, random_tangled_schema])(rng))
    if rng.random() < 0.3:
        # Older drafts do not validate what lies under `$defs`, and no draft what lies under an unknown keyword.
        home, draft = rng.choice(["$defs", "x"]), rng.choice("467")
        document = {"$schema": f"http://json-schema.org/draft-0{draft}/", "$ref": f"#/{home}/a", home: {"a": document}}
    for _ in range(rng.randint(1, 3) if objects_in(document) else 0):
        rng.choice(objects_in(document))[random_key(rng)] = random_json(rng)
    return document


def test_any_json_gives_a_schema_or_a_schema_error():
    num_read = 0
    for seed in range(1500):
        rng = random.Random(seed)
        try:
            schema = Schema(damaged_schema(rng), arguments=seed % 2 == 0, notations=[rng.choice([JSON, PYTHON, XML])])
        except SchemaError:
            continue
        schema.check(b'{"a": [1, "x"]}')
        num_read += 1
    assert 300 < num_read < 1200
