"""Turns a pattern into a terminal for the text between a string's quotes."""

import math
from dataclasses import dataclass

from decoding.constraints.schema.memo import memoized
from decoding.constraints.schema.regex import charsets
from decoding.constraints.schema.regex.syntax import (
    EMPTY,
    Anchor,
    Chars,
    Group,
    Item,
    Lookahead,
    Opaque,
    PatternError,
    Repeat,
    parse,
)

_END = '""'
# Any bytes at all. llguidance drops it from an intersection, so a lookahead costs nothing once it is met.
_ANY_BYTES = f"~/{charsets.spell(())}/"
_PLAIN = charsets.union([(0x20, 0x7E), *charsets.of("\t\n\r")])
_HUGE = 2**31
_MAX_RELAXED_REPEAT = 8
_MAX_TERMINAL_LENGTH = 200_000
_MAX_ASSERTIONS = 12  # llguidance's parser limits how deeply parentheses nest.


@dataclass(frozen=True)
class Language:
    """The strings in which a pattern is found, or more of them if not `is_exact`."""

    terminal: str
    is_exact: bool
    min_length: int = 0
    max_length: float = math.inf
    # Set if the pattern is one repeated class, like ^[a-z]+$. Length bounds then fold into the repeat.
    repeated: str | None = None


def any_text(quote: str = '"') -> str:
    return f"/{charsets.any_char(quote)}*/"


@memoized
def translate(pattern: str, quote: str, *, to_exclude: bool = False, relaxed: bool = False) -> Language:
    """The pattern as ECMA-262 and the check read it. `to_exclude` covers every escape, so none gets around it.

    `relaxed` lifts the larger repeat limits. `is_exact` does not count that: the caller asked for it.
    """
    try:
        return _Translator(quote, to_exclude, relaxed).language(parse(pattern))
    except PatternError:
        return Language(any_text(quote), is_exact=False)


def repeat_counts(low: int, high: float | None) -> str:
    return f"{{{low},{'' if high in (None, math.inf) else high}}}"


def _has_assertion(item: Item) -> bool:
    if isinstance(item, Group):
        return any(_has_assertion(part) for branch in item.branches for part in branch)
    return _has_assertion(item.item) if isinstance(item, Repeat) else isinstance(item, Anchor | Lookahead)


def _lengths(item: Item) -> tuple[int, float]:
    """The fewest and the most characters that the item consumes."""
    if isinstance(item, Chars):
        return 1, 1
    if isinstance(item, Opaque):
        return _lengths(item.wider)
    if isinstance(item, Repeat):
        low, high = _lengths(item.item)
        most = math.inf if item.high is None else item.high
        longest = high * most if high and most else 0
        return min(low * item.low, _HUGE), longest if longest < _HUGE else math.inf
    if isinstance(item, Group):
        branches = [[_lengths(part) for part in branch] for branch in item.branches]
        return min(sum(n for n, _ in b) for b in branches), max(sum(n for _, n in b) for b in branches)
    return 0, 0


def _is_anchored(item: Item, anchor: Anchor) -> bool:
    if isinstance(item, Group):
        edge = 0 if anchor.is_start else -1
        return all(branch and _is_anchored(branch[edge], anchor) for branch in item.branches)
    return item == anchor


def _trimmed(branch: tuple[Item, ...]) -> tuple[Item, ...]:
    """At an edge with no anchor, the fewest repeats decide whether there is a match, and cost far less."""
    edges = (0, len(branch) - 1)
    return tuple(
        Repeat(item.item, item.low, item.low)
        if index in edges and isinstance(item, Repeat) and not _has_assertion(item)
        else item
        for index, item in enumerate(branch)
    )


