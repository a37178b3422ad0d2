"""Compiles and exercises a costly grammar before the server does. These are jobs for a `Worker`."""

import random
import time

from llguidance import LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import any_to_lark

from decoding.constraints.constraint import GrammarError, GrammarLimitError
from decoding.constraints.llguidance_engine.costly_matcher import CostlyMatcher, compile_unforced
from decoding.constraints.worker_main import Caps

CAPS = Caps(cpu_s=2, memory_bytes=2**30)
MAX_COMPILE_S = 0.5  # of processor time; each job compiles a costly grammar anew

_END_ID = 256
_NUM_WALKS = 4
_NUM_STEPS = 100


class _ByteTokens:
    """A token for each byte and one for the end. The rest only make a grammar's token ids valid."""

    bos_token_id = None
    eos_token_id = _END_ID
    special_token_ids = (_END_ID,)

    def __init__(self, num_tokens: int) -> None:
        self.tokens = [*(bytes([byte]) for byte in range(256)), b"\xffend", *[b""] * (num_tokens - _END_ID - 1)]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def byte_tokenizer(num_tokens: int = 0) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_ByteTokens(num_tokens)), slices=[])


def try_lark(lark: str, num_tokens: int = 0, max_compile_s: float = MAX_COMPILE_S) -> None:
    """Raises if the grammar does not compile, cannot begin, or is slow."""
    tokenizer, started, rng = byte_tokenizer(num_tokens), time.thread_time(), random.Random(0)
    start = CostlyMatcher(compile_unforced(lark, tokenizer))
    if time.thread_time() - started > max_compile_s:
        raise GrammarLimitError(f"compiling it takes more than {max_compile_s} s")
    start.copy().mask()
    for _ in range(_NUM_WALKS):
        matcher = start.copy()
        try:
            for _ in range(_NUM_STEPS):
                mask = matcher.mask()
                if not (allowed := [byte for byte in range(256) if mask[byte // 8] >> byte % 8 & 1]):
                    break
                matcher.consume([rng.choice(allowed)])
        except GrammarLimitError:
            raise
        except GrammarError:
            return  # llguidance stopped in time, which fails only the replies that go this way


def try_grammar(grammar: str, num_tokens: int = 0, max_compile_s: float = MAX_COMPILE_S) -> str:
    """The same for a client's grammar, in GBNF or Lark. Returns it in Lark."""
    try:
        lark = any_to_lark(grammar)
    except (RecursionError, MemoryError):
        raise
    except Exception as error:  # the converter raises plain Exception
        raise GrammarError(f"neither GBNF nor Lark with a 'start' rule: {str(error)[:300]}") from None
    try_lark(lark, num_tokens, max_compile_s)
    return lark
