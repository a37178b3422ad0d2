"""Decides where a reply goes back to after a failed check, and what it must avoid from there."""

import bisect
import itertools
from collections import Counter

from decoding.constraints.banned_texts import END, BannedTexts
from decoding.constraints.constraint import Constraint
from decoding.vocabulary import Vocabulary

MAX_RESAMPLES = 16


class Resampler:
    def __init__(self, start: Constraint, vocabulary: Vocabulary) -> None:
        self._start = start
        self._vocabulary = vocabulary
        self._bans: set[bytes] = set()  # prefixes that the reply must not have
        self._failures: Counter[bytes] = Counter()  # by the text before the offending value

    @property
    def num_failures(self) -> int:
        return self._failures.total()

    def go_back(
        self, token_ids: list[int], num_fixed: int, span: tuple[int, int]
    ) -> tuple[int, frozenset[bytes]] | None:
        """How many tokens to keep, and the texts that must not follow them. None if there is nothing more to try.

        `span` counts bytes of the tokens as `Vocabulary.spell` writes them. The first `num_fixed` have been sent.
        """
        pieces = [self._vocabulary.spell(token_id) for token_id in token_ids]
        offsets = [0, *itertools.accumulate(map(len, pieces))]
        text, (start, stop) = b"".join(pieces) + END, span
        if self.num_failures == MAX_RESAMPLES or start < offsets[num_fixed]:
            return None
        if text[stop - 1 : stop].isdigit():
            stop += 1  # with what ends the number: 1 failing says nothing about 12

        def resume(num_kept: int, ban: bytes) -> tuple[int, frozenset[bytes]] | None:
            kept, inner = text[: offsets[num_kept]], self._start.copy()
            inner.consume(token_ids[:num_kept])
            bans = frozenset(b[len(kept) :] for b in {*self._bans, ban} if b.startswith(kept))
            if BannedTexts(inner, bans, self._vocabulary).is_dead_end:
                return None
            self._bans.add(ban)
            return num_kept, bans

        # The first failure bans just this value. But a model kept from closing "a--b" writes "a--bc", so each
        # further failure at the same place bans all values that share a shorter prefix with it.
        num_halvings = self._failures[text[:start]]
        self._failures[text[:start]] += 1
        at_value = bisect.bisect_right(offsets, start) - 1
        for halvings in range(num_halvings, 0, -1):
            if resumed := resume(at_value, text[: start + 1 + ((stop - start - 1) >> halvings)]):
                return resumed
        # If no other value is left here, the mistake lies further back.
        distances = [0, *(2**power for power in range(at_value.bit_length() + 1))]
        for num_kept in sorted({max(at_value - distance, num_fixed) for distance in distances}, reverse=True):
            if resumed := resume(num_kept, text[:stop]):
                return resumed
        return None
