"""Reads requests' bodies, and parses each list of tools only once: an agent sends the same one at every turn."""

import threading
from typing import Any, TypeVar

import msgspec
from cachetools import LRUCache
from fastapi import Request
from pydantic import BaseModel

from server.config.limits import Limits
from server.http.body import off_loop_if_large, parse_body
from server.http.request_log import request_log_of

Model = TypeVar("Model", bound=BaseModel)

# Of the tools' JSON. Parsed, it takes about ten times as much.
_MAX_CACHED_BYTES = 2**22
_MIN_TOOL_BYTES = 256

_split_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class RequestReader:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._lock = threading.Lock()  # large bodies are parsed on threads
        # By cache scope, protocol and JSON: the entry's size, and the tools.
        self._tools = LRUCache[tuple[str, type, bytes], tuple[int, Any]](_MAX_CACHED_BYTES, lambda entry: entry[0])

    async def read(self, request: Request, model: type[Model]) -> tuple[Model, int]:
        """The body and its size. The model has the field `tools`, whose value requests share: nothing may change it."""
        body = b"".join([chunk async for chunk in request.stream()])
        cache_scope = request_log_of(request).cache_scope
        return await off_loop_if_large(len(body), self.parse, body, model, cache_scope), len(body)

    def parse(self, body: bytes, model: type[Model], cache_scope: str) -> Model:
        try:
            fields = _split_fields(body)
        except (ValueError, RecursionError):  # parse_body repairs it, or says what is wrong
            fields = {}
        tools_json = bytes(fields.pop("tools", b""))
        if not 0 < len(tools_json) <= _MAX_CACHED_BYTES:
            return parse_body(body, model, self._limits)
        key = (cache_scope, model, tools_json)
        with self._lock:
            known = self._tools.get(key)
        if known is not None:
            return parse_body(msgspec.json.encode(fields), model, self._limits).model_copy(update={"tools": known[1]})
        parsed = parse_body(body, model, self._limits)
        tools = parsed.__dict__["tools"]
        if (num_bytes := max(len(tools_json), _min_bytes(tools), _MIN_TOOL_BYTES)) <= _MAX_CACHED_BYTES:
            with self._lock:
                self._tools[key] = (num_bytes, tools)
        return parsed


def _min_bytes(tools: list[Any]) -> int:
    """A short tool takes far more memory than its JSON, and a namespace's members each repeat its description."""
    num_bytes = len(tools) * _MIN_TOOL_BYTES
    for tool in tools:
        if members := tool.__dict__.get("tools"):
            num_bytes += _min_bytes(members) + len(members) * len(tool.description or "")
    return num_bytes
