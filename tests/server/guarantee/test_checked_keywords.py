"""Keywords that no mask expresses: the reply goes back and samples again, and nothing invalid gets out."""

import functools
import json
import random
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from decoding.constraints.schema import Schema, SchemaError
from tests.decoding.constraints.schema.generate import random_tangled_schema
from tests.servers import chunks, strict_json, tool, user

CALL = {"messages": user("Go."), "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
# Too many values for the mask to track, and a model that is made to repeat itself.
DISTINCT = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True, "minItems": 3, "maxItems": 3}


def holding(value_schema):
    return {"type": "object", "properties": {"v": value_schema}, "required": ["v"]}


def favouring(vocabulary, *texts):
    """Earlier texts win wherever the mask allows them."""
    return {vocabulary.encode(text)[0]: 100 - 10 * rank for rank, text in enumerate(texts)}


def arguments(reply):
    (call,) = reply.json()["choices"][0]["message"]["tool_calls"]
    return strict_json(call["function"]["arguments"])


def test_a_value_that_fails_its_check_is_sampled_again(babbler, vocabulary):
    assert Schema(DISTINCT).needs_check
    request = CALL | {"temperature": 0, "logit_bias": favouring(vocabulary, ",", "]", "7"), "logprobs": True}
    request["tools"] = [tool("f", holding(DISTINCT))]
    reply = babbler.post(request)
    values = arguments(reply)["v"]
    assert (values[0], len(set(values))) == (7, 3)

    # Scores and usage are those of the reply that was kept, and a stream shows nothing of the other tries.
    scores = reply.json()["choices"][0]["logprobs"]["content"]
    assert json.dumps({"v": values}) in "".join(score["token"] for score in scores)
    assert reply.json()["usage"]["completion_tokens"] == len(scores) + 1
    streamed = chunks(babbler, request | {"stream_options": {"eager_tool_arguments": True}})
    deltas = [call for chunk in streamed for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert [delta["function"]["arguments"] for delta in deltas] == ["", json.dumps({"v": values})]


def test_an_answer_is_held_until_it_passes(babbler, vocabulary):
    request = {
        "messages": user("Go."),
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": DISTINCT}},
        "temperature": 0,
        "logit_bias": favouring(vocabulary, ",", "]", "7"),
    }
    (text,) = filter(None, (chunk["choices"][0]["delta"].get("content") for chunk in chunks(babbler, request)))
    assert len(set(json.loads(text))) == 3
    (choice,) = babbler.post(request | {"max_tokens": 4}).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "length")


def test_a_repeated_key_in_a_streamed_map_is_never_sent(babbler, vocabulary):
    schema = {"propertyNames": {"pattern": "^[a-z]+$"}, "additionalProperties": {"const": 1}, "maxProperties": 2}
    request = {
        "messages": user("Go."),
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema | {"type": "object"}}},
        "temperature": 0,
        "logit_bias": favouring(vocabulary, '":', '{"', ",", ' "', "k"),
    }
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks(babbler, request))
    assert (len(strict_json(text)), text[:9]) == (2, '{"k": 1, ')


def test_a_call_that_never_passes_is_an_error_that_names_the_cause(babbler, vocabulary):
    hopeless = {"type": "array", "items": {"const": [0]}, "uniqueItems": True, "minItems": 2, "maxItems": 2}
    request = CALL | {"tools": [tool("f", holding(hopeless))], "seed": 0}
    reply = babbler.post(request)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"]) == (400, "tool_call_failed")
    assert "'f' failed its schema's 'uniqueItems' at /v" in error["message"]
    _, last = chunks(babbler, request)
    assert last == {"error": error}


def test_tangled_schemas_give_valid_calls_or_an_error(babbler, vocabulary):
    def is_called(seed):
        rng = random.Random(seed)
        while True:
            schema = holding(random_tangled_schema(rng))
            try:
                if Schema(schema, arguments=True).needs_check:
                    break
            except SchemaError:
                continue
        bias = {vocabulary.encode(text)[0]: 14 for text in ('"', "]", "}", ",", '":', "1", "a")}
        reply = babbler.post(CALL | {"tools": [tool("f", schema)], "logit_bias": bias, "seed": seed, "max_tokens": 60})
        if reply.is_error:
            assert reply.json()["error"]["code"] == "tool_call_failed"
        elif reply.json()["choices"][0]["finish_reason"] == "tool_calls":
            jsonschema.validate(arguments(reply), schema)
            return True
        return False

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(is_called, range(40))) >= 30


def test_two_tools_may_define_the_same_name_differently(babbler):
    def defining(value):
        return holding({"$ref": "#/$defs/V"}) | {"$defs": {"V": {"const": value}}}

    tools = [tool("f", defining("one")), tool("g", defining(2))]
    for name, value in (("f", "one"), ("g", 2)):
        choice = {"type": "function", "function": {"name": name}}
        assert arguments(babbler.post(CALL | {"tools": tools, "tool_choice": choice})) == {"v": value}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (holding({"type": "gizmo"}), "at #/properties/v/type"),
        (holding({"$ref": "http://127.0.0.1:9/schema"}), "never fetched, at #/properties/v/$ref"),
        (functools.reduce(lambda inner, _: {"not": inner}, range(70), {}), "nests deeper than 64 levels"),
    ],
)
def test_a_schema_that_cannot_be_used_is_refused_with_its_path(babbler, schema, cause):
    choice = {"type": "function", "function": {"name": "f"}}
    error = babbler.post(CALL | {"tools": [tool("fine"), tool("f", schema)], "tool_choice": choice}).json()["error"]
    assert (error["param"], cause in error["message"]) == ("tools[1].function.parameters", True), error
