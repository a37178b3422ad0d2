"""A position in an llguidance grammar that is plainly cheap.

Copies of an llguidance matcher share its lexer, which builds its states lazily. Once a lexer is past a limit it
fails for all of them, for good. `Matcher` recovers from that by compiling again and replaying its tokens.
"""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from decoding.constraints.constraint import GrammarError
from decoding.vocabulary import Vocabulary

Result = TypeVar("Result")
# The tokens consumed so far, newest first: (token ids, the rest). Copies share it.
History = tuple[list[int], "History"] | None

# A lexer that requests share lives as long as its cache entry, so it may grow only this far (about 10 MB).
MAX_SHARED_STATES = 15_000

# Verbose errors quote the whole grammar and the reply so far.
LIMITS = LLParserLimits(verbose_errors=False)
_SHARED_LIMITS = LLParserLimits(verbose_errors=False, max_lexer_states=MAX_SHARED_STATES)
_ERROR_TAIL = re.compile(r'\n<non-verbose|; following special tokens|\n +\d+ \| %llguidance \{"no_forcing": true')


class _Lexer:
    """One compilation of a grammar."""

    def __init__(self, lark: str, tokenizer: LLTokenizer, is_shared: bool) -> None:
        self.is_shared = is_shared
        self.has_failed = False
        self.start = LLMatcher(tokenizer, lark, log_level=0, limits=_SHARED_LIMITS if is_shared else LIMITS)


class SharedGrammar:
    """A plainly cheap grammar, whose matchers share a lexer until it fails."""

    def __init__(self, lark: str, vocabulary: Vocabulary) -> None:
        self._lark = lark
        self._tokenizer = vocabulary.grammar_tokenizer
        self._lexer = _Lexer(lark, self._tokenizer, is_shared=True)
        raise_if_failed(self._lexer.start)

    def shared_lexer(self) -> _Lexer:
        if self._lexer.has_failed:
            self._lexer = _Lexer(self._lark, self._tokenizer, is_shared=True)
        return self._lexer

    def own_lexer(self) -> _Lexer:
        return _Lexer(self._lark, self._tokenizer, is_shared=False)

    def matcher(self) -> "Matcher":
        lexer = self.shared_lexer()
        return Matcher(lexer.start.deep_copy(), lexer, self, None)


class Matcher:
    """llguidance's matcher as a `Constraint`, with its error flag turned into exceptions.

    The matcher that makes a shared lexer fail tries again on a lexer of its own, where failure is final. The others
    move to a new shared one. llguidance's `rollback` is left out: after one, a stale mask can admit an invalid token.
    """

    __slots__ = ("_grammar", "_history", "_inner", "_lexer")

    def __init__(self, inner: LLMatcher, lexer: _Lexer, grammar: SharedGrammar, history: History) -> None:
        self._inner = inner
        self._lexer = lexer
        self._grammar = grammar
        self._history = history

    @staticmethod
    def compile(lark: str, vocabulary: Vocabulary) -> "Matcher":
        return SharedGrammar(lark, vocabulary).matcher()

    def copy(self) -> "Matcher":
        self._leave_failed_lexer()
        return Matcher(self._inner.deep_copy(), self._lexer, self._grammar, self._history)

    def allows(self, token_id: int) -> bool:
        self._leave_failed_lexer()
        return self._inner.validate_tokens([token_id]) == 1

    def mask(self) -> bytes:
        return self._call(LLMatcher.compute_bitmask)

    def consume(self, token_ids: list[int]) -> None:
        if token_ids:
            self._call(LLMatcher.consume_tokens, token_ids)
            self._history = token_ids.copy(), self._history

    def jump_forward(self) -> list[int]:
        forced = self._call(LLMatcher.compute_ff_tokens)
        self.consume(forced)
        return forced

    @property
    def is_finished(self) -> bool:
        return self._call(LLMatcher.is_stopped)

    def _call(self, method: Callable[..., Result], *arguments: Any) -> Result:
        self._leave_failed_lexer()
        result = method(self._inner, *arguments)
        if not self._inner.is_error():
            return result
        if self._lexer.is_shared and "lexer error" in self._inner.get_error():
            self._lexer.has_failed = True
            self._move_to(self._grammar.own_lexer())
            result = method(self._inner, *arguments)
        raise_if_failed(self._inner)
        return result

    def _leave_failed_lexer(self) -> None:
        if self._lexer.has_failed:
            self._move_to(self._grammar.shared_lexer())

    def _move_to(self, lexer: _Lexer) -> None:
        pieces, history = [], self._history
        while history is not None:
            token_ids, history = history
            pieces.append(token_ids)
        self._lexer, self._inner = lexer, lexer.start.deep_copy()
        self._inner.consume_tokens([token_id for piece in reversed(pieces) for token_id in piece])


def raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise GrammarError(_ERROR_TAIL.split(matcher.get_error())[0][:500])
