"""Terminals for strings and keys."""

import functools
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from decoding.constraints.lark import literal
from decoding.constraints.schema import limits
from decoding.constraints.schema.errors import Note
from decoding.constraints.schema.normal_form.shapes import String, StringCondition
from decoding.constraints.schema.notation import BARE_FREE_KEY, JSON_STRING, Frame, spellings
from decoding.constraints.schema.probe import has_match
from decoding.constraints.schema.regex import charsets
from decoding.constraints.schema.regex.terminals import Language, any_text, repeat_counts, translate
from decoding.constraints.schema.string_formats import FORMAT_PATTERNS

# At every step llguidance searches for a match of the minimum length, so a large minimum is slow.
_MAX_PATTERN_MIN_LENGTH = 256
# A raw string's end is spelled in ordinary characters, and counting far beside that runs llguidance out of fuel.
_MAX_RAW_COUNT = 64
_STEPS_PER_PROBE = 500


def one_of(texts: Iterable[str], frames: tuple[Frame, ...]) -> str:
    return " | ".join(spelling for text in texts for spelling in spellings(text, frames))


class StringWriter:
    def __init__(self, spend: Callable[[int], None]) -> None:
        self._spend = spend
        self.probed: set[str] = set()
        self._as_json: dict[str, str] = {}  # Terminals cost about the same in any frame, so only JSON's are probed.

    def terminal(self, shape: String, notes: list[Note], frames: tuple[Frame, ...]) -> str | None:
        """The strings of the shape, in any of the frames. None if there are none."""
        if shape.values is not None:
            return one_of(shape.values, frames)
        if shape.low > shape.high or shape.low > limits.MAX_COUNT:
            return None
        tests = [test for test in shape.tests if _is_usable(test, shape.path, notes)]
        # If a terminal is too costly, drop its conditions in turn, first those that a model seldom breaks.
        attempts = [] if tests and shape.low > _MAX_PATTERN_MIN_LENGTH else [(shape, tests)]
        if tests:
            unbounded = replace(shape, low=0, high=math.inf)
            relaxed = [test._replace(is_relaxed=test.expected) for test in tests]
            attempts += [(unbounded, tests), (unbounded, relaxed), (unbounded, tests[:1]), (shape, [])]
        attempts.append((replace(shape, excluded_values=()), []))
        for kept, kept_tests in attempts:
            terminal = _terminal(kept, kept_tests, JSON_STRING)
            found = terminal is not None and (_is_plain(kept, kept_tests) or self._probe(terminal))
            if found is not None:
                break
        dropped = [test.keyword for test in tests if test not in kept_tests]
        dropped += ["minLength"] * (kept.low != shape.low) + ["maxLength"] * (kept.high != shape.high)
        dropped += ["not"] * (kept.excluded_values != shape.excluded_values)
        notes += [Note(shape.path, keyword) for keyword in dropped if found]
        if not (found and terminal):
            return None
        if frames[0].is_raw:
            kept_tests = [test._replace(is_relaxed=True) if _counts_far(test) else test for test in kept_tests]
            if kept.low > _MAX_RAW_COUNT or _MAX_RAW_COUNT < kept.high < math.inf or any(map(_counts_far, kept_tests)):
                notes.append(Note(shape.path, "maxLength"))
        framed = " | ".join(filter(None, (_terminal(kept, kept_tests, frame) for frame in frames)))
        self._as_json[framed] = terminal
        return framed

    def affordable(self, terminals: list[str], notes: list[Note], path: str, frames: tuple[Frame, ...]) -> list[str]:
        """The terminals of a union, widened to any string if together they exceed llguidance's work limit (fuel)."""
        probed = [terminal for terminal in terminals if self._as_json.get(terminal) in self.probed]
        if len(probed) < 2 or self._probe(" | ".join(self._as_json[terminal] for terminal in probed)):
            return terminals
        notes.append(Note(path, "pattern"))
        return [*(t for t in terminals if t not in probed), self.terminal(String(), notes, frames) or ""]

    def _probe(self, terminal: str) -> bool | None:
        if terminal not in self.probed:
            if len(self.probed) >= limits.MAX_REGEX_PROBES:
                return None
            self._spend(_STEPS_PER_PROBE)
            self.probed.add(terminal)
        return has_match(terminal)


