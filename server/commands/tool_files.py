"""Finds the tools in a file, in the forms that people save them."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from chat_templates.request import SchemaNote
from server.protocols.common.tool_schema import find_schema

# Where OpenAI, Anthropic and MCP keep a tool's schema.
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_SPACE = re.compile(r"\s*")


class FoundTool(NamedTuple):
    """As written, and so of any type."""

    name: Any
    description: Any
    schema: Any  # None if what stands in its place is no schema
    notes: tuple[SchemaNote, ...] = ()  # on where the schema was found
    is_bare: bool = False  # a schema alone, which needs no name or description


def read_tools(data: bytes) -> list[FoundTool]:
    """Takes one JSON value, or several in a row as in JSON Lines. Equal copies count once. Raises ValueError."""
    text = data.decode(json.detect_encoding(data))
    tools: list[FoundTool] = []
    at, decoder = 0, json.JSONDecoder()
    while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        value, at = decoder.raw_decode(text, at)
        tools += _find(value)
    return list({json.dumps(tool[:3], sort_keys=True): tool for tool in tools}.values())


def _tool(definition: dict[str, Any], schema_key: str) -> FoundTool:
    given = {key: value for key, value in definition.items() if value is not None}
    return FoundTool(given.get("name"), given.get("description"), *find_schema(given, schema_key))


def _find(value: Any) -> Iterator[FoundTool]:
    match value:
        case list():
            for item in value:
                yield from _find(item)
        case {"messages": _} | {"input": _, "model": _}:
            yield from _find(value.get("tools") or value.get("functions") or [])
            if isinstance(answer := value.get("response_format"), dict) and "json_schema" in answer:
                yield from _find(answer)
        case {"function": dict(definition)}:  # as in the server, a schema beside the function counts as inside it
            yield _tool(value | {key: field for key, field in definition.items() if field is not None}, "parameters")
        case {"type": "custom", "custom": dict(definition)}:
            yield _tool(definition, "parameters")
        case {"type": "function"}:
            yield _tool(value, "parameters")
        case {"tools": list(inner)} | {"result": dict(inner)} | {"json_schema": dict(inner)}:
            yield from _find(inner)
        case {"schema": schema, "name": _}:
            yield FoundTool(value["name"], None, schema, is_bare=True)
        case dict() if ("name" in value and "properties" not in value) or value.keys() & _SCHEMA_KEYS:
            yield _tool(value, next((key for key in _SCHEMA_KEYS if value.get(key) is not None), "parameters"))
        case dict():
            yield FoundTool(value.get("title") or "schema", None, value, is_bare=True)
        case _:
            raise ValueError(f"expected tools or a schema, but found {json.dumps(value)[:40]}")
