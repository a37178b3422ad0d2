"""Sets of characters, and how their members are spelled inside a string."""

import array
import functools
import itertools
import sys
import unicodedata
from collections.abc import Iterable

from decoding.constraints.schema.memo import memoized

# Sorted, disjoint, inclusive ranges of code points.
CharSet = tuple[tuple[int, int], ...]

EVERYTHING: CharSet = ((0, 0xD7FF), (0xE000, 0x10FFFF))
NON_ASCII: CharSet = ((0x7F, 0x10FFFF),)  # as `json.dumps` sees it
_ANY_SURROGATE_PAIR = r"\x5cu[dD][89aAbB][0-9a-fA-F]{2}\x5cu[dD][c-fC-F][0-9a-fA-F]{2}"
_SHORT_ESCAPES = dict(zip("\"\\/\b\f\n\r\t'", "\"\\/bfnrt'", strict=True))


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


@memoized
def spell(chars: CharSet, quote: str = '"', loose: CharSet = EVERYTHING) -> str:
    """A regex for one member between such quotes. Without a quote, for the member as it is.

    Those in `loose` get every spelling that JSON has, and the others only that of `json.dumps` in UTF-8. No spelling
    begins with another, so intersections are exact, and so is the complement of a language that has all spellings.
    """
    chars = intersection(chars, EVERYTHING)
    escaped = union([(0, 0x1F), *of(quote + "\\")]) if quote else ()
    raw = intersection(chars, complement(escaped))
    options = []
    if raw:
        inside = "".join(_escape(a) if a == b else f"{_escape(a)}-{_escape(b)}" for a, b in raw)
        options.append(inside if len(raw) == 1 and raw[0][0] == raw[0][1] else f"[{inside}]")
    escapes = _escapes(intersection(chars, escaped), intersection(chars, loose), quote) if quote else []
    if not escapes:
        return options[0] if options else "[a&&b]"
    return f"(?:{'|'.join(options + escapes)})"


@functools.cache
def any_char(quote: str, *, escapes_ascii: bool = True) -> str:
    return spell(EVERYTHING, quote, EVERYTHING if escapes_ascii else NON_ASCII)


def _escapes(needed: CharSet, loose: CharSet, quote: str) -> list[str]:
    either = union(needed + loose)
    shorts = [c for c in _SHORT_ESCAPES if (c != "'" or quote == c) and any(a <= ord(c) <= b for a, b in either)]
    letters = "".join(_escape(ord(_SHORT_ESCAPES[char])) for char in shorts)
    options = [rf"\x5c[{letters}]"] if letters else []
    numbered = union(intersection(needed, complement(of("".join(shorts)))) + loose)
    if basic := intersection(numbered, ((0, 0xFFFF),)):
        options.append(rf"\x5cu{_hex(basic, 4)}")
    astral = tuple((max(low - 0x10000, 0), high - 0x10000) for low, high in numbered if high > 0xFFFF)
    if astral == ((0, 0xFFFFF),):
        return [*options, _ANY_SURROGATE_PAIR]
    for lows, highs in _split(astral, 1024).items():
        first, second = union((0xD800 + n,) * 2 for n in highs), tuple((0xDC00 + a, 0xDC00 + b) for a, b in lows)
        options.append(rf"\x5cu{_hex(first, 4)}\x5cu{_hex(second, 4)}")
    return options


def _split(numbers: CharSet, unit: int) -> dict[CharSet, list[int]]:
    """Each set of remainders, with the quotients that have just those."""
    remainders: dict[int, list[tuple[int, int]]] = {}
    for low, high in numbers:
        for n in range(low // unit, high // unit + 1):
            remainders.setdefault(n, []).append((max(low - n * unit, 0), min(high - n * unit, unit - 1)))
    groups: dict[CharSet, list[int]] = {}
    for n, ranges in remainders.items():
        groups.setdefault(tuple(ranges), []).append(n)
    return groups


@memoized
def _hex(numbers: CharSet, num_digits: int) -> str:
    if numbers == ((0, 16**num_digits - 1),):
        return "[0-9a-fA-F]" * num_digits
    options = [
        f"[{''.join(f'{n:x}{n:X}' if n > 9 else str(n) for n in digits)}]{_hex(rest, num_digits - 1)}"
        for rest, digits in _split(numbers, 16 ** (num_digits - 1)).items()
    ]
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"
