"""A position in an Outlines index."""

import functools
import pickle

import numpy as np
from outlines_core import Index

from decoding.constraints.constraint import GrammarError
from decoding.constraints.jump_forward import BoundedJumps, smallest_ids
from decoding.vocabulary import Vocabulary

_MAX_CACHED_STATES = 256


class IndexTables:
    """An index, with cached masks and next tokens for its states. End tokens are ordinary tokens in it."""

    def __init__(self, index: Index, vocabulary: Vocabulary) -> None:
        self._index = index
        self.vocabulary = vocabulary
        self.mask = functools.lru_cache(_MAX_CACHED_STATES)(self._mask)
        self.next_ids = functools.lru_cache(_MAX_CACHED_STATES)(self._next_ids)

    def next_state(self, state: int, token_id: int) -> int | None:
        after = self._index.get_next_state(state, token_id)
        # A client's `.` also matches the letters that spell an end token, which must not end the reply early.
        if token_id in self.vocabulary.end_ids and after is not None and not self._index.is_final_state(after):
            return None
        return after

    def _mask(self, state: int) -> bytes:
        is_allowed = np.zeros(-(-self.vocabulary.grammar_tokenizer.vocab_size // 32) * 32, np.bool_)
        is_allowed[self._index.get_allowed_tokens(state) or []] = True
        for token_id in self.vocabulary.end_ids:
            is_allowed[token_id] = self.next_state(state, token_id) is not None
        return np.packbits(is_allowed, bitorder="little").tobytes()

    def _next_ids(self, state: int) -> list[int]:
        """The single bytes and control tokens that may come next."""
        if next_ids := [i for i in smallest_ids(self.vocabulary) if self.next_state(state, i) is not None]:
            return next_ids
        raise GrammarError("no text can follow the reply so far")


class IndexMatcher:
    def __init__(self, tables: IndexTables, state: int) -> None:
        self._tables = tables
        self._state = state

    def copy(self) -> "IndexMatcher":
        return IndexMatcher(self._tables, self._state)

    def allows(self, token_id: int) -> bool:
        return self._tables.next_state(self._state, token_id) is not None

    def mask(self) -> bytes:
        return self._tables.mask(self._state)

    def consume(self, token_ids: list[int]) -> None:
        for token_id in token_ids:
            if (state := self._tables.next_state(self._state, token_id)) is None:
                raise GrammarError(f"token {token_id} does not satisfy the grammar")
            if token_id not in self._tables.vocabulary.end_ids:
                self._state = state

    def only_next(self) -> int | None:
        next_ids = self._tables.next_ids(self._state)
        return next_ids[0] if len(next_ids) == 1 else None

    @property
    def is_finished(self) -> bool:
        return self._tables.vocabulary.end_ids.issuperset(self._tables.next_ids(self._state))


def load_matcher(source: bytes, vocabulary: Vocabulary) -> BoundedJumps:
    index = pickle.loads(source)
    return BoundedJumps(IndexMatcher(IndexTables(index, vocabulary), index.get_initial_state()), vocabulary)
