"""Tries a piece of grammar on llguidance, so that nothing it would choke on reaches a request's grammar."""

import functools

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_BYTES = LLTokenizer("byte")
# A fraction of the default fuel: a request's grammar shares its fuel among all of its terminals.
_TERMINAL_LIMITS = LLParserLimits(initial_lexer_fuel=100_000, step_lexer_fuel=50_000, verbose_errors=False)


@functools.lru_cache(maxsize=1024)
def has_match(string_terminal: str) -> bool | None:
    """Whether a terminal that starts with a quote matches anything. None if it is too costly to use."""
    # The other branch keeps an empty terminal from being reported as an error.
    grammar = f'start: T | "x"\nT: {string_terminal}'
    matcher = LLMatcher(_BYTES, grammar, log_level=0, limits=_TERMINAL_LIMITS)
    quote = ord('"')
    is_allowed = bool(matcher.compute_bitmask()[quote // 8] >> quote % 8 & 1)
    if is_allowed:
        matcher.consume_token(quote)
        matcher.compute_bitmask()
    return None if matcher.is_error() else is_allowed


def compile_error(grammar: str) -> str:
    """Why the grammar does not compile. Empty if it does."""
    matcher = LLMatcher(_BYTES, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    return matcher.get_error().partition("\n")[0]
