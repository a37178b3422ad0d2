"""Finds the tools in a file, in the forms that people save them."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

# Where OpenAI, Anthropic and MCP keep a tool's schema.
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_SPACE = re.compile(r"\s*")


class FoundTool(NamedTuple):
    """As written, and so of any type."""

    name: Any
    description: Any
    schema: Any
    is_bare: bool = False  # a schema alone, which needs no name or description


def read_tools(data: bytes) -> list[FoundTool]:
    """Takes one JSON value, or several in a row as in JSON Lines. Raises ValueError."""
    text = data.decode(json.detect_encoding(data))
    tools: list[FoundTool] = []
    at, decoder = 0, json.JSONDecoder()
    while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        value, at = decoder.raw_decode(text, at)
        tools += _find(value)
    return tools


def _find(value: Any) -> Iterator[FoundTool]:
    match value:
        case list():
            for item in value:
                yield from _find(item)
        case {"messages": _} | {"input": _, "model": _}:
            yield from _find(value.get("tools") or value.get("functions") or [])
            if isinstance(answer := value.get("response_format"), dict) and "json_schema" in answer:
                yield from _find(answer)
        case (
            {"tools": list(inner)} | {"result": dict(inner)} | {"function": dict(inner)} | {"json_schema": dict(inner)}
        ):
            yield from _find(inner)
        case {"schema": schema, "name": _}:
            yield FoundTool(value["name"], None, schema, is_bare=True)
        case dict() if ("name" in value and "properties" not in value) or value.keys() & _SCHEMA_KEYS:
            schema = next((value[key] for key in _SCHEMA_KEYS if value.get(key) is not None), {})
            yield FoundTool(value.get("name"), value.get("description"), schema)
        case dict():
            yield FoundTool(value.get("title") or "schema", None, value, is_bare=True)
        case _:
            raise ValueError(f"expected tools or a schema, but found {json.dumps(value)[:40]}")
