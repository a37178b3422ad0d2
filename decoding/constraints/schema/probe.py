"""Compiles a piece of grammar alone, so that one which exceeds llguidance's limits never reaches a request's."""

import itertools

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from decoding.constraints.schema.memo import memoized


class _ProbeVocabulary:
    """A small vocabulary with a real one's variety: a mask costs a regex state for each kind of prefix."""

    bos_token_id = None

    def __init__(self) -> None:
        mixes = ["".join(mix) for size in (2, 3) for mix in itertools.product("aB1 -./@", repeat=size)]
        runs = [start + char * size for start in ("", " ", "B") for char in "e- " for size in range(4, 17)]
        words = [text.encode() for text in (*mixes, *runs, "é", "語", "\\n", '",')]
        self.tokens = [bytes([byte]) for byte in range(256)] + list(dict.fromkeys(words)) + [b"\xffend"]
        self.eos_token_id = len(self.tokens) - 1
        self.special_token_ids = [self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


_VOCABULARY = _ProbeVocabulary()
_TOKENIZER = LLTokenizer(TokenizerWrapper(_VOCABULARY), slices=[])
_QUOTE = ord('"')
# A fraction of the default fuel, since a real vocabulary and the rest of the grammar need more.
_TERMINAL_LIMITS = LLParserLimits(initial_lexer_fuel=100_000, step_lexer_fuel=60_000, verbose_errors=False)
_NUM_STEPS = 10


@memoized
def has_match(string_terminal: str) -> bool | None:
    """Whether a terminal that starts with a quote matches anything. None if it is too costly to use."""
    # The other branch keeps an empty terminal from being reported as an error.
    grammar = f'start: T | "x"\nT: {string_terminal}'
    matcher = LLMatcher(_TOKENIZER, grammar, log_level=0, limits=_TERMINAL_LIMITS)
    found = matcher.validate_tokens([_QUOTE]) == 1
    if found:
        matcher.consume_token(_QUOTE)
    for step in range(_NUM_STEPS if found else 1):
        allowed = matcher.compute_logit_bias()
        # Walk on, from a different place in the vocabulary each time.
        start = len(allowed) * (step * 7 % _NUM_STEPS) // _NUM_STEPS
        token_id = max(allowed.find(max(allowed), start), allowed.find(max(allowed)))
        if matcher.is_stopped() or not matcher.consume_token(token_id):
            break
    return None if matcher.is_error() else found


def compile_error(grammar: str) -> str:
    """Why the grammar does not compile. Empty if it does."""
    matcher = LLMatcher(_TOKENIZER, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    return matcher.get_error().partition("\n")[0]
