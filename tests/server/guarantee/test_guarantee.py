"""A model with random weights, at high temperature, must still make only valid calls."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jsonschema
import pytest

from chat_templates.formats import FORMATS
from tests.decoding.constraints.schema.generate import random_tool_schema
from tests.servers import serving, strict_json, tool, user


def count_valid_calls(server, tool_choice, favoured_ids, seed):
    """Among 100,000 equally likely tokens, a call would never begin, nor a string end, without favoured ones."""
    rng = random.Random(seed)
    schemas = {f"tool_{index}": random_tool_schema(rng) for index in range(rng.randint(1, 3))}
    reply = server.post(
        {
            "messages": user("Go."),
            "tools": [tool(name, schema, strict=rng.random() < 0.3) for name, schema in schemas.items()],
            "tool_choice": tool_choice,
            "parallel_tool_calls": rng.random() < 0.5,
            "logit_bias": dict.fromkeys(favoured_ids, 20),
            "temperature": 2,
            "seed": seed,
            "max_tokens": 120,
        }
    )
    assert reply.status_code == 200, reply.text
    message = reply.json()["choices"][0]["message"]
    if tool_choice == "required":  # there is no text at all, in which a marker could turn up
        assert not message["content"]
    else:
        assert "<tool_call>" not in (message["content"] or "")
    for function in (call["function"] for call in message.get("tool_calls", [])):
        jsonschema.validate(strict_json(function["arguments"]), schemas[function["name"]])
    return len(message.get("tool_calls", []))


def num_replies_with_calls(*arguments):
    with ThreadPoolExecutor(8) as pool:
        return sum(map(bool, pool.map(partial(count_valid_calls, *arguments), range(40))))


@pytest.mark.parametrize("tool_choice", ["required", "auto"])
def test_every_call_is_valid(babbler, vocabulary, tool_choice):
    favoured = [vocabulary.control_ids["<tool_call>"], *vocabulary.encode('"')]
    assert num_replies_with_calls(babbler, tool_choice, favoured) >= 25


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"hermes"}))
def test_every_call_is_valid_in_the_other_formats(random_model_folder, vocabulary, name):
    endings = ("\n", "</", "parameter", ">\n") if name == "qwen-xml" else ('"', "'", "]")
    with serving(random_model_folder, "--call-format", name, "--on-conflict", "force", OMP_NUM_THREADS="1") as server:
        assert num_replies_with_calls(server, "required", [vocabulary.encode(text)[0] for text in endings]) >= 10


def test_a_call_cut_off_by_the_limit_is_dropped(babbler):
    request = {
        "messages": user("Go."),
        "tools": [tool("delete", {"properties": {"path": {"const": "/home/ada/old/notes"}}, "required": ["path"]})],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    whole = babbler.post(request).json()
    for max_tokens in range(1, whole["usage"]["completion_tokens"] - 1):
        (choice,) = babbler.post(request | {"max_tokens": max_tokens}).json()["choices"]
        assert choice["finish_reason"] == "length"
        assert choice["message"] == {"role": "assistant", "content": "", "refusal": None}


def test_an_unsatisfiable_tool_leaves_the_others_working(babbler):
    impossible = tool("impossible", {"properties": {"a": {"type": "integer", "enum": ["x"]}}, "required": ["a"]})
    request = {"messages": user("Go."), "tool_choice": "required", "parallel_tool_calls": False}
    (choice,) = babbler.post(request | {"tools": [impossible, tool("ring")]}).json()["choices"]
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "ring", "arguments": "{}"}
    assert "'impossible' is masked out" in babbler.log
    assert babbler.post(request | {"tools": [impossible]}).status_code == 400
    assert babbler.post(request | {"tools": [impossible], "tool_choice": "auto", "max_tokens": 3}).status_code == 200
