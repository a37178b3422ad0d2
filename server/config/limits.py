"""Bounds on what clients may ask. Each is a flag of `tooljig serve`."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from server.config.flag_values import seconds, size
from server.errors import BodyTooLargeError, LimitError

# Bounds the number of JSON values too, as even a one-byte value becomes a Python object.
_MIN_BYTES_PER_VALUE = 32


def _limit(default: int, meaning: str, read: Callable[[str], int] | None = None) -> Any:
    return field(default=default, metadata={"meaning": meaning, "type": read or size()})


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = _limit(16 * 2**20, "size of a request's body")
    max_json_depth: int = _limit(150, "nesting of a request's body, 200 at most")
    max_messages: int = _limit(10_000, "messages or input items in a request")
    max_tools: int = _limit(1024, "tools in a request")
    max_n: int = _limit(128, "choices in a request")
    max_stop_strings: int = _limit(64, "stop strings in a request")
    max_reply_tokens: int = _limit(10**6, "tokens of all of a request's choices, each top logprob counted as one")
    max_open_requests: int = _limit(1024, "requests being served or waiting; more get a 503")
    max_stored_bytes: int = _limit(256 * 2**20, "memory for stored Responses; 0 stores none", size(0))
    request_timeout: int = _limit(3600, "seconds for a reply, its wait in the queue included", seconds)
    client_timeout: int = _limit(60, "seconds for sending a body, and for a stall in reading a reply", seconds)

    def check_count(self, limit: str, count: int, param: str) -> None:
        if count > (most := getattr(self, limit)):
            flag = "--" + limit.replace("_", "-")
            raise LimitError(f"'{param}' has {count}, and the limit is {most} ({flag}).", param)

    def check_size(self, num_body_bytes: int) -> None:
        if num_body_bytes > self.max_body_bytes:
            raise BodyTooLargeError(f"The request body is larger than {self.max_body_bytes} bytes (--max-body-bytes).")

    def check_body(self, data: Any) -> None:
        """Runs before validation, which is slow on an oversized body. All protocols use these fields' names."""
        if not isinstance(data, dict):
            return
        for param, limit in _LIMITS_BY_LIST.items():
            if isinstance(items := data.get(param), list):
                self.check_count(limit, len(items), param)
        level: list[Any] = [data]
        num_values, most = 0, max(self.max_body_bytes // _MIN_BYTES_PER_VALUE, 10_000)
        for _ in range(self.max_json_depth):
            # The values of all of a level's objects and arrays, in one call to C.
            if not (level := gc.get_referents(*level)):
                return
            if (num_values := num_values + len(level)) > most:
                raise BodyTooLargeError(f"The request body has more than {most} values (--max-body-bytes).")
        if any(isinstance(value, dict | list) for value in level):
            raise LimitError(f"The body nests deeper than {self.max_json_depth} levels (--max-json-depth).")


_LIMITS_BY_LIST = {
    "messages": "max_messages",
    "input": "max_messages",
    "tools": "max_tools",
    "stop": "max_stop_strings",
    "stop_sequences": "max_stop_strings",
}
