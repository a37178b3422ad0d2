"""POST /v1/responses, through OpenAI's client."""

import json

import httpx
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "get_weather", "description": "Get the weather in a city.", "parameters": CITY}
RING = {"type": "function", "name": "ring", "parameters": None}
FORCED = {"model": "gpt-4o", "input": "Go.", "tool_choice": "required", "parallel_tool_calls": False}


class Person(BaseModel):
    name: str
    age: int


def create(server, stream, **request):
    if not stream:
        return server.client.responses.create(**request)
    with server.client.responses.stream(**request) as events:
        return events.get_final_response()


def frames(server, **request):
    reply = httpx.post(f"{server.url}/responses", json=request | {"stream": True}, timeout=60)
    pairs = [frame.split("\n") for frame in reply.text.strip().split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {event['type']}" for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop(granite, stream):
    options = {"model": "gpt-4o", "tools": [WEATHER], "temperature": 0}
    history = [{"role": "user", "content": [{"type": "input_text", "text": "What is the weather in Oslo?"}]}]
    (call,) = create(granite, stream, input=history, **options).output
    assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "get_weather", {"city": "Oslo"})
    history += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "17 degrees"}]
    answer = create(granite, stream, input=history, **options)
    assert "17" in answer.output_text and answer.usage.input_tokens_details.cached_tokens > 100


def test_media_in_a_tools_result_are_named_to_the_model(babbler):
    def reply(*parts):
        call = {"type": "function_call", "call_id": "1", "name": "ring", "arguments": "{}"}
        history = [{"role": "user", "content": "Go."}, call, {"type": "function_call_output", "call_id": "1"}]
        history[-1]["output"] = [{"type": "input_text", "text": "Here:"}, *parts]
        made = babbler.client.responses.create(model="x", input=history, max_output_tokens=4, temperature=0)
        return made.output_text, made.usage.input_tokens

    text_file = {"type": "input_file", "file_data": "data:text/plain;base64,U25vdw"}
    assert reply(text_file) == reply({"type": "input_text", "text": "Snow"})
    for kind in ("image", "file", "video"):
        note = {"type": "input_text", "text": f"[{kind} left out: this model reads only text]"}
        assert reply({"type": f"input_{kind}"}) == reply(note) != reply()


def test_typed_extraction(granite):
    parsed = granite.client.responses.parse(model="x", input="Ada is 36 years old.", text_format=Person, temperature=0)
    assert parsed.output_parsed == Person(name="Ada", age=36)


def test_events_come_in_order_and_fit_the_clients_types(babbler):
    def kinds(**request):
        events = frames(babbler, **request)
        for event in events:
            TypeAdapter(ResponseStreamEvent).validate_python(event)
        Response.model_validate(events[-1]["response"])
        return " ".join(dict.fromkeys(event["type"].removeprefix("response.") for event in events))

    opening = "created in_progress output_item.added"
    call = "function_call_arguments.delta function_call_arguments.done"
    text = "content_part.added output_text.delta output_text.done content_part.done"
    assert kinds(**FORCED, tools=[RING]) == f"{opening} {call} output_item.done completed"
    assert kinds(input="Go.", max_output_tokens=4) == f"{opening} {text} output_item.done incomplete"
    assert kinds(**FORCED, tools=[RING], max_output_tokens=4) == "created in_progress incomplete"


def test_namespaces_come_back_apart_and_hosted_tools_are_skipped(babbler):
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "mcp__door__", "description": "", "tools": [RING]}]
    (call,) = babbler.client.responses.create(**FORCED, tools=tools).output
    assert (call.namespace, call.name, call.arguments) == ("mcp__door__", "ring", "{}")


def test_a_deferred_function_is_loaded_and_called_in_a_namespace_of_its_name(babbler):
    tools = [{"type": "tool_search"}, RING | {"defer_loading": True}]
    for event in (events := frames(babbler, **FORCED, tools=tools)):
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    search, found, call = events[-1]["response"]["output"]
    assert (search["type"], found["tools"]) == ("tool_search_call", tools[1:])
    assert (call["namespace"], call["name"]) == ("ring", "ring")


def test_custom_tools_keep_to_their_grammar(granite):
    def written(syntax, definition, on_conflict="force"):
        tool = {"type": "custom", "name": "calculate", "description": "Evaluate a sum."}
        tool["format"] = {"type": "grammar", "syntax": syntax, "definition": definition}
        options = {"input": "Add 2+3.", "temperature": 0, "extra_body": {"on_conflict": on_conflict}}
        (call,) = granite.client.responses.create(**FORCED | options, tools=[tool]).output
        assert call.type == "custom_tool_call"
        return call.input

    assert written("regex", r"2 plus \d") == "2 plus 3"
    assert written("lark", 'start: "2" (" + " | " plus ") "3"') in ("2 + 3", "2 plus 3")
    assert written("lark", 'start: "2" ("+" | " + ") "3"', "error") in ("2+3", "2 + 3")
    with pytest.raises(openai.BadRequestError, match="does not fit the tool's grammar"):
        written("lark", "start: /(qx){300}/", "retry")


@pytest.mark.parametrize(
    ("changes", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"response_format": {"type": "text"}, "guided_regex": "a"}, "guided_regex"),
        ({"conversation": {"type": "text"}}, "conversation"),
        ({"moderation": {"model": "omni"}}, "moderation"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content"),
        ({"input": []}, "input"),
        ({"input": " a" * 5000}, "input"),
        ({"tools": [{"type": "function", "function": RING}]}, "tools[0].name"),
        ({"tools": [RING, WEATHER | {"name": "ring"}]}, "tools[1].name"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ],
)
def test_a_bad_request_is_refused_by_field(babbler, changes, param):
    reply = httpx.post(f"{babbler.url}/responses", json={"input": "Go.", "stream": True} | changes)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_logprobs_come_with_their_text(babbler):
    request = {"input": "Go.", "max_output_tokens": 6, "seed": 1, "include": ["message.output_text.logprobs"]}
    events = frames(babbler, **request, top_logprobs=2)
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    (part,) = events[-1]["response"]["output"][0]["content"]
    assert [len(score["top_logprobs"]) for score in part["logprobs"]] == [2] * 6
    assert b"".join(bytes(score["bytes"]) for score in part["logprobs"]).decode(errors="replace") == part["text"]
    assert [score for event in events if "delta" in event for score in event["logprobs"]] == part["logprobs"]
    (whole,) = httpx.post(f"{babbler.url}/responses", json=request).json()["output"][0]["content"]
    assert [score["token"] for score in whole["logprobs"]] == [score["token"] for score in part["logprobs"]]


def test_truncation_drops_the_oldest_turns(babbler):
    history = [{"role": role, "content": " a" * 500} for role in ["user", "assistant"] * 20 + ["user"]]
    options = {"model": "x", "max_output_tokens": 1, "truncation": "auto"}
    assert 2000 < babbler.client.responses.create(input=history, **options).usage.input_tokens < 4096
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        babbler.client.responses.create(input=" a" * 5000, **options)


def test_hosted_tools_are_echoed_as_sent(babbler):
    tools = [
        {"type": "file_search", "vector_store_ids": ["vs_1"], "filters": None},
        {"type": "mcp", "server_label": "docs", "require_approval": "never"},
        RING,
    ]
    assert frames(babbler, **FORCED, tools=tools)[-1]["response"]["tools"] == tools