class _Translator:
    """Works from right to left, because an assertion constrains all the text that follows it."""

    def __init__(self, quote: str, to_exclude: bool, relaxed: bool) -> None:
        self._quote = quote
        self._any_text = any_text(quote)
        self._relaxed = relaxed
        self._to_exclude = to_exclude
        self._is_exact = True
        self._depth = 0

    def language(self, group: Group) -> Language:
        group = Group(tuple(map(_trimmed, group.branches)))
        starts, ends = _is_anchored(group, Anchor(True)), _is_anchored(group, Anchor(False))
        options = [self._followed(group, self._any_text, True)] if _has_assertion(group) else []
        if not starts and (later := self._followed(group, self._any_text, False)):
            # A match that needs no ^ may begin anywhere.
            options.append(f"{self._any_text} {later}")
        terminal = " | ".join(option for option in options if option) or f"/{charsets.spell(())}/"
        low, high = _lengths(group)
        repeated = None
        match group.branches:
            case ((Anchor(True), Repeat(Chars() as chars), Anchor(False)),):
                repeated = self._regex(chars)
        return Language(f"({terminal})", self._is_exact, low, high if starts and ends else math.inf, repeated)

    def _followed(self, item: Item, rest: str, at_start: bool | None) -> str | None:
        """The item and then `rest`, or None if that never matches. `at_start` is None where it may be either."""
        if len(rest) > _MAX_TERMINAL_LENGTH:
            raise PatternError("too large")
        if isinstance(item, Anchor):
            if not item.is_start:
                return _END if rest in (self._any_text, _ANY_BYTES, _END) else f"({_END} & {rest})"
            self._is_exact &= at_start is not None
            return None if at_start is False else rest
        if isinstance(item, Lookahead):
            return self._lookahead(item, rest, at_start)
        if isinstance(item, Repeat) and (item.low, item.high) == (0, 1) and _has_assertion(item):
            item = Group(((item.item,), ()))
        if not (isinstance(item, Group) and _has_assertion(item)):
            regex = self._regex(item)
            return f"/{regex}/ {rest}" if regex else rest
        options = [text for branch in item.branches if (text := self._sequence(branch, rest, at_start))]
        return f"({' | '.join(options)})" if len(options) > 1 else next(iter(options), None)

    def _sequence(self, items: tuple[Item, ...], rest: str, at_start: bool | None) -> str | None:
        runs: list[Item | list[Item]] = []
        for item in items:
            if _has_assertion(item):
                runs.append(item)
            elif runs and isinstance(runs[-1], list):
                runs[-1].append(item)
            else:
                runs.append([item])
        steps = []
        for run in runs:
            item = Group((tuple(run),)) if isinstance(run, list) else run
            steps.append((item, at_start))
            low, high = _lengths(item)
            at_start = False if low else None if high and at_start else at_start
        for item, item_at_start in reversed(steps):
            if (text := self._followed(item, rest, item_at_start)) is None:
                return None
            rest = text
        return rest

    def _lookahead(self, item: Lookahead, rest: str, at_start: bool | None) -> str | None:
        inner = _Translator(self._quote, self._to_exclude != item.is_negative, self._relaxed and not item.is_negative)
        ahead = inner._followed(item.group, _ANY_BYTES, at_start)
        self._depth += 1 + inner._depth
        if not inner._is_exact or self._depth > _MAX_ASSERTIONS:
            self._is_exact = False
            return rest
        if ahead is None:
            return rest if item.is_negative else None
        return f"({rest} & {'~' if item.is_negative else ''}({ahead}))"

    def _regex(self, item: Item) -> str:
        if isinstance(item, Chars):
            # After "\u00" any allowed character must be reachable. Plain ASCII keeps one spelling, for jump-forward.
            is_plain = not self._to_exclude and charsets.intersection(item.members, _PLAIN) == item.members
            return charsets.spell(item.members, self._quote, () if is_plain else charsets.EVERYTHING)
        if isinstance(item, Repeat):
            is_dropped = self._relaxed and (item.high or 0) > _MAX_RELAXED_REPEAT
            return f"(?:{self._regex(item.item)}){repeat_counts(item.low, None if is_dropped else item.high)}"
        if isinstance(item, Group):
            branches = ["".join(map(self._regex, branch)) for branch in item.branches]
            if sum(map(len, branches)) > _MAX_TERMINAL_LENGTH:
                raise PatternError("too large")
            return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
        # An assertion inside a repeat is dropped, which only widens the language.
        self._is_exact = False
        return self._regex(item.wider if isinstance(item, Opaque) else EMPTY)
