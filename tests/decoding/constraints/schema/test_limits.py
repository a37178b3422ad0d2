"""Malformed and oversized schemas, and real ones."""

import json
import random
from pathlib import Path

import pytest

from benchmarks.schemas import measure_schemas, measure_tools
from decoding.constraints.schema import Schema, SchemaError, SchemaLimitError
from decoding.constraints.schema.notation import XML
from tests.decoding.constraints.schema.masks import obj

INT = {"type": "integer"}
DATA = Path(__file__).resolve().parents[5] / "shared" / "data" / "schemas"


def chain(length, link):
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": INT}}


def nested(depth):
    document = INT
    for _ in range(depth):
        document = {"items": document}
    return document


@pytest.mark.parametrize(
    ("document", "path", "words"),
    [
        (obj({"a": {"type": "vegetable"}}), "/properties/a/type", "vegetable"),
        (obj({"a": {"minLength": "three"}}), "/properties/a/minLength", "integer"),
        (obj({"a": {"pattern": "(a"}}), "/properties/a/pattern", "regular expression"),
        (obj({"a/b": {"$ref": "#/type"}}), "/properties/a~1b/$ref", "does not lead"),
        ({"$ref": "https://schemas.invalid/a.json"}, "/$ref", "never fetched"),
        ({"$ref": "other.json#/a"}, "/$ref", "never fetched"),
        ({"anyOf": [INT, {"$ref": "#"}]}, "", "back to itself"),
        ({"const": float("inf")}, "", "not JSON"),
        ({"const": "\ud800"}, "", "not JSON"),
        ([], "", "object or a boolean"),
    ],
)
def test_a_malformed_schema_is_refused_with_its_path(document, path, words):
    with pytest.raises(SchemaError, match=words) as caught:
        Schema(document)
    assert caught.value.path == path and not isinstance(caught.value, SchemaLimitError)
    assert not path or caught.value.keyword == path.rpartition("/")[2]


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: {"description": "x" * 2_000_000}, "bytes"),
        (lambda: obj({"k" * 1_000_000: obj({f"k{i}": {} for i in range(19_000)})}), "path is longer"),
        (lambda: {"pattern": "(" * 10 + "a" + "){10}" * 10}, "repeats multiply"),
        (lambda: {"patternProperties": {"(?i)" + "(?:" * 50 + "[)]" + "){2,}" * 50: {}}}, "repeats multiply"),
        (lambda: {"anyOf": [{"pattern": f"(ab|c){{{9000 + i}}}"} for i in range(20)]}, "too large to run together"),
        (lambda: nested(100), "deeper"),
        (lambda: nested(5000), "deeper"),
        (lambda: chain(2000, lambda ref: ref), "deeper"),
        (lambda: chain(25, lambda ref: {"allOf": [ref, ref]}), "apply to one value"),
        (lambda: chain(1000, lambda ref: obj({"next": ref})), "rules deep"),
        (lambda: obj({f"k{i}": {} for i in range(21_000)}), "subschemas"),
        (lambda: obj({f"k{i}": {"const": i} for i in range(2000)}), "open at one point"),
    ],
)
def test_a_schema_past_a_limit_is_refused(build, words):
    with pytest.raises(SchemaLimitError, match=words):
        Schema(build())


@pytest.mark.parametrize(
    "document", [{"pattern": "^a+b$"}, {"oneOf": [obj({f"k{i}": INT}, [f"k{i}"]) for i in range(8)]}]
)
def test_probes_and_subtraction_count_towards_the_step_limit(document):
    with pytest.raises(SchemaLimitError, match="400 steps"):
        Schema(document, max_steps=400)


def test_conditions_that_multiply_are_left_to_the_check(mask):
    conditions = [{"if": {"required": [f"a{i}"]}, "then": {"required": [f"b{i}"]}} for i in range(30)]
    masked = mask({"type": "object", "allOf": conditions}, arguments=True)
    assert masked.schema.needs_check
    assert masked.allows({"a29": 1, "b29": 1}) and not masked.allows({"a0": 1})
    assert masked.schema.check(b'{"a29": 1}').keyword == "required"


def test_wide_unions_stay_exact(mask):
    constants = mask({"oneOf": [{"const": f"c{i}", "title": "x"} for i in range(2000)]})
    assert constants.allows("c1999") and not constants.schema.needs_check
    fields = {f"k{i}": INT for i in range(12)}
    tagged = mask({"oneOf": [obj({"t": {"const": f"v{i}"}} | fields, "t") for i in range(100)]})
    assert tagged.allows({"k3": 1, "t": "v99"}) and not tagged.schema.needs_check
    assert tagged.schema.check(tagged.walk(random.Random(0), max_steps=1000)) is None


def test_many_remainders_stay_within_the_lexer_fuel(mask):
    masked = mask(obj({f"k{i}": INT | {"multipleOf": 97 - i} for i in range(60)}))
    assert masked.allows({"k0": 970}) and not masked.allows({"k0": 971}) and masked.schema.needs_check


def rows(name):
    if not (DATA / name).exists():
        pytest.skip("the shared data is not here")
    return [json.loads(line) for line in (DATA / name).read_bytes().splitlines()]


@pytest.mark.parametrize(("name", "stride"), [("maskbench.jsonl", 10), ("json-schema-test-suite.jsonl", 1)])
def test_real_schemas_pass(vocabulary, name, stride):
    result = measure_schemas(rows(name)[::stride], vocabulary)
    assert result["accepted_invalid"] == 0
    assert result["passing"] >= 0.97 * result["schemas"]


def test_real_tools_are_all_callable_under_the_mask_alone(vocabulary):
    for row in rows("mcp-tools.jsonl"):
        result = measure_tools(row["tools"], vocabulary)
        assert (result["callable"], result["need_check"]) == (len(row["tools"]), 0)


@pytest.mark.parametrize(
    "properties", [{"a": {"const": "a\n</parameter>\nb"}}, {"a": {"enum": ["</parameter>"]}}, {"a>\n": {}}]
)
def test_text_that_would_end_its_own_tag_is_refused(properties):
    with pytest.raises(SchemaError, match="call format cannot write"):
        Schema({"properties": properties}, arguments=True, notations=[XML])
