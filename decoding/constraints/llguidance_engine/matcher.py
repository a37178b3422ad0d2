"""A position in an llguidance grammar."""

import re

from llguidance import LLMatcher, LLParserLimits

from decoding.constraints.constraint import GrammarError
from decoding.vocabulary import Vocabulary

# Verbose errors quote the whole grammar and the reply so far.
_LIMITS = LLParserLimits(verbose_errors=False)
_ERROR_TAIL = re.compile("\n<non-verbose|; following special tokens")


class Matcher:
    """llguidance's matcher as a `Constraint`, with its error flag turned into exceptions.

    Its `rollback` is left out: after one, a stale mask can admit an invalid token.
    """

    __slots__ = ("_inner",)

    def __init__(self, inner: LLMatcher) -> None:
        self._inner = inner

    @classmethod
    def compile(cls, lark: str, vocabulary: Vocabulary) -> "Matcher":
        matcher = cls(LLMatcher(vocabulary.grammar_tokenizer, lark, log_level=0, limits=_LIMITS))
        matcher._raise_if_failed()
        return matcher

    def copy(self) -> "Matcher":
        return Matcher(self._inner.deep_copy())

    def allows(self, token_id: int) -> bool:
        return self._inner.validate_tokens([token_id]) == 1

    def mask(self) -> bytes:
        mask = self._inner.compute_bitmask()
        self._raise_if_failed()
        return mask

    def consume(self, token_ids: list[int]) -> None:
        if not self._inner.consume_tokens(token_ids):
            self._raise_if_failed()

    def jump_forward(self) -> list[int]:
        forced = self._inner.compute_ff_tokens()
        if forced:
            self.consume(forced)
        return forced

    @property
    def is_finished(self) -> bool:
        self._raise_if_failed()
        return self._inner.is_stopped()

    def _raise_if_failed(self) -> None:
        if self._inner.is_error():
            raise GrammarError(_ERROR_TAIL.split(self._inner.get_error())[0])
