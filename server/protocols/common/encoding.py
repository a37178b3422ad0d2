"""Replies as bytes: JSON bodies and server-sent events."""

from collections.abc import Mapping
from typing import Any

import msgspec
from fastapi import Response

Json = dict[str, Any]

# JSON may hold these as they are, but clients that split a stream with Python's splitlines() end a line at each.
_LINE_BREAK_ESCAPES = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def sse_frames(frames: list[Json], names_events: bool) -> bytes:
    encode = msgspec.json.encode
    if names_events:
        data = b"".join([b"event: %b\ndata: %b\n\n" % (frame["type"].encode(), encode(frame)) for frame in frames])
    else:
        data = b"".join([b"data: %b\n\n" % encode(frame) for frame in frames])
    if not data.isascii():
        for line_break, escape in _LINE_BREAK_ESCAPES:
            data = data.replace(line_break, escape)
    return data
