"""Puts a conversation into the shape that publishers' templates expect."""

import itertools
import json
import math
from dataclasses import replace
from typing import Any, NamedTuple

from chat_templates.request import JsonAnswer, Message, Tool, TurnRequest, decode_arguments

Json = dict[str, Any]


class Catalog(NamedTuple):
    """A request's tools as the template gets them."""

    tools: list[Json]
    digest: bytes


def arranged_messages(request: TurnRequest) -> list[Message]:
    """With one system message at the start at most, and with results in the order of their calls."""
    messages = _with_results_in_call_order(_with_names_in_content(request.messages))
    num_leading = next((i for i, message in enumerate(messages) if message.role != "system"), len(messages))
    # Later system messages stay in place: moving them up would spoil the prefix cache.
    instructions = [message.content for message in messages[:num_leading]]
    if isinstance(request.answer, JsonAnswer):
        instructions.append(_answer_instructions(request.answer, has_tools=bool(request.tools)))
    system = [Message("system", "\n\n".join(instructions))] if instructions else []
    return system + messages[num_leading:]


def template_tools(tools: tuple[Tool, ...]) -> list[Json] | None:
    """None if there are no tools: an empty list makes some templates print their tool instructions."""
    functions = [
        {"name": tool.name, "description": tool.description or "", "parameters": tool.parameters} for tool in tools
    ]
    return [{"type": "function", "function": function} for function in functions] or None


def _answer_instructions(answer: JsonAnswer, has_tools: bool) -> str:
    """The mask enforces the schema, but only the prompt can tell the model what its fields mean."""
    opening = "When you do not call a tool, answer" if has_tools else "Answer"
    if answer.schema is None:
        return f"{opening} with a JSON object."
    schema = json.dumps(answer.schema, ensure_ascii=False)
    return f"{opening} with JSON that fits this schema:\n{schema}\n{answer.description or ''}".rstrip()


def _with_names_in_content(messages: tuple[Message, ...]) -> list[Message]:
    """Hardly any template prints a `name`, so it opens the content. A result's call already names its tool."""
    shown = []
    tool_names: dict[str, str] = {}
    for message in messages:
        for call in message.calls:
            tool_names[call.id] = call.name
        if message.name and not (message.role == "tool" and message.name == tool_names.get(message.call_id)):
            message = replace(message, content=f"{message.name}: {message.content}", name="")
        shown.append(message)
    return shown


def _with_results_in_call_order(messages: list[Message]) -> list[Message]:
    """Most templates print no ids, so order is all that tells the model which result answers which call."""
    ordered: list[Message] = []
    ranks: dict[str, int] = {}
    numbers = itertools.count()
    for _, group in itertools.groupby(messages, lambda message: message.role == "assistant"):
        run = list(group)
        ranks |= {call.id: next(numbers) for message in run for call in message.calls}
        results = (message for message in run if message.role == "tool")
        in_order = iter(sorted(results, key=lambda result: ranks.get(result.call_id, math.inf)))
        ordered += [next(in_order) if message.role == "tool" else message for message in run]
    return ordered


def as_template_message(message: Message) -> Json:
    fields: Json = {"role": message.role, "content": message.content}
    if message.reasoning:
        fields["reasoning_content"] = message.reasoning
    if message.calls:
        fields["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": decode_arguments(c.arguments)}}
            for c in message.calls
        ]
    if message.role == "tool":
        fields["tool_call_id"] = message.call_id
    return fields
