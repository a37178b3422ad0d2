"""What a Response's input items add up to: the messages, and the tools and settings that hold at their end."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from chat_templates.request import Call, Message
from server.http.errors import ApiError
from server.protocols.common.tools import Catalog, ClientTool, by_unique_name, custom_arguments
from server.protocols.openai.responses_request import (
    InputItem,
    ResponsesRequest,
    TextFormat,
    ToolReference,
    ToolUpdate,
)
from server.protocols.openai.responses_tools import SEARCH_NAME, ResponsesTool, flat_name

# Namespaces, items and references all bring in tools before --max-tools can be checked. These bound that work.
_MAX_MENTIONED_TOOLS = 20_000
_MAX_REPEATED_CHARS = 2**24


class Conversation(NamedTuple):
    messages: tuple[Message, ...]
    catalog: Catalog
    has_server_search: bool
    text_format: TextFormat
    reasoning_effort: str | None


def read_conversation(body: ResponsesRequest, items: list[InputItem]) -> Conversation:
    tools, text, effort = _ChangingTools(body.tools), body.text, body.reasoning.effort
    for item in items:
        if item.type == "additional_tools":
            tools.define(item.tools)
        elif item.type == "tool_search_output":
            tools.define(item.tools, are_copies=True)
        elif item.type == "configuration_update" and (update := item.update):
            text, effort = update.text or text, update.reasoning.effort or effort
            if update.tools:
                tools.update(update.tools)
    has_server_search = any(tool.type == "tool_search" and tool.execution == "server" for tool in body.tools)
    return Conversation(_messages(body.instructions, items), tools.catalog(), has_server_search, text.format, effort)


class _ChangingTools:
    def __init__(self, tools: list[ResponsesTool]) -> None:
        self._num_mentioned = self._num_repeated_chars = 0
        self._declared = by_unique_name(
            (f"tools[{index}].name", entry) for index, tool in enumerate(tools) for entry in self._entries(tool)
        )
        self._namespaces: defaultdict[str | None, set[str]] = defaultdict(set)
        for name, entry in self._declared.items():
            self._namespaces[entry.namespace].add(name)
        self._active = set(self._declared)
        # A client that runs the search itself runs no deferred tool before its search has found it.
        if any(entry.kind == "search" for entry in self._declared.values()):
            self._active = {name for name, entry in self._declared.items() if entry.deferred_definition is None}

    def define(self, tools: Iterable[ResponsesTool], are_copies: bool = False) -> None:
        """Copies, which clients may shorten, do not replace a declared tool."""
        for entry in (entry for tool in tools for entry in self._entries(tool)):
            name = entry.tool.name
            if not (are_copies and name in self._declared):
                self._declared[name] = entry
                self._namespaces[entry.namespace].add(name)
            self._active.add(name)

    def update(self, update: ToolUpdate) -> None:
        if update.replace is not None:
            self._active.clear()
        for reference in update.remove:
            self._active -= self._names(reference)
        for entry in [*(update.replace or ()), *update.add]:
            if entry.definition is None:
                self._active |= self._names(entry.reference)
            else:
                self.define([entry.definition])

    def catalog(self) -> Catalog:
        return Catalog({name: entry for name, entry in self._declared.items() if name in self._active})

    def _entries(self, tool: ResponsesTool) -> list[ClientTool]:
        self._count(len(tool.tools) or 1)
        self._num_repeated_chars += len(tool.description or "") * len(tool.tools)
        if self._num_repeated_chars > _MAX_REPEATED_CHARS:
            raise ApiError(
                400, "The namespaces' descriptions are too long to be shown with each of their tools.", "tools"
            )
        return tool.client_tools

    def _count(self, num_tools: int) -> None:
        self._num_mentioned += num_tools
        if self._num_mentioned > _MAX_MENTIONED_TOOLS:
            raise ApiError(400, f"The request and its items mention more than {_MAX_MENTIONED_TOOLS} tools.", "tools")

    def _names(self, reference: ToolReference) -> set[str]:
        if reference.type == "namespace":
            names = self._namespaces[reference.name]
        elif reference.type in ("function", "custom"):
            names = {flat_name(reference.namespace, reference.name)} & self._declared.keys()
        else:  # a hosted tool, or the search
            return {SEARCH_NAME} if reference.type == "tool_search" else set()
        if not names:
            raise ApiError(400, f"A configuration update names '{reference.name}', which is not declared.", "input")
        self._count(len(names))
        return names


def _messages(instructions: str | None, items: list[InputItem]) -> tuple[Message, ...]:
    """Consecutive assistant items become one message."""
    messages = [Message("system", instructions)] if instructions else []
    pieces = (message for item in items for message in _item_messages(item))
    for role, group in itertools.groupby(pieces, lambda message: message.role):
        run = list(group)
        messages += [_merged(run)] if role == "assistant" else run
    if not messages:
        raise ApiError(400, "A request needs 'input'.", "input")
    return tuple(messages)


def _merged(parts: list[Message]) -> Message:
    content = "\n".join(part.content for part in parts if part.content)
    reasoning = "\n".join(part.reasoning for part in parts if part.reasoning)
    calls = tuple(call for part in parts for call in part.calls)
    return Message("assistant", content, reasoning, calls, name=parts[0].name)


def _item_messages(item: InputItem) -> Iterator[Message]:
    """Nothing for a search that the server ran: the model never wrote it."""

    def call(call_id: str, name: str, arguments: str) -> Message:
        return Message("assistant", calls=(Call(call_id, name, arguments),))

    match item.type:
        case "message":
            assert item.role is not None
            yield Message(
                "system" if item.role == "developer" else item.role, item.content, item.summary, name=item.name
            )
        case "reasoning":
            yield Message("assistant", reasoning=item.content or item.summary)
        case "function_call":
            yield call(item.call_id, flat_name(item.namespace, item.name), item.arguments)
        case "custom_tool_call":
            yield call(item.call_id, flat_name(item.namespace, item.name), custom_arguments(item.input))
        case "function_call_output" | "custom_tool_call_output":
            yield Message("tool", item.output, call_id=item.call_id)
        case "mcp_call":
            yield call(item.id, item.name, item.arguments)
            yield Message("tool", item.output, call_id=item.id)
        case "tool_search_call" if item.execution == "client":
            yield call(item.call_id, SEARCH_NAME, item.arguments)
        case "tool_search_output" if item.execution == "client":
            names = ", ".join(entry.tool.name for tool in item.tools for entry in tool.client_tools)
            yield Message("tool", f"You can now call: {names}" if names else "No tool was found.", call_id=item.call_id)
