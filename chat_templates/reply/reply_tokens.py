"""A reply's tokens so far. Maps byte offsets to tokens, and tokens to the grammar's state."""

import bisect

from chat_templates.formats.bound import BoundFormat
from chat_templates.grammar.turn import TurnGrammar
from decoding.constraints.constraint import Constraint
from decoding.vocabulary import Vocabulary

_MAX_KEPT_MATCHERS = 8


class ReplyTokens:
    """Offsets count bytes as `Vocabulary.spell` writes the tokens."""

    def __init__(self, grammar: TurnGrammar, calls: BoundFormat, vocabulary: Vocabulary) -> None:
        self._grammar = grammar
        self.encode = calls.encode
        self._vocabulary = vocabulary
        self.ids: list[int] = []
        self.text = bytearray()
        self._offsets = [0]  # where each token starts, and the last one ends
        self._matchers: dict[int, Constraint] = {}  # by the number of tokens consumed; oldest first

    def append(self, token_id: int) -> None:
        self.ids.append(token_id)
        self.text += self._vocabulary.spell(token_id)
        self._offsets.append(len(self.text))

    def truncate(self, num_tokens: int) -> None:
        del self.ids[num_tokens:], self.text[self._offsets[num_tokens] :], self._offsets[num_tokens + 1 :]
        self._matchers = {count: matcher for count, matcher in self._matchers.items() if count <= num_tokens}

    def num_before(self, offset: int) -> int:
        """How many tokens end at or before this offset."""
        return bisect.bisect_right(self._offsets, offset) - 1

    def num_reaching(self, offset: int) -> int:
        """How many tokens begin before this offset."""
        return bisect.bisect_left(self._offsets, offset)

    def matcher_after(self, num_tokens: int) -> Constraint:
        """Do not change it. Only conflicts need a matcher, so it is made on demand from the nearest kept one."""
        if num_tokens not in self._matchers:
            start = max((count for count in self._matchers if count < num_tokens), default=0)
            known = self._matchers.get(start, self._grammar.matcher)
            assert known is not None
            matcher = self._matchers[num_tokens] = known.copy()
            matcher.consume(self.ids[start:num_tokens])
            if len(self._matchers) > _MAX_KEPT_MATCHERS:
                del self._matchers[next(iter(self._matchers))]
        return self._matchers[num_tokens]

    def retokenize(self, start: int, marked: bytes) -> tuple[int, list[int]]:
        """For the reply to go on from `start` with this text: how many tokens stay, and those that follow them.

        The text is as the parser sees it, with 0xFF before each marker token.
        """
        plain = memoryview(marked.replace(b"\xff", b""))
        num_common = bisect.bisect(
            range(len(plain)), False, key=lambda i: not self.text.startswith(plain[: i + 1], start)
        )
        num_kept = self.num_before(start + num_common)
        if (cut := self._offsets[num_kept] - start) < 0:
            return num_kept, self.encode(bytes(self.text[start + cut : start]) + marked)
        at = -1
        while 0 <= (at := marked.find(b"\xff", at + 1)) < cut:
            cut += 1
        return num_kept, self.encode(marked[cut:])

    def accepts(self, start: int, marked: bytes, is_end: bool) -> bool:
        """Whether the grammar lets the reply go on from `start` with this text and, if asked, end there."""
        num_kept, token_ids = self.retokenize(start, marked)
        matcher = self.matcher_after(num_kept).copy()
        for token_id in token_ids:
            if matcher.is_finished or not matcher.allows(token_id):
                return False
            matcher.consume([token_id])
        return not is_end or matcher.is_finished or matcher.allows(min(self._vocabulary.end_ids))
