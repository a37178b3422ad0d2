"""A model that is stuck, within a turn or over an agent's turns."""

import pytest

from chat_templates.reply.runaways import MAX_EQUAL_CALLS, MAX_RUN_BYTES
from tests.servers import tool, user

BASE = {"messages": user("Go."), "temperature": 0, "tool_choice": "required"}


@pytest.mark.parametrize("text", [" " * 16, "777"])
def test_endless_spaces_or_digits_in_a_string_end_the_turn(babbler, vocabulary, text):
    (token_id,) = vocabulary.encode(text)
    note = tool("note", {"properties": {"text": {"type": "string"}}, "required": ["text"]})
    reply = babbler.post(BASE | {"tools": [note], "logit_bias": {token_id: 100, vocabulary.encode(' "')[0]: 50}}).json()
    assert reply["choices"][0]["finish_reason"] == "length"
    assert "tool_calls" not in reply["choices"][0]["message"]
    assert reply["usage"]["completion_tokens"] < MAX_RUN_BYTES / len(text) + 30


def test_endless_digits_end_the_turn_and_make_no_number(babbler, vocabulary):
    count = tool("count", {"properties": {"n": {"type": "number"}}, "required": ["n"]})
    request = BASE | {"tools": [count], "parallel_tool_calls": False, "logit_bias": {vocabulary.encode("777")[0]: 100}}
    reply = babbler.post(request).json()
    assert (reply["choices"][0]["finish_reason"], reply["choices"][0]["message"].get("tool_calls")) == ("length", None)
    assert reply["usage"]["completion_tokens"] < MAX_RUN_BYTES / 3 + 30


def test_repeats_of_one_call_end_the_turn(babbler, vocabulary):
    request = BASE | {"tools": [tool("ring")], "logit_bias": {vocabulary.control_ids["<tool_call>"]: 100}}
    (choice,) = babbler.post(request).json()["choices"]
    assert (choice["finish_reason"], len(choice["message"]["tool_calls"])) == ("length", MAX_EQUAL_CALLS)


@pytest.mark.parametrize(
    ("rounds", "is_masked"),
    [
        ([("{}", "busy")] * 2, False),
        ([("{}", "busy")] * 3, True),
        ([('{"a": 1, "b": 2}', "busy"), ('{"b":2,"a":1}', "busy")] * 2, True),
        ([("{}", "busy"), ("{}", "busy"), ("{}", "free")], False),
        ([("{}", "busy"), ('{"a": 1}', "busy"), ("{}", "busy"), ("{}", "busy")], False),
    ],
)
def test_max_repeated_calls_makes_a_stuck_agent_answer(babbler, vocabulary, rounds, is_masked):
    messages = user("Go.")
    for index, (arguments, result) in enumerate(rounds):
        call = {"id": f"c{index}", "type": "function", "function": {"name": "ring", "arguments": arguments}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    request = {
        "messages": messages,
        "tools": [tool("ring")],
        "parallel_tool_calls": False,
        "logit_bias": {vocabulary.control_ids["<tool_call>"]: 100},
        "max_tokens": 30,
    }
    assert "tool_calls" in babbler.post(request).json()["choices"][0]["message"]
    message = babbler.post(request | {"max_repeated_calls": 3}).json()["choices"][0]["message"]
    assert ("tool_calls" not in message) == is_masked
