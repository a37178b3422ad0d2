"""The cache behind every compiled schema, grammar and matcher."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

from cachetools import LRUCache

Value = TypeVar("Value")


class CompileCache(Generic[Value]):
    """Least recently used, bounded in bytes, and safe for threads. Failures are not kept.

    Threads that miss the same key at once share one compilation, and its error if it fails.
    """

    def __init__(self, max_bytes: int, num_bytes: Callable[[Value], int]) -> None:
        self._values: LRUCache[Hashable, Value] = LRUCache(max_bytes, num_bytes)
        self._pending: dict[Hashable, Future[Value]] = {}
        self._lock = threading.Lock()

    def peek(self, cache_scope: str, key: Hashable) -> Value | None:
        """Never builds, and never waits for a build."""
        with self._lock:
            return self._values.get((cache_scope, key))

    def get(self, cache_scope: str, key: Hashable, build: Callable[[], Value]) -> Value:
        """Scopes share no entries, so that one API key cannot time what another has sent."""
        key = (cache_scope, key)
        with self._lock:
            if key in self._values:
                return self._values[key]
            mine: Future[Value] = Future()
            pending = self._pending.setdefault(key, mine)
        if pending is not mine:
            return pending.result()
        try:
            value = build()
            with self._lock:
                if self._values.getsizeof(value) <= self._values.maxsize:
                    self._values[key] = value
            mine.set_result(value)
            return value
        except BaseException as error:
            mine.set_exception(error)
            raise
        finally:
            with self._lock:
                del self._pending[key]
            del mine, pending  # else a failure's traceback, with all that it refers to, waits for the cycle collector
