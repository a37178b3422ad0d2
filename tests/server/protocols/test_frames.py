"""Turn events that a model gives only by chance, played through the real application."""

import asyncio
import json
import logging
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient
from prometheus_client import CollectorRegistry

from chat_templates.events import CallArguments, CallStart, Conflict, Reasoning, Text, TurnEnd
from chat_templates.request import RequestError
from decoding.sampling import Sampling
from server.app import create_app
from server.config.settings import ApiSettings
from server.protocols.common import event_stream
from tests.servers import tool, user

CONFLICT = Conflict("refund", "/amount", "maximum", "2500 is too large", 2500, "withdrawn")
LISTED = [
    {
        "tool": "refund",
        "path": "/amount",
        "keyword": "maximum",
        "message": "2500 is too large",
        "wanted": 2500,
        "outcome": "withdrawn",
        "delivered": None,
    }
]
REQUESTS = {
    "chat/completions": {"messages": user("Go."), "tools": [tool("refund")], "stream_options": {"include_usage": True}},
    "completions": {"prompt": "Go.", "stream_options": {"include_usage": True}},
    "responses": {"input": "Go.", "tools": [{"name": "refund"}]},
    "messages": {"messages": user("Go."), "tools": [{"name": "refund"}]},
}
each_route = pytest.mark.parametrize("route", REQUESTS)
whole_and_streamed = pytest.mark.parametrize("stream", [False, True])


def play(route, stream, *steps):
    """The reply's frames, or its body as the only one. A step is a list of events, an error, or an async function."""

    async def prepare(request, generation, cache_scope):
        jobs, grammar = [SimpleNamespace(sampling=Sampling())], SimpleNamespace(schema_notes=())
        return SimpleNamespace(jobs=jobs, grammar=grammar, num_prompt_tokens=100)

    async def run(turn):
        for step in steps:
            if isinstance(step, Exception):
                raise step
            if callable(step):
                await step()
            else:
                yield 0, step

    settings = ApiSettings(("model",), is_local_only=False)
    preparer = SimpleNamespace(prepare=prepare, limits=settings.limits)
    service = SimpleNamespace(preparer=preparer, run=run, metrics=SimpleNamespace(registry=CollectorRegistry()))
    reply = TestClient(create_app(service, settings)).post(f"/v1/{route}", json=REQUESTS[route] | {"stream": stream})
    if not stream:
        return [reply.json()]
    return [json.loads(line.removeprefix("data: ")) for line in reply.text.splitlines() if line.startswith("data: {")]


def values_of(key, value):
    if isinstance(value, dict) and key in value:
        yield value[key]
    for member in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from values_of(key, member)


@each_route
@whole_and_streamed
def test_conflicts_are_listed_counted_and_logged_without_values(route, stream, caplog):
    caplog.set_level(logging.INFO, "server")
    end = TurnEnd("stop", 9, 0, 0, conflicts=(CONFLICT,), num_added_prompt_tokens=30)
    frames = play(route, stream, [Text("No.")], [end])
    assert list(values_of("conflicts", frames)) == [LISTED]
    assert [*values_of("prompt_tokens", frames), *values_of("input_tokens", frames)][-1] == 130
    assert "conflicts=1 conflict_outcomes=maximum:withdrawn" in caplog.text and "amount" not in caplog.text
    plain = play(route, stream, [Text("Yes."), TurnEnd("stop", 9, 0, 0)])
    assert [*values_of("conflicts", plain), *values_of("schema_notes", plain)] == []


@each_route
@whole_and_streamed
def test_a_failed_turn_lists_its_conflicts(route, stream, caplog):
    caplog.set_level(logging.INFO, "server")
    error = RequestError("No valid call.", "tools", "tool_call_failed")
    error.conflicts = (CONFLICT,)
    assert list(values_of("conflicts", play(route, stream, error)[-1])) == [LISTED]
    assert "conflicts=1" in caplog.text


def test_a_retry_may_go_on_after_text_and_calls():
    call = [CallStart("refund"), CallArguments("{}")]
    steps = [[Text("One. ")], call, [Reasoning("Hm."), Text("Two.")], call, [TurnEnd("calls", 9, 0, 0)]]
    message = play("chat/completions", False, *steps)[0]["choices"][0]["message"]
    assert (message["content"], message["reasoning"], len(message["tool_calls"])) == ("One. Two.", "Hm.", 2)
    blocks = ["text", "tool_use", "thinking", "text", "tool_use"]
    assert [block["type"] for block in play("messages", False, *steps)[0]["content"]] == blocks
    assert [block["type"] for block in values_of("content_block", play("messages", True, *steps))] == blocks
    items = ["message", "function_call", "reasoning", "message", "function_call"]
    assert [item["type"] for item in play("responses", True, *steps)[-1]["response"]["output"]] == items


@each_route
def test_a_steps_text_is_one_frame_on_one_line(route):
    text = "a\u2028b\u2029c\x85d\x1ce\r\né"
    frames = play(route, True, [*map(Text, text)], [TurnEnd("stop", 9, 0, 0)])
    assert text in [value for key in ("content", "text", "delta") for value in values_of(key, frames)]


def test_a_long_whole_reply_keeps_every_piece():
    pieces = [f"{number} " for number in range(1000)]
    (reply,) = play("messages", False, *([Text(piece)] for piece in pieces), [TurnEnd("stop", 9, 0, 0)])
    assert reply["content"] == [{"type": "text", "text": "".join(pieces)}]


def test_a_silent_stream_is_kept_alive(monkeypatch):
    monkeypatch.setattr(event_stream, "KEEP_ALIVE_S", -1)
    monkeypatch.setattr(event_stream, "CHECK_INTERVAL_S", 0)

    async def many_turns_of_the_loop():
        for _ in range(50):
            await asyncio.sleep(0)

    kinds = [frame["type"] for frame in play("messages", True, many_turns_of_the_loop, [TurnEnd("stop", 1, 0, 0)])]
    assert list(dict.fromkeys(kinds)) == ["message_start", "ping", "message_delta", "message_stop"]