def _is_usable(test: StringCondition, path: str, notes: list[Note]) -> bool:
    language = _language(test, '"')
    # A format's pattern admits a few invalid strings, so its complement would keep them out.
    is_exact = language.is_exact and (test.keyword != "format" or test.expected)
    if not is_exact:
        notes.append(Note(path, test.keyword))
    return is_exact or (test.expected and language.terminal != any_text())


def _language(test: StringCondition, quote: str) -> Language:
    if test.keyword == "format":
        return _format_language(test, quote)
    return translate(test.argument, quote, to_exclude=not test.expected, relaxed=test.is_relaxed)


@functools.cache  # Only known formats come here, so it holds no client's text.
def _format_language(test: StringCondition, quote: str) -> Language:
    if test.argument not in FORMAT_PATTERNS:
        return Language(any_text(quote), is_exact=False)
    return _language(test._replace(keyword="pattern", argument=FORMAT_PATTERNS[test.argument]), quote)


def _counts_far(test: StringCondition) -> bool:
    pattern = test.argument if test.keyword == "pattern" else FORMAT_PATTERNS.get(test.argument, "")
    return test.expected and any(int(count) > _MAX_RAW_COUNT for count in re.findall(r"([0-9]{1,9}),?\}", pattern))


def _is_plain(shape: String, tests: list[StringCondition]) -> bool:
    """Whether the terminal is known to be cheap and to match something."""
    if not tests:
        return not shape.excluded_values or shape.high > 0
    is_format = len(tests) == 1 and tests[0].keyword == "format" and tests[0].expected
    return is_format and not shape.low and shape.high == math.inf and not shape.excluded_values


def _terminal(shape: String, tests: list[StringCondition], frame: Frame) -> str | None:
    wanted = [_language(test, frame.quote) for test in tests if test.expected]
    shortest = max((language.min_length for language in wanted), default=0)
    longest = min((language.max_length for language in wanted), default=math.inf)
    low, high = max(shape.low, shortest), min(shape.high, longest)
    if low > high or low > limits.MAX_COUNT:
        return None
    if high > (_MAX_RAW_COUNT if frame.is_raw else limits.MAX_COUNT):
        high = math.inf
    low = min(low, _MAX_RAW_COUNT) if frame.is_raw else low
    counts = repeat_counts(low, high)
    if len(wanted) == 1 and wanted[0].repeated:
        parts, is_counted = [f"/(?:{wanted[0].repeated}){counts}/"], True
    else:
        parts, is_counted = [language.terminal for language in wanted], low <= shortest and high >= longest
    # llguidance masks this repeat from precomputed slices of the vocabulary, in microseconds, but only while it
    # stands alone or minus a list of short texts. So the excluded texts, and it with them, keep ASCII in one spelling.
    if shape.excluded_values or not (wanted and is_counted):
        parts.append(f"/{charsets.any_char(frame.quote, escapes_ascii=not shape.excluded_values)}{counts}/")
    parts += [f"~{_language(test, frame.quote).terminal}" for test in tests if not test.expected]
    if frame.is_bare:
        parts.append(f"/{BARE_FREE_KEY}/")
    terminal = f"{literal(frame.before)} ({' & '.join(parts)}) {literal(frame.after)}"
    if frame.is_raw:
        # With no escapes, the string ends wherever its frame's end is first spelled.
        terminal = f"({terminal}) & ~(/(?s:.*)/ {literal(frame.after)} /(?s:.+)/)"
    if frame.after.startswith("\n"):
        # An empty value may share its one line break with the key, and must not swallow what follows.
        closing = literal(frame.after[1:])
        may_be_empty = not (low or tests or "" in shape.excluded_values)
        terminal = f"(({terminal}) & ~({closing} /(?s:.*)/))" + f" | {closing}" * may_be_empty
    excluded = " | ".join(_excluded(text, frame) for text in shape.excluded_values)
    return f"({terminal}) & ~({excluded})" if excluded else terminal


def _excluded(text: str, frame: Frame) -> str:
    """The text with its characters beyond ASCII in any spelling, or another would be a way around it."""
    if not frame.quote or (text.isascii() and text.isprintable()):
        return literal(frame.spell(text))
    chars = "".join(charsets.spell(charsets.of(char), frame.quote, charsets.NON_ASCII) for char in text)
    return f"{literal(frame.before)} /{chars}/ {literal(frame.after)}"
