"""The shape of replies, streams and errors."""

import json
import re

import httpx
import jsonschema
import pytest

from server.protocols.openai.chat_request import ChatMessage
from tests.servers import SHARED, chunks, tool, user

BASE = {"model": "gpt-4o", "messages": user("Go."), "max_tokens": 12, "seed": 1}
NOTE = tool("note", {"properties": {"text": {"type": "string", "pattern": "^[a-zé]{9}$"}}, "required": ["text"]})
CALL = BASE | {"tools": [NOTE], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 60}


def content(server, **changes):
    return server.post(BASE | changes).json()["choices"][0]["message"]["content"]


def test_a_stream_has_the_whole_replys_content_logprobs_and_usage(babbler):
    request = BASE | {"n": 3, "logprobs": True, "top_logprobs": 2, "stream_options": {"include_usage": True}}
    whole = babbler.post(request).json()
    *streamed, last = chunks(babbler, request)

    assert [chunk["choices"][0]["delta"] for chunk in streamed[:3]] == [{"role": "assistant", "content": ""}] * 3
    assert {(chunk["id"], chunk["usage"]) for chunk in streamed} == {(last["id"], None)}
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 36)
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"] == whole["usage"]["prompt_tokens"] + 36
    assert len({choice["message"]["content"] for choice in whole["choices"]}) == 3
    for choice in whole["choices"]:
        entries = [c["choices"][0] for c in streamed if c["choices"][0]["index"] == choice["index"]]
        scores = [score for entry in entries if entry["logprobs"] for score in entry["logprobs"]["content"]]
        assert "".join(entry["delta"].get("content", "") for entry in entries) == choice["message"]["content"]
        assert (entries[-1]["delta"], entries[-1]["finish_reason"]) == ({}, "length")
        assert [s["token"] for s in scores] == [s["token"] for s in choice["logprobs"]["content"]]
        assert b"".join(bytes(s["bytes"]) for s in scores).decode(errors="replace") == choice["message"]["content"]
        assert {len(score["top_logprobs"]) for score in scores} == {2}


