import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from decoding.constraints.cache import CompileCache


def test_entries_are_bounded_in_bytes_and_kept_apart_by_scope():
    cache = CompileCache(10, len)
    assert cache.get("a", 1, lambda: "first") == "first"
    assert cache.get("b", 1, lambda: "other") == "other"
    assert cache.get("a", 1, lambda: "again") == "first"
    assert cache.get("a", 2, lambda: "larger than the cache") == "larger than the cache"
    assert cache.get("a", 2, lambda: "third") == "third"
    assert cache.get("b", 1, lambda: "evicted") == "evicted"


def test_a_failure_is_not_kept():
    cache = CompileCache(10, len)
    with pytest.raises(ZeroDivisionError):
        cache.get("", 1, lambda: 1 / 0)
    assert cache.get("", 1, lambda: "fine") == "fine"


def test_equal_misses_compile_once_and_hold_up_no_other_key():
    cache, has_begun, may_end = CompileCache(10, len), threading.Event(), threading.Event()

    def slow():
        has_begun.set()
        may_end.wait()
        return "once"

    with ThreadPoolExecutor(4) as threads:
        results = [threads.submit(cache.get, "", 1, slow)]
        has_begun.wait()
        results += [threads.submit(cache.get, "", 1, lambda: "twice") for _ in range(3)]
        assert cache.get("", 2, lambda: "other") == "other"
        may_end.set()
    assert [result.result() for result in results] == ["once"] * 4
