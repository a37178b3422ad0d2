"""A position in an llguidance grammar that is not plainly cheap. Each job compiles its own, so no lexer is shared."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from llguidance import LLMatcher, LLTokenizer

from decoding.constraints.constraint import GrammarLimitError
from decoding.constraints.jump_forward import BoundedJumps, smallest_ids
from decoding.constraints.llguidance_engine.matcher import LIMITS, raise_if_failed
from decoding.vocabulary import Vocabulary

Result = TypeVar("Result")

MAX_STEP_S = 0.1  # of processor time, for one mask or one token; llguidance's own limits miss some slow steps
# llguidance works out a whole forced run at once, however long it is. This goes last, to override a client's option.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'
_COMMON_BYTES = b'aeAE01 "'


class CostlyMatcher:
    """A `PlainMatcher`. `smallest_bits` is a mask of `smallest_ids`, and `common_ids` are a few of those."""

    def __init__(self, inner: LLMatcher, smallest_bits: int = 0, common_ids: Sequence[int] = ()) -> None:
        self._inner = inner
        self._smallest_bits = smallest_bits
        self._common_ids = common_ids

    def copy(self) -> "CostlyMatcher":
        return CostlyMatcher(self._inner.deep_copy(), self._smallest_bits, self._common_ids)

    def allows(self, token_id: int) -> bool:
        return self._inner.validate_tokens([token_id]) == 1

    def mask(self) -> bytes:
        return self._call(self._inner.compute_bitmask)

    def consume(self, token_ids: list[int]) -> None:
        for token_id in token_ids:
            self._call(self._inner.consume_token, token_id)

    def consume_while_allowed(self, token_ids: list[int]) -> int:
        return self._call(self._inner.try_consume_tokens, token_ids)

    def only_next(self) -> int | None:
        # A mask that allows much is slow. Two allowed common bytes show, without one, that nothing is forced.
        if self._call(sum, map(self.allows, self._common_ids)) > 1:
            return None
        bits = int.from_bytes(self.mask(), "little") & self._smallest_bits
        return bits.bit_length() - 1 if bits and not bits & (bits - 1) else None

    @property
    def is_finished(self) -> bool:
        return self._call(self._inner.is_stopped)

    @property
    def is_accepting(self) -> bool:
        """Whether the text may end here. `allows` cannot tell: a finished matcher allows no token, not even the end."""
        return self._call(self._inner.is_accepting)

    def _call(self, method: Callable[..., Result], *arguments: Any) -> Result:
        started = time.thread_time()
        result = method(*arguments)
        if time.thread_time() - started > MAX_STEP_S:
            raise GrammarLimitError(f"one of its tokens takes more than {MAX_STEP_S} s to match")
        raise_if_failed(self._inner)
        return result


def compile_unforced(lark: str, tokenizer: LLTokenizer) -> LLMatcher:
    inner = LLMatcher(tokenizer, lark + _NO_FORCING, log_level=0, limits=LIMITS)
    raise_if_failed(inner)
    return inner


def costly_matcher(lark: str, vocabulary: Vocabulary) -> BoundedJumps:
    smallest = smallest_ids(vocabulary)
    common_ids = [i for i in smallest if (text := vocabulary.token_bytes[i]) and text in _COMMON_BYTES]
    inner = compile_unforced(lark, vocabulary.grammar_tokenizer)
    return BoundedJumps(CostlyMatcher(inner, sum(1 << i for i in smallest), common_ids), vocabulary)
