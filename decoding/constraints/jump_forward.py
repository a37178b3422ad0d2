"""Jump-forward decoding over any matcher, with a bound on each call's work."""

import functools
import itertools
from typing import Protocol, Self

from decoding.vocabulary import Vocabulary

_NUM_RECENT_TOKENS = 4
_MAX_RUN_BYTES = 64  # a call stops at the first whole token past this


class PlainMatcher(Protocol):
    """A `Constraint` that forces nothing: its mask has every token whose bytes fit."""

    def copy(self) -> Self: ...

    def allows(self, token_id: int) -> bool: ...

    def mask(self) -> bytes: ...

    def consume(self, token_ids: list[int]) -> None: ...

    def only_next(self) -> int | None:
        """The one of `smallest_ids` that may come next, unless there are several or none."""

    @property
    def is_finished(self) -> bool: ...


@functools.lru_cache(maxsize=4)
def smallest_ids(vocabulary: Vocabulary) -> list[int]:
    """One token for each byte, and the control tokens: every continuation begins with one of these."""
    controls = set(vocabulary.control_ids.values()) | vocabulary.end_ids
    by_byte = {text: i for i, text in enumerate(vocabulary.token_bytes) if len(text) == 1 and i not in controls}
    return [*by_byte.values(), *controls]


class BoundedJumps:
    """A `Constraint` that hands out a long forced run in pieces, in the tokenizer's own tokens.

    Between two pieces the mask allows only the run's next token, so the model cannot split the run differently.
    """

    def __init__(
        self, inner: PlainMatcher, vocabulary: Vocabulary, recent_ids: tuple[int, ...] = (), next_id: int | None = None
    ) -> None:
        self._inner = inner
        self._vocabulary = vocabulary
        self._recent_ids = recent_ids  # they decide how forced text is split
        self._next_id = next_id  # set between two pieces

    def copy(self) -> "BoundedJumps":
        return BoundedJumps(self._inner.copy(), self._vocabulary, self._recent_ids, self._next_id)

    def allows(self, token_id: int) -> bool:
        return self._inner.allows(token_id) if self._next_id is None else token_id == self._next_id

    def mask(self) -> bytes:
        mask = self._inner.mask()
        return mask if self._next_id is None else (1 << self._next_id).to_bytes(len(mask), "little")

    def consume(self, token_ids: list[int]) -> None:
        if token_ids:
            self._inner.consume(token_ids)
            self._recent_ids, self._next_id = (*self._recent_ids, *token_ids)[-_NUM_RECENT_TOKENS:], None

    def jump_forward(self) -> list[int]:
        forced, is_cut = self._look_ahead()
        next_id = forced.pop() if is_cut else None
        self.consume(forced)
        self._next_id = next_id
        return forced

    @property
    def is_finished(self) -> bool:
        return self._inner.is_finished

    def _look_ahead(self) -> tuple[list[int], bool]:
        """The forced tokens, and whether the run goes on behind them."""
        vocabulary, tokenizer, ahead = self._vocabulary, self._vocabulary.grammar_tokenizer, self._inner.copy()
        forced: list[int] = []
        recent_ids = list(itertools.takewhile(lambda i: not tokenizer.is_special_token(i), self._recent_ids[::-1]))[
            ::-1
        ]
        text = b""
        for num_bytes in itertools.count(1):
            if (token_id := ahead.only_next()) is None or token_id in vocabulary.end_ids:
                break
            ahead.consume([token_id])
            if tokenizer.is_special_token(token_id):
                forced += [*tokenizer.tokenize_bytes(text), token_id]
                recent_ids, text = [], b""
            else:
                text += vocabulary.token_bytes[token_id]
            if num_bytes % _MAX_RUN_BYTES == 0 and (piece := forced + tokenizer.tokenize_partial(text, recent_ids)[0]):
                return piece, True
        if not text:
            return forced, False
        # Bytes that a longer token could cover wait for the model, unless the text ends with them.
        token_ids, tail = tokenizer.tokenize_partial(text, recent_ids)
        return forced + token_ids + (tokenizer.tokenize_bytes(tail) if ahead.is_finished else []), False
