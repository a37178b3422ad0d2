"""Memoizes work on a client's text for the length of one compilation.

A cache that outlived it would hold clients' memory, and let one API key time what another has sent.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_RESULTS: ContextVar[dict[object, Any] | None] = ContextVar("memoized_results", default=None)


@contextlib.contextmanager
def memo_scope() -> Iterator[None]:
    """Each schema opens one. Opened around a catalog, it lets the catalog's schemas share their results."""
    results = _RESULTS.get()
    token = _RESULTS.set({} if results is None else results)
    try:
        yield
    finally:
        _RESULTS.reset(token)


def memoized(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        results: dict[object, T] | None = _RESULTS.get()
        if results is None:
            return function(*args, **kwargs)
        if (key := (function, args, *kwargs.items())) not in results:
            results[key] = function(*args, **kwargs)
        return results[key]

    return wrapper
