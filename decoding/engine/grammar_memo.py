"""Remembers a grammar's answers along the paths that replies take again and again, such as a call's opening.

A place is named by all the tokens that lead to it, so the answers are exact. Only answers are kept, never matchers:
a reply builds its own when it first asks something new.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from decoding.constraints.constraint import Constraint

_MAX_BYTES = 2**26
# Estimates of memory.
_PLACE_BYTES = 600
_ENTRY_BYTES = 150
_TOKEN_BYTES = 40


@dataclass(slots=True)
class _Place:
    following: dict[Hashable, "_Place | None"] = field(default_factory=dict)  # None: that way was taken only once
    allows: dict[int, bool] = field(default_factory=dict)
    mask: bytes | None = None
    forced_ids: list[int] | None = None
    is_finished: bool | None = None


class GrammarMemo:
    """When it is full, it starts again from nothing."""

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._starts = _Place()
        self._num_bytes = 0

    def wrap(self, key: Hashable, start: Constraint) -> Constraint:
        """Equal keys must stand for the same grammar."""
        place = self.follow(self._starts, key, 0)
        return start if place is None else _MemoizedMatcher(self, place, start, ())

    def follow(self, place: _Place, way: Hashable, num_tokens: int) -> _Place | None:
        """A way gets a place when it is taken for the second time, so values that never repeat cost little."""
        if way not in place.following:
            place.following[way] = None
            self.count(_ENTRY_BYTES + _TOKEN_BYTES * num_tokens)
        elif place.following[way] is None:
            place.following[way] = _Place()
            self.count(_PLACE_BYTES)
        return place.following[way]

    def count(self, num_bytes: int) -> None:
        self._num_bytes += num_bytes
        if self._num_bytes > self._max_bytes:
            self._starts, self._num_bytes = _Place(), 0


class _MemoizedMatcher:
    """Stands `pending_ids` behind `inner`, which copies share and so is never moved."""

    __slots__ = ("_inner", "_memo", "_pending_ids", "_place")

    def __init__(self, memo: GrammarMemo, place: _Place, inner: Constraint, pending_ids: tuple[int, ...]) -> None:
        self._memo, self._inner, self._pending_ids = memo, inner, pending_ids
        self._place: _Place | None = place  # None once it has left the known paths

    def copy(self) -> Constraint:
        if self._place is None:
            return self._caught_up().copy()
        return _MemoizedMatcher(self._memo, self._place, self._inner, self._pending_ids)

    def allows(self, token_id: int) -> bool:
        if (place := self._place) is None:
            return self._caught_up().allows(token_id)
        if token_id not in place.allows:
            inner = self._caught_up()
            # A matcher that fails just now says no. `is_finished` then raises, or lets it recover.
            place.allows[token_id] = inner.allows(token_id) or (not inner.is_finished and inner.allows(token_id))
            self._memo.count(_ENTRY_BYTES)
        return place.allows[token_id]

    def mask(self) -> bytes:
        if (place := self._place) is None:
            return self._caught_up().mask()
        if place.mask is None:
            place.mask = self._caught_up().mask()
            self._memo.count(len(place.mask))
        return place.mask

    def consume(self, token_ids: list[int]) -> None:
        self._pending_ids += tuple(token_ids)
        self._follow(token_ids)

    def jump_forward(self) -> list[int]:
        place = self._place
        if place is not None and place.forced_ids is not None:
            self.consume(place.forced_ids)
            return place.forced_ids.copy()
        self._catch_up()
        forced_ids = self._inner.jump_forward()
        if place is not None:
            place.forced_ids = forced_ids.copy()
            self._memo.count(_TOKEN_BYTES * len(forced_ids))
        self._follow(forced_ids)
        return forced_ids

    @property
    def is_finished(self) -> bool:
        if (place := self._place) is None:
            return self._caught_up().is_finished
        if place.is_finished is None:
            place.is_finished = self._caught_up().is_finished
        return place.is_finished

    def _follow(self, token_ids: list[int]) -> None:
        if token_ids and self._place is not None:
            self._place = self._memo.follow(self._place, tuple(token_ids), len(token_ids))

    def _caught_up(self) -> Constraint:
        if self._pending_ids:
            self._catch_up()
        return self._inner

    def _catch_up(self) -> None:
        """Afterwards no copy shares `inner`."""
        inner = self._inner.copy()
        inner.consume(list(self._pending_ids))
        self._inner, self._pending_ids = inner, ()
