"""Sets of characters, and how their members are spelled inside a string."""

import array
import functools
import itertools
import json
import re
import sys
import unicodedata
from collections.abc import Iterable

# Sorted, disjoint, inclusive ranges of code points.
CharSet = tuple[tuple[int, int], ...]

EVERYTHING: CharSet = ((0, 0xD7FF), (0xE000, 0x10FFFF))


def union(ranges: Iterable[tuple[int, int]]) -> CharSet:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(merged)


def of(characters: str) -> CharSet:
    return union((ord(c), ord(c)) for c in characters)


def complement(chars: CharSet) -> CharSet:
    starts = [0, *(high + 1 for _, high in chars)]
    ends = [*(low - 1 for low, _ in chars), 0x10FFFF]
    return tuple((low, high) for low, high in zip(starts, ends, strict=True) if low <= high)


def intersection(a: CharSet, b: CharSet) -> CharSet:
    return a if a == b else complement(union(complement(a) + complement(b)))


ECMA_CLASSES = {
    "d": ((0x30, 0x39),),
    "w": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "s": union([*of("\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"), (0x2000, 0x200A)]),
}


def _assigned_planes() -> str:
    """The code points in order, up to the last plane that holds letters, digits or spaces."""
    codes = array.array("I", range(0x40000))
    return codes.tobytes().decode(f"utf-32-{sys.byteorder[0]}e", "surrogatepass")


@functools.cache
def python_class(letter: str) -> CharSet:
    r"""What Python's `re` takes for \d, \w or \s. For \w a little more: its 700 ranges make masks slow."""
    runs = re.finditer(r"\w+(?:(?<![\0-\x7f])\W{1,100}\w+)*" if letter == "w" else rf"\{letter}+", _assigned_planes())
    return tuple((run.start(), run.end() - 1) for run in runs)


@functools.cache
def categories() -> dict[str, CharSet]:
    """Unicode's general categories, under their one-letter and two-letter names."""
    found: dict[str, list[tuple[int, int]]] = {}
    start = 0
    for name, run in itertools.groupby(map(unicodedata.category, _assigned_planes())):
        end = start + sum(1 for _ in run)
        for key in (name, name[0]):
            found.setdefault(key, []).append((start, end - 1))
        start = end
    return {name: union(ranges) for name, ranges in found.items()}


def _escape(code: int) -> str:
    return chr(code) if code < 0x80 and chr(code).isalnum() else f"\\x{{{code:x}}}"


@functools.lru_cache(maxsize=4096)
def spell(chars: CharSet, quote: str = '"') -> str:
    """A regex for one member, as `json.dumps` would write it between such quotes. Without a quote, as it is.

    Each character has one spelling only, so intersections and complements of spelled languages are exact.
    """
    escaped = union([(0, 0x1F), *of(quote + "\\")]) if quote else ()
    raw = intersection(chars, intersection(EVERYTHING, complement(escaped)))
    options = []
    if raw:
        inside = "".join(_escape(a) if a == b else f"{_escape(a)}-{_escape(b)}" for a, b in raw)
        options.append(inside if len(raw) == 1 and raw[0][0] == raw[0][1] else f"[{inside}]")
    last_letters: dict[str, str] = {}
    for low, high in intersection(chars, escaped):
        for code in range(low, high + 1):
            escape = quote if chr(code) == quote else json.dumps(chr(code))[2:-1]
            last_letters[escape[:-1]] = last_letters.get(escape[:-1], "") + _escape(ord(escape[-1]))
    options += [rf"\x5c{stem}[{letters}]" for stem, letters in last_letters.items()]
    if not options:
        return "[a&&b]"
    return f"(?:{'|'.join(options)})" if last_letters else options[0]
