"""Bans some continuations of a constraint, so that resampling cannot repeat a value that failed its check."""

from decoding.constraints.constraint import Constraint
from decoding.vocabulary import Vocabulary

# In a banned text, stands for the end of the reply. No token's bytes hold 0xFF.
END = b"\xff"


class BannedTexts:
    """Admits what the inner constraint admits, except what begins with a banned text.

    Bans are on bytes, so no other spelling in tokens gets around them. A token is also masked if all that
    could follow it is banned: the model is never led into a dead end.
    """

    def __init__(
        self,
        inner: Constraint,
        bans: frozenset[bytes],
        vocabulary: Vocabulary,
        dead_ends: dict[frozenset[bytes], bool] | None = None,
    ) -> None:
        self._inner = inner
        self._bans = bans  # what is left of each ban that the text so far still follows
        self._vocabulary = vocabulary
        self._dead_ends = {} if dead_ends is None else dead_ends  # shared by copies, keyed by the remaining bans

    def copy(self) -> "BannedTexts":
        return BannedTexts(self._inner.copy(), self._bans, self._vocabulary, self._dead_ends)

    def allows(self, token_id: int) -> bool:
        return self._inner.allows(token_id) and not (self._bans and self._is_banned(token_id))

    def mask(self) -> bytes:
        mask = bytearray(self._inner.mask())
        candidates = [token_id for ban in self._bans for token_id in self._vocabulary.overlapping(ban)]
        for token_id in [*candidates, *self._vocabulary.end_ids]:
            if mask[token_id // 8] >> token_id % 8 & 1 and self._is_banned(token_id):
                mask[token_id // 8] ^= 1 << token_id % 8
        return bytes(mask)

    def consume(self, token_ids: list[int]) -> None:
        self._inner.consume(token_ids)
        self._follow(token_ids)

    def jump_forward(self) -> list[int]:
        forced = self._inner.jump_forward()
        self._follow(forced)
        return forced

    @property
    def is_finished(self) -> bool:
        return self._inner.is_finished

    @property
    def is_dead_end(self) -> bool:
        if self._bans and self._bans not in self._dead_ends:
            ahead = self.copy()
            ahead.jump_forward()
            if b"" in ahead._bans or ahead.is_finished:
                self._dead_ends[self._bans] = bool(ahead._bans & {b"", END})
            else:
                self._dead_ends[self._bans] = bool(ahead._bans) and not ahead._has_exit()
        return self._dead_ends.get(self._bans, False)

    def _has_exit(self) -> bool:
        # If more tokens are allowed than overlap a ban, one of them is safe. This avoids deep recursion in strings.
        num_candidates = sum(len(self._vocabulary.overlapping(ban)) for ban in self._bans) + len(
            self._vocabulary.end_ids
        )
        return int.from_bytes(self._inner.mask()).bit_count() > num_candidates or any(self.mask())

    def _is_banned(self, token_id: int) -> bool:
        if token_id in self._vocabulary.end_ids:
            return END in self._bans
        ahead = self.copy()
        ahead.consume([token_id])
        return b"" in ahead._bans or ahead.is_dead_end

    def _follow(self, token_ids: list[int]) -> None:
        """Cut the tokens' text off each ban, and drop the bans that it diverges from. A completed ban is empty."""
        text = b"".join(self._vocabulary.spell(token_id) for token_id in token_ids)
        self._bans = frozenset(ban[len(text) :] for ban in self._bans if ban[: len(text)] == text[: len(ban)])
