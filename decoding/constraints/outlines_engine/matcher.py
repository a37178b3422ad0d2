"""A position in an Outlines index."""

import pickle

import numpy as np
from outlines_core import Index

from decoding.constraints.constraint import GrammarError
from decoding.vocabulary import Vocabulary

_NUM_RECENT_TOKENS = 4


class IndexTables:
    """An index, with cached masks and next tokens for its states. End tokens are ordinary tokens in it."""

    def __init__(self, index: Index, vocabulary: Vocabulary) -> None:
        self.index = index
        self.vocabulary = vocabulary
        self._masks: dict[int, bytes] = {}
        self._next_ids: dict[int, list[int]] = {}
        controls = set(vocabulary.control_ids.values()) | vocabulary.end_ids
        # Single bytes and control tokens: every continuation begins with one of these.
        self._smallest_ids = [i for i, text in enumerate(vocabulary.token_bytes) if len(text) == 1 or i in controls]
        self.control_ids = controls

    def mask(self, state: int) -> bytes:
        if state not in self._masks:
            is_allowed = np.zeros(-(-self.vocabulary.grammar_tokenizer.vocab_size // 32) * 32, np.bool_)
            is_allowed[self.index.get_allowed_tokens(state)] = True
            self._masks[state] = np.packbits(is_allowed, bitorder="little").tobytes()
        return self._masks[state]

    def next_ids(self, state: int) -> list[int]:
        """The single bytes and control tokens that may come next."""
        if state not in self._next_ids:
            step = self.index.get_next_state
            self._next_ids[state] = [i for i in self._smallest_ids if step(state, i) is not None]
        return self._next_ids[state]


class IndexMatcher:
    def __init__(self, tables: IndexTables, state: int, recent_ids: list[int]) -> None:
        self._tables = tables
        self._state = state
        self._recent_ids = recent_ids  # since the last control token: they decide how forced text is split

    @classmethod
    def load(cls, source: bytes, vocabulary: Vocabulary) -> "IndexMatcher":
        index = pickle.loads(source)
        return cls(IndexTables(index, vocabulary), index.get_initial_state(), [])

    def copy(self) -> "IndexMatcher":
        return IndexMatcher(self._tables, self._state, self._recent_ids)

    def allows(self, token_id: int) -> bool:
        return self._tables.index.get_next_state(self._state, token_id) is not None

    def mask(self) -> bytes:
        return self._tables.mask(self._state)

    def consume(self, token_ids: list[int]) -> None:
        for token_id in token_ids:
            state = self._tables.index.get_next_state(self._state, token_id)
            if state is None:
                raise GrammarError(f"token {token_id} does not satisfy the grammar")
            self._state = state
            is_control = token_id in self._tables.control_ids
            self._recent_ids = [] if is_control else [*self._recent_ids, token_id][-_NUM_RECENT_TOKENS:]

    def jump_forward(self) -> list[int]:
        tables, vocabulary = self._tables, self._tables.vocabulary
        state, text = self._state, bytearray()
        while len(next_ids := tables.next_ids(state)) == 1 and next_ids[0] not in tables.control_ids:
            text += vocabulary.token_bytes[next_ids[0]]
            state = tables.index.get_next_state(state, next_ids[0])
        forced = vocabulary.grammar_tokenizer.tokenize_partial(bytes(text), self._recent_ids)[0] if text else []
        self.consume(forced)
        next_ids = tables.next_ids(self._state)
        if len(next_ids) == 1 and next_ids[0] in tables.control_ids and not self.is_finished:
            self.consume(next_ids)
            return forced + next_ids + self.jump_forward()
        return forced

    @property
    def is_finished(self) -> bool:
        return self._tables.vocabulary.end_ids.issuperset(self._tables.next_ids(self._state))
