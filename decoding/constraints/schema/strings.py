"""Terminals for strings and keys."""

import json
import math
from collections.abc import Iterable
from dataclasses import replace

from decoding.constraints.lark import literal
from decoding.constraints.schema import limits
from decoding.constraints.schema.formats import FORMAT_PATTERNS
from decoding.constraints.schema.patterns import ANY_TEXT, CHAR, Language, repeat_counts, translate
from decoding.constraints.schema.probe import has_match
from decoding.constraints.schema.reports import Note
from decoding.constraints.schema.shapes import String, Test

# Any spelling of one character. llguidance masks a repeat of this from precomputed slices of the vocabulary,
# in microseconds, but only while the repeat stands alone or minus a list of literals.
_HEX = "[0-9a-fA-F]"
_LOOSE_CHAR = (
    r'(?:[^"\\\x00-\x1F]|\\["\\\x2fbfnrt]'
    rf"|\\u(?:[0-9a-cA-CeEfF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}))"
)
_json_text = json.JSONEncoder(ensure_ascii=False).encode
_QUOTE = literal('"')
KEY_SUFFIX = ": "
# To see that a pattern can reach a minimum length, llguidance walks there, at every step.
_MAX_PATTERN_MIN_LENGTH = 256


def quoted(text: str, suffix: str = "") -> str:
    return literal(_json_text(text) + suffix)


def one_of(texts: Iterable[str], suffix: str = "") -> str:
    return " | ".join(quoted(text, suffix) for text in texts)


class StringWriter:
    def __init__(self) -> None:
        self.probed: set[str] = set()

    def terminal(self, shape: String, notes: list[Note], suffix: str = "") -> str | None:
        """The strings of the shape, each followed by `suffix`. None if there are none."""
        if shape.values is not None:
            return one_of(shape.values, suffix)
        if shape.low > shape.high or shape.low > limits.MAX_COUNT:
            return None
        tests = [test for test in shape.tests if _is_usable(test, shape.path, notes)]
        # If a terminal is too costly, give up first what a model is likeliest to meet unaided.
        attempts = [] if tests and shape.low > _MAX_PATTERN_MIN_LENGTH else [(shape, tests)]
        if tests:
            unbounded = replace(shape, low=0, high=math.inf)
            relaxed = [test._replace(is_relaxed=test.expected) for test in tests]
            attempts += [(unbounded, tests), (unbounded, relaxed), (unbounded, tests[:1]), (shape, [])]
        attempts.append((replace(shape, excluded_values=()), []))
        for kept, kept_tests in attempts:
            terminal = _terminal(kept, kept_tests, suffix)
            found = terminal is not None and (_is_plain(kept, kept_tests) or self._probe(terminal))
            if found is not None:
                break
        dropped = [test.keyword for test in tests if test not in kept_tests]
        dropped += ["minLength"] * (kept.low != shape.low) + ["maxLength"] * (kept.high != shape.high)
        dropped += ["not"] * (kept.excluded_values != shape.excluded_values)
        notes += [Note(shape.path, keyword) for keyword in dropped if found]
        return terminal if found else None

    def affordable(self, terminals: list[str], notes: list[Note], path: str) -> list[str]:
        """The terminals of a union. They share each step's fuel, so together they may have to become any string."""
        probed = [terminal for terminal in terminals if terminal in self.probed]
        if len(probed) < 2 or self._probe(" | ".join(probed)):
            return terminals
        notes.append(Note(path, "pattern"))
        return [*(t for t in terminals if t not in self.probed), self.terminal(String(), notes) or ""]

    def _probe(self, terminal: str) -> bool | None:
        if terminal not in self.probed and len(self.probed) >= limits.MAX_REGEX_PROBES:
            return None
        self.probed.add(terminal)
        return has_match(terminal)


def _is_usable(test: Test, path: str, notes: list[Note]) -> bool:
    language = _language(test)
    # A format's pattern leaves out odd but valid strings, so its complement would let them in.
    if not language.is_exact or (test.keyword == "format" and not test.expected):
        notes.append(Note(path, test.keyword))
    return language.is_exact or (test.expected and language.terminal != ANY_TEXT)


def _language(test: Test) -> Language:
    pattern = test.argument if test.keyword == "pattern" else FORMAT_PATTERNS.get(test.argument)
    if pattern is None:
        return Language(ANY_TEXT, is_exact=False)
    return translate(pattern, to_exclude=not test.expected, relaxed=test.is_relaxed)


def _is_plain(shape: String, tests: list[Test]) -> bool:
    """Whether the terminal is known to be cheap and to match something."""
    if not tests:
        return not shape.excluded_values or shape.high > 0
    is_format = len(tests) == 1 and tests[0].keyword == "format" and tests[0].expected
    return is_format and not shape.low and shape.high == math.inf and not shape.excluded_values


def _terminal(shape: String, tests: list[Test], suffix: str) -> str | None:
    wanted = [_language(test) for test in tests if test.expected]
    shortest = max((language.min_length for language in wanted), default=0)
    longest = min((language.max_length for language in wanted), default=math.inf)
    low, high = max(shape.low, shortest), min(shape.high, longest)
    if low > high or low > limits.MAX_COUNT:
        return None
    if high > limits.MAX_COUNT:
        high = math.inf
    counts = repeat_counts(low, high)
    if len(wanted) == 1 and wanted[0].repeated:
        parts = [f"/(?:{wanted[0].repeated}){counts}/"]
    else:
        parts = [language.terminal for language in wanted]
        if not wanted or low > shortest or high < longest:
            # Where anything is excluded, a second spelling of a character would be a way around it.
            parts.append(f"/{CHAR if tests or shape.excluded_values else _LOOSE_CHAR}{counts}/")
    parts += [f"~{_language(test).terminal}" for test in tests if not test.expected]
    closing = literal('"' + suffix)
    terminal = f"{_QUOTE} ({' & '.join(parts)}) {closing}"
    return f"({terminal}) & ~({one_of(shape.excluded_values, suffix)})" if shape.excluded_values else terminal
