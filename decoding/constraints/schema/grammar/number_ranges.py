"""Regexes for the numbers in a range that starts at zero or above, in plain digits or with an exponent."""

import itertools
import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal

from decoding.constraints.schema.memo import memoized

MANTISSA_PADDING = "0{0,16}"
# With an exponent, a mantissa lies between these: 0.47e-7, 4.7e-8, 47e-9, 470e-10.
_LEAST_MANTISSA, _MANTISSA_END = Decimal("0.1"), 1000
# All that a double holds. Without an end, a mantissa that only an exponent can bring into range could run away.
_MANTISSA_DECIMALS = 17
_LEAST_EXPONENT = -324
# A regex nests once for each digit of a bound. Digits past this many are free, and left to the check.
_MAX_COMPARED_DIGITS = 30


def either(options: list[str]) -> str:
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"


@memoized
def plain(low: Decimal, high: Decimal | None, num_decimals: float, padding: str = "0*") -> str:
    """Numbers without an exponent. After `num_decimals`, which may be infinite, only zeros follow."""

    def fraction(start: str, end: str | None) -> str:
        return rf"(?:\.{_fraction(start, end, num_decimals)}{padding})" + ("" if start else "?")

    first, low_rest = _parts(low)
    last, high_rest = _parts(high) if high is not None else (None, None)
    if first == last:
        return f"{first}{fraction(low_rest, high_rest)}"
    options = []
    if low_rest:
        options.append(f"{first}{fraction(low_rest, None)}")
        first += 1
    if last is not None and high_rest is not None and high_rest.count("9") < num_decimals:
        options.append(f"{last}{fraction('', high_rest)}")
        last -= 1
    if last is None or first <= last:
        options.append(wholes(first, last) + fraction("", None))
    return either(options)


def _parts(number: Decimal) -> tuple[int, str]:
    whole, _, rest = f"{number:f}".partition(".")
    return int(whole), rest.rstrip("0")


def _fraction(low: str, high: str | None, room: float, depth: int = 0) -> str:
    """The digits after a point, from 0.`low` to 0.`high`, or up to 1. The caller adds the trailing zeros."""
    if room <= 0 or high == "":
        return "0"
    if (not low and high is None) or depth > _MAX_COMPARED_DIGITS:
        return "[0-9]+" if room == math.inf else f"[0-9]{{1,{room}}}"

    def then(start: str, end: str | None, num_used: int = 1) -> str:
        rest = _fraction(start, end, room - num_used, depth + 1)
        return "" if rest == "0" else rest if start else f"(?:{rest})?"

    # A bound like 1e-300 begins with more zeros than a regex can nest.
    num_zeros = min(len(digits) - len(digits.lstrip("0")) for digits in (low, high) if digits)
    if num_zeros > 1 and (high or room == math.inf):
        options = [f"0{{{num_zeros}}}{then(low[num_zeros:], high and high[num_zeros:], num_zeros)}"]
        options += [f"0{{0,{num_zeros - 1}}}[1-9][0-9]*"] if high is None else [] if low else ["0"]
        return either(options)
    first, last = int(low[:1] or 0), int(high[0]) if high else 10
    if first == last:
        return f"{first}{then(low[1:], high and high[1:])}"
    options = [f"{first}{then(low[1:], None)}"] if low[1:] else []
    options += [f"{last}{then('', high[1:])}"] if high else []
    first += bool(low[1:])
    return either(options + ([f"[{first}-{last - 1}]{then('', None)}"] if first < last else []))


def scientific(low: Decimal, high: Decimal, step_exponent: int | None) -> list[str]:
    """Numbers with an exponent, between two doubles. With `step_exponent`, only multiples of that power of ten."""
    if not high:
        return []
    bottom = max(_LEAST_EXPONENT if step_exponent is None else step_exponent, low.adjusted() - 2 if low else -math.inf)
    top = high.adjusted() + 1
    # The mantissas' range and decimals change only at these exponents.
    changes = {bottom, *range(top - 3, top + 2), *(range(low.adjusted() - 2, low.adjusted() + 3) if low else ())}
    if step_exponent is not None:
        changes |= {0, step_exponent + 3, *range(step_exponent, min(step_exponent + _MANTISSA_DECIMALS + 1, 0))}
    starts = sorted(int(exponent) for exponent in changes if bottom <= exponent <= top + 1)
    spans = [(_mantissas(low, high, start, step_exponent), start, end) for start, end in itertools.pairwise(starts)]
    options = []
    for mantissas, group in itertools.groupby(spans, key=lambda span: span[0]):
        run = list(group)
        options += [f"{mantissas}[eE]{exponents(run[0][1], run[-1][2] - 1)}"] if mantissas else []
    return options


def _mantissas(low: Decimal, high: Decimal, exponent: int, step_exponent: int | None) -> str | None:
    least, num_decimals = _LEAST_MANTISSA, _MANTISSA_DECIMALS
    if step_exponent is not None:
        # 1.5e6 is a usual way to write an integer. 2.5e1 is not, and would let the mask turn 2.5 into 25.
        room = exponent - step_exponent
        least, num_decimals = Decimal(1), min(room, num_decimals) if exponent < 0 else 3 * (room >= 3)
    unit = Decimal(1).scaleb(-num_decimals)
    first = min(max(low.scaleb(-exponent), least), Decimal(_MANTISSA_END)).quantize(unit, ROUND_CEILING)
    last = min(high.scaleb(-exponent), _MANTISSA_END - unit).quantize(unit, ROUND_FLOOR)
    return plain(first, last, num_decimals, MANTISSA_PADDING) if first <= last else None


def exponents(first: int, last: int) -> str:
    options = [rf"\+?0{{0,2}}{wholes(max(first, 0), last)}"] if last >= 0 else []
    options += [f"-0{{0,2}}{wholes(max(-last, 1), -first)}"] if first < 0 else []
    return either(options)


@memoized
def wholes(first: int, last: int | None) -> str:
    low = str(first)
    if last is not None and len(high := str(last)) == len(low):
        return _digit_range(low, high)
    options = [_digit_range(low, "9" * len(low))]
    if last is None:
        return either([*options, f"[1-9][0-9]{{{len(low)},}}"])
    options.append(_digit_range("1".ljust(len(high), "0"), high))
    if len(high) - len(low) > 1:
        options.append(f"[1-9][0-9]{{{len(low)},{len(high) - 2}}}")
    return either(options)


def _digit_range(low: str, high: str) -> str:
    """Digit strings between two of one length."""
    if low == high:
        return low
    if len(low) > (keep := _MAX_COMPARED_DIGITS):
        return f"{_digit_range(low[:keep], high[:keep])}[0-9]{{{len(low) - keep}}}"
    zeros, nines = "0" * (len(low) - 1), "9" * (len(low) - 1)
    if low[0] == high[0]:
        return low[0] + _digit_range(low[1:], high[1:])
    options = [low[0] + _digit_range(low[1:], nines)] if low[1:] != zeros else []
    options += [high[0] + _digit_range(zeros, high[1:])] if high[1:] != nines else []
    first, last = int(low[0]) + (low[1:] != zeros), int(high[0]) - (high[1:] != nines)
    options += [f"[{first}-{last}]" + f"[0-9]{{{len(zeros)}}}" * bool(zeros)] if first <= last else []
    return either(options)