def test_arguments_come_whole_unless_the_client_asks_for_fragments(granite):
    note = tool("note", {"properties": {"text": {"type": "string"}}, "required": ["text"]})
    text = "the roses by the north wall need water before noon, and the leeks behind the shed must be covered"
    asked = {"messages": user(f"Note that {text}."), "tools": [note], "temperature": 0}

    def fragments(options):
        deltas = [chunk["choices"][0]["delta"] for chunk in chunks(granite, CALL | asked | {"stream_options": options})]
        return [delta["tool_calls"][0]["function"]["arguments"] for delta in deltas if "tool_calls" in delta]

    eager = fragments({"eager_tool_arguments": True})  # first, or it would be drafted whole from the earlier reply
    whole = granite.post(CALL | asked).json()["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]
    assert fragments({}) == ["", whole]
    assert (len(eager) > 2, "".join(eager)) == (True, whole)


@pytest.mark.skipif(not SHARED.exists(), reason="needs OpenAI's schemas")
@pytest.mark.parametrize("request_body", [BASE | {"logprobs": True, "n": 2}, CALL])
def test_replies_fit_openais_schemas(babbler, request_body):
    spec = json.loads((SHARED / "data/openai-schemas.json").read_text())
    jsonschema.validate(babbler.post(request_body).json(), spec | {"$ref": "#/$defs/CreateChatCompletionResponse"})
    validator = jsonschema.Draft202012Validator(spec | {"$ref": "#/$defs/CreateChatCompletionStreamResponse"})
    for chunk in chunks(babbler, request_body | {"stream_options": {"include_usage": True}}):
        validator.validate(chunk)


def test_seed_stop_and_limits(babbler):
    text = content(babbler)
    assert content(babbler) == text != content(babbler, seed=2)
    assert content(babbler, seed=None) != content(babbler, seed=None)
    assert content(babbler, stop=text[15:22]) == text[:15]
    assert content(babbler, stop=["never there", text[15:22] + "!"]) == text
    assert content(babbler, temperature=0) == content(babbler, top_k=1) == content(babbler, top_p=0)
    assert content(babbler, temperature=0) == content(babbler, min_p=1)
    assert babbler.post(BASE | {"max_completion_tokens": 3}).json()["usage"]["completion_tokens"] == 3


def test_bias_and_penalties(babbler, vocabulary):
    (a,), (b,) = vocabulary.encode("a"), vocabulary.encode("b")
    biased = {"logit_bias": {a: 100, b: 100}, "temperature": 0, "max_tokens": 60}
    assert content(babbler, logit_bias={a: 100}) == "a" * 12
    assert content(babbler, **biased, frequency_penalty=2).count("a") in range(25, 36)
    assert content(babbler, **biased, frequency_penalty=-2).count("a") not in range(5, 56)
    assert content(babbler, logit_bias={a: 100}, stop_token_ids=[a]) == ""


def test_a_reply_ends_at_the_context_limit_and_a_second_reads_the_cache(babbler):
    request = BASE | {"messages": user(" a" * 4050), "max_tokens": 10**9}
    first, second = (babbler.post(request).json() for _ in range(2))
    assert (first["choices"][0]["finish_reason"], first["usage"]["total_tokens"]) == ("length", 4096)
    assert first["usage"]["prompt_tokens_details"]["cached_tokens"] < 50
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] > 4050


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("changes", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "messages[0].tool_call_id"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "x"}}])}, "messages[0].content"),
        ({"messages": user([{"type": ["text"]}])}, "messages[0].content"),
        ({"temperature": 3}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 129}, "n"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5"),
        ({"stop": [1]}, "stop[0]"),
        ({"tools": [tool("two words")]}, "tools[0].function.name"),
        ({"tools": [NOTE, tool("note")]}, "tools[1].function.name"),
        ({"tools": [{"type": "custom"}]}, "tools[0]"),
        ({"tools": [tool("a" * 129)]}, "tools[0].function.name"),
        ({"tools": [tool("f", "city")], "tool_choice": "required"}, "tool_choice"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"tools": [NOTE, tool("f", {"not": {}})], "tool_choice": tool("f")}, "tools[1].function.parameters"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [NOTE], "tool_choice": "note"}, "tool_choice"),
        ({"tools": [NOTE], "tool_choice": {"type": "function"}}, "tool_choice"),
        ({"tools": [NOTE], "tool_choice": tool("other")}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 5}}}}, "response_format"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"type": "object"}}},
            "response_format.json_schema.schema",
        ),
        (
            {"messages": [{"role": "assistant", "tool_calls": [NOTE]}], "continue_final_message": True},
            "continue_final_message",
        ),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"modalities": ["audio"]}, "modalities[0]"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    ],
)
def test_a_bad_request_is_refused_by_field(babbler, changes, param, stream):
    reply = babbler.post(BASE | changes | {"stream": stream})
    error = reply.json()["error"]
    assert (reply.status_code, error["param"], error["type"]) == (400, param, "invalid_request_error")
    assert error.keys() == {"message", "type", "param", "code"}
    assert reply.headers["x-request-id"]


@pytest.mark.parametrize("num_words", [5000, 2_000_000])
def test_overflow_has_the_words_and_code_that_clients_look_for(babbler, num_words):
    error = babbler.post(BASE | {"messages": user(" a" * num_words)}).json()["error"]
    assert error["message"].startswith("This model's maximum context length is 4096 tokens")
    assert (error["code"], error["param"]) == ("context_length_exceeded", "messages")


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b"[]", 400),
        (b"\xff\xfe", 400),
        (b"[" * 100_000, 400),
        (b'{"messages": [{"role": "user", "content": "Hi"}], "temperature": 1e999}', 400),
        (b" " * 2**25, 413),
    ],
    ids=["empty", "array", "not UTF-8", "deep", "infinite", "huge"],
)
def test_a_broken_body_is_refused(babbler, body, status):
    reply = httpx.post(f"{babbler.url}/chat/completions", content=body)
    assert (reply.status_code, reply.json()["error"]["type"]) == (status, "invalid_request_error")


