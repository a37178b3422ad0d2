"""The little that the benchmark's clients must know of each protocol."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from chat_templates.request import Tool


class Reply(NamedTuple):
    content: Any  # a text, or a call's name and arguments
    num_prompt_tokens: int
    num_tokens: int


class WireProtocol(NamedTuple):
    path: str
    messages_field: str
    max_tokens_field: str
    declare: Callable[[Tool], dict[str, Any]]
    read_call: Callable[[bytes], Reply]


def read_chat_stream(body: bytes) -> Reply:
    chunks = [json.loads(line.removeprefix(b"data: ")) for line in body.splitlines() if line.startswith(b"data: {")]
    text = "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
    return Reply(text, chunks[-1]["usage"]["prompt_tokens"], chunks[-1]["usage"]["completion_tokens"])


def _read_chat(body: bytes) -> Reply:
    reply = json.loads(body)
    call, usage = reply["choices"][0]["message"]["tool_calls"][0]["function"], reply["usage"]
    return Reply((call["name"], json.loads(call["arguments"])), usage["prompt_tokens"], usage["completion_tokens"])


def _read_responses(body: bytes) -> Reply:
    reply = json.loads(body)
    call, usage = reply["output"][0], reply["usage"]
    return Reply((call["name"], json.loads(call["arguments"])), usage["input_tokens"], usage["output_tokens"])


def _read_messages(body: bytes) -> Reply:
    reply = json.loads(body)
    call, usage = reply["content"][0], reply["usage"]
    num_prompt_tokens = usage["input_tokens"] + usage["cache_read_input_tokens"]
    return Reply((call["name"], call["input"]), num_prompt_tokens, usage["output_tokens"])


def _function(tool: Tool, schema_field: str = "parameters") -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, schema_field: tool.parameters}


CHAT = WireProtocol(
    "/v1/chat/completions",
    "messages",
    "max_tokens",
    lambda tool: {"type": "function", "function": _function(tool)},
    _read_chat,
)
RESPONSES = WireProtocol(
    "/v1/responses", "input", "max_output_tokens", lambda tool: {"type": "function", **_function(tool)}, _read_responses
)
MESSAGES = WireProtocol(
    "/v1/messages", "messages", "max_tokens", lambda tool: _function(tool, "input_schema"), _read_messages
)
