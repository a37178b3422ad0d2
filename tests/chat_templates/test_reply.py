"""The grammar and the parser together: what the one admits, the other must read."""

import random
from dataclasses import replace

import pytest

from chat_templates.events import CallArguments, CallStart, Reasoning, Text
from chat_templates.reply.text_stream import TextStream
from chat_templates.request import JsonAnswer, Message, PatternAnswer, Tool, ToolChoice, TurnRequest
from tests.chat_templates.replay import play

NOTE = Tool("note", parameters={"type": "object", "properties": {"text": {"type": "string"}, "n": {"type": "integer"}}})
AUTO = TurnRequest((Message("user", "Go."),), (NOTE, Tool("note_all")))
REQUIRED = replace(AUTO, tool_choice=ToolChoice("required"))
ANSWER = replace(AUTO, answer=JsonAnswer({"type": "array", "items": {"type": "string"}}))
SPACED = replace(AUTO, tools=(), answer=PatternAnswer("choice", (" yes", "\nno")))
TRICKY = '{"n": 1, "text": "🌱 a}\\n</tool_call> <tool_call> HALT"}'


def call(arguments="{}", name="note"):
    """«» marks a tag that the model writes as a token, if it has one."""
    return f'«<tool_call>»\n{{"name": "{name}", "arguments": {arguments}}}\n«</tool_call>»'


def called(arguments="{}", name="note"):
    return [CallStart(name), CallArguments(arguments)]


@pytest.mark.parametrize("name", ["granite", "smollm"])
@pytest.mark.parametrize("is_eager", [False, True])
@pytest.mark.parametrize(
    ("request_", "reply", "events"),
    [
        (AUTO, "", []),
        (AUTO, " 温室 <tool_ca \n", [Text(" 温室 <tool_ca \n")]),
        (AUTO, "Ends in <tool_", [Text("Ends in <tool_")]),
        (
            AUTO,
            f"Sure.\n{call(TRICKY)}\n{call(name='note_all')}\n",
            [Text("Sure."), *called(TRICKY), *called(name="note_all")],
        ),
        (AUTO, f"{call()}\nDone.", [*called(), Text("Done.")]),
        (AUTO, call(name="other"), None),
        (AUTO, call('{"invented": 1}'), None),
        (AUTO, "Spelled <tool_call> out", None),
        (replace(AUTO, stop_strings=("HALT", "\n")), f"{call(TRICKY)}\n{call()}", called(TRICKY) + called()),
        (replace(AUTO, stop_strings=("HALT",)), f"Then HALT {call()}", [Text("Then ")]),
        (replace(AUTO, tool_choice=ToolChoice("none")), call(), None),
        (replace(AUTO, tool_choice=ToolChoice(is_parallel=False)), f"Sure. {call()}", [Text("Sure."), *called()]),
        (replace(AUTO, tool_choice=ToolChoice(is_parallel=False)), f"{call()}\n{call()}", None),
        (replace(AUTO, tool_choice=ToolChoice(names=("note_all",))), call(), None),
        (REQUIRED, f"{call(TRICKY)}\n{call()}\n", called(TRICKY) + called()),
        (REQUIRED, f"Sure. {call()}", None),
        (REQUIRED, "", None),
        (replace(REQUIRED, tools=(replace(NOTE, is_strict=True),)), call(TRICKY), None),
        (ANSWER, call(), called()),
        (replace(ANSWER, stop_strings=("HALT",)), '["<tool_call>", "HALT"]', [Text('["<tool_call>", "HALT"]')]),
        (ANSWER, "Prose.", None),
    ],
)
def test_replies_parse_alike_however_they_are_split(load, name, is_eager, request_, reply, events):
    for seed in range(3):
        assert play(load(name), replace(request_, streams_arguments=is_eager), reply, seed) == events


@pytest.mark.parametrize("name", ["granite", "smollm"])
def test_a_cut_off_call_is_dropped_and_those_before_it_stay(load, name):
    assert play(load(name), AUTO, f"{call()}\n{call(TRICKY)[:60]}", reason="length") == called()


@pytest.mark.parametrize(
    ("request_", "options", "reply", "events"),
    [
        (AUTO, {}, "«<think>»\nHm <tool_call>\n«</think>»\n\nNo.", [Reasoning("Hm <tool_call>"), Text("No.")]),
        (AUTO, {}, "No.", [Text("No.")]),
        (REQUIRED, {}, f"«<think>»Hm«</think>»\n\n{call()}", [Reasoning("Hm"), *called()]),
        (ANSWER, {"opened": True}, "Hm«</think>»\n\n[]", [Reasoning("Hm"), Text("[]")]),
        (ANSWER, {"opened": True}, "[]", None),
        (SPACED, {"opened": True}, "Hm«</think>»\n\n yes", [Reasoning("Hm"), Text(" yes")]),
        (SPACED, {"opened": True}, "Hm«</think>»\n\n\nno", [Reasoning("Hm"), Text("\nno")]),
        (AUTO, {"enable_thinking": False}, "«<think>»Hm«</think>»", None),
    ],
)
def test_reasoning_comes_before_the_constraint(load, request_, options, reply, events):
    assert play(load("thinker"), replace(request_, template_options=options), reply) == events


def test_a_model_whose_template_never_reasons_cannot_start_to(load):
    assert play(load("granite"), REQUIRED, f"«<think>»Hm«</think>»{call()}") is None


@pytest.mark.parametrize("seed", range(5))
def test_streamed_text_equals_the_whole_text_cut_at_its_stop(seed):
    rng = random.Random(seed)
    for _ in range(300):
        text, stop = ("".join(rng.choices("a é🌱", k=length)) for length in (12, rng.randint(1, 4)))
        stream, sent = TextStream((stop,), holds_space=rng.random() < 0.5), ""
        for byte in text.encode():
            sent += "" if stream.has_stopped else stream.push(bytes([byte]))
        assert sent + stream.flush() == text.split(stop)[0]