def test_half_an_emoji_reads_as_the_replacement_character(babbler):
    body = json.dumps({"prompt": "\ud83d \\ud83d 🌱\udf31 \\\ud83d🌱"})
    tokens = httpx.post(f"{babbler.root}/tokenize", content=body).json()
    assert httpx.post(f"{babbler.root}/detokenize", json=tokens).json()["prompt"] == "� \\ud83d 🌱� \\�🌱"


def test_empty_reasoning_does_not_hide_its_twin():
    assert (
        ChatMessage.model_validate({"role": "assistant", "reasoning_content": "", "reasoning": "Hm"}).reasoning == "Hm"
    )


def test_a_schema_beside_its_name_is_enforced(babbler):
    wanted = {"type": "json_schema", "json_schema": {"name": "fixed"}, "schema": {"const": "a"}}
    assert content(babbler, response_format=wanted) == '"a"'


def test_requests_as_clients_write_them_equal_the_clean_one(babbler):
    clean = content(babbler)
    nulls = dict.fromkeys(["tools", "tool_choice", "stop", "top_logprobs", "n", "response_format", "audio", "model"])
    assert content(babbler, **nulls, user="ada", store=False, brand_new={"a": 1}) == clean
    assert content(babbler, tools=[], tool_choice="auto", functions=[], stop="", top_k=-1) == clean
    assert (
        content(babbler, messages=[{"role": "user", "cache_control": {}, "content": [{"type": "text", "text": "Go."}]}])
        == clean
    )
    from_windows = json.dumps(BASE, indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    reply = httpx.post(f"{babbler.url}/chat/completions", content=from_windows)
    assert reply.json()["choices"][0]["message"]["content"] == clean


def test_models_health_and_unknown_routes(babbler, random_model_folder):
    (model,) = babbler.client.models.list().data
    assert (model.id, model.max_model_len) == (str(random_model_folder), 4096)
    assert babbler.client.models.retrieve("openai/gpt-4o").id == model.id
    assert httpx.get(babbler.url.removesuffix("v1") + "health").status_code == 200
    missing = httpx.post(babbler.url.removesuffix("v1") + "chat/completions")
    assert (missing.status_code, "/v1" in missing.json()["error"]["message"]) == (404, True)


def test_the_reply_tells_what_was_reread_or_masked_out(babbler):
    moved = tool("note", input_schema=NOTE["function"]["parameters"])
    request = CALL | {"tools": [moved, tool("junk", "text"), tool("loose", {"type": "OBJECT"})], "tool_choice": moved}
    reply = babbler.post(request).json()
    assert len(json.loads(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])["text"]) == 9
    assert [(note["tool"], note["keyword"], note["action"]) for note in reply["schema_notes"]][:2] == [
        ("note", "input_schema", "reread"),
        ("junk", "parameters", "masked_out"),
    ]
    assert [chunk["schema_notes"] for chunk in chunks(babbler, request) if "schema_notes" in chunk] == [
        reply["schema_notes"]
    ]
    loose = {"name": "loose", "parameters": {"type": "OBJECT"}}
    for route, body in (("responses", {"input": "Go.", "max_output_tokens": 1}), ("messages", BASE)):
        notes = httpx.post(f"{babbler.url}/{route}", json=body | {"tools": [loose]}).json()["schema_notes"]
        assert (notes[-1]["tool"], notes[-1]["keyword"], notes[-1]["action"]) == ("loose", "type", "reread")


def test_a_custom_tool_gets_text_and_not_json(babbler):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": 'say "[ab]{3}"'}}
    custom = {"type": "custom", "custom": {"name": "run", "format": grammar}}
    request = CALL | {"tools": [NOTE, custom], "tool_choice": custom}
    (call,) = babbler.client.chat.completions.create(**request).choices[0].message.tool_calls
    assert (call.type, call.custom.name) == ("custom", "run") and re.fullmatch('say "[ab]{3}"', call.custom.input)
    streamed = chunks(babbler, request | {"stream_options": {"eager_tool_arguments": True}})
    deltas = [call for chunk in streamed for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert [delta["custom"]["input"] for delta in deltas] == ["", call.custom.input]
