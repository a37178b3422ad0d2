"""Keeps the work on a prompt's unchanged parts for the next request."""

import dataclasses
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from cachetools import LRUCache

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

# The cache's own tables and tuples.
_ENTRY_BYTES = 400


class PromptCache:
    """Least recently used, bounded in bytes of keys and values, and safe for threads. Values are shared: never
    change one. Scopes share no entries, so that one API key cannot time what another has sent.
    """

    def __init__(self, max_bytes: int) -> None:
        self._entries: LRUCache[Hashable, tuple[Any, int]] = LRUCache(max_bytes, lambda entry: entry[1])
        self._lock = threading.Lock()

    def find(self, scope: str, key: Hashable) -> Any:
        """None on a miss."""
        with self._lock:
            try:
                return self._entries[scope, key][0]
            except KeyError:
                return None

    def store(self, scope: str, key: Hashable, value: Any) -> None:
        if (num_bytes := _ENTRY_BYTES + _num_bytes(key) + _num_bytes(value)) <= self._entries.maxsize:
            with self._lock:
                self._entries[scope, key] = value, num_bytes

    def get(self, scope: str, key: Hashable, build: Callable[[], Value]) -> Value:
        if (value := self.find(scope, key)) is None:
            self.store(scope, key, value := build())
        return value

    def get_all(self, scope: str, keys: Sequence[Key], build: Callable[[list[Key]], list[Value]]) -> list[Value]:
        """`build` gets all the missing keys in one call."""
        values = [self.find(scope, key) for key in keys]
        if missing := [index for index, value in enumerate(values) if value is None]:
            for index, value in zip(missing, build([keys[index] for index in missing]), strict=True):
                values[index] = value
                self.store(scope, keys[index], value)
        return values


def _num_bytes(value: Any) -> int:
    if isinstance(value, str | bytes):
        return sys.getsizeof(value)
    if isinstance(value, dict):
        return sys.getsizeof(value) + sum(map(_num_bytes, (*value, *value.values())))
    if isinstance(value, list | tuple):
        return sys.getsizeof(value) + sum(map(_num_bytes, value))
    return sys.getsizeof(value) + (_num_bytes(vars(value)) if dataclasses.is_dataclass(value) else 0)
