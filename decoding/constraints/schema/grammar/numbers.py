"""Terminals for numbers. Digits are bounded, and every number fits a double."""

import functools
import json
import math
import sys
from fractions import Fraction

from decoding.constraints.lark import literal
from decoding.constraints.schema.errors import Note
from decoding.constraints.schema.limits import Budget
from decoding.constraints.schema.normal_form.shapes import Bound, Number, exact
from decoding.constraints.schema.probe import compile_error

MAX_WHOLE_DIGITS = 20
MAX_FRACTION_DIGITS = 20
MAX_EXPONENT = 99
# A double holds this many digits, so that rounding changes no remainder.
_EXACT_DIGITS = 15
_MAX_LISTED = 200
# llguidance searches the remainders at each step. At 251 it can run out of fuel, and nine digits take minutes.
_MAX_MODULUS = 100
_MAX_STEP_DECIMALS = 8
_LARGEST = Fraction(sys.float_info.max)
_UNSIGNED = (
    rf"(?:0|[1-9][0-9]{{0,{MAX_WHOLE_DIGITS - 1}}})(?:\.[0-9]{{1,{MAX_FRACTION_DIGITS}}})?"
    r"(?:[eE][+-]?[0-9]{1,2})?"
)
_NOT_WHOLE = rf"/-?[0-9]+\.[0-9]*[1-9]/ & /-?[0-9.]{{1,{_EXACT_DIGITS + 1}}}/"


def number_terminal(shape: Number, notes: list[Note], remainders: Budget) -> str | None:
    """A terminal, or a `%json` rule for a remainder, which no small regex tracks. None if no number fits."""
    if shape.values is not None:
        return listed_numbers(shape.values, shape) or None
    if shape.step:
        return _multiples(shape, shape.step, notes, remainders)
    if not (shape.low or shape.high):
        terminal = f"/-?{_UNSIGNED}/"
    elif (regex := _reals(shape.low, shape.high)) is None:
        return None
    else:
        terminal = f"/{regex}/"
    if shape.excluded_steps == (Fraction(1),):
        return f"{terminal} & {_NOT_WHOLE}" if _has_fraction(shape) else None
    if shape.excluded_steps:
        notes.append(Note(shape.path, "multipleOf"))
    return terminal


def listed_numbers(values: tuple[int | float, ...], shape: Number) -> str:
    return " | ".join(literal(text) for value in values for text in _spellings(value, shape))


def _spellings(value: int | float, shape: Number) -> list[str]:
    if abs(value) > sys.float_info.max:
        return []
    if exact(value) % 1:
        return [repr(value)]
    is_double = not shape.is_integer and abs(value) <= 2**53
    return [str(int(exact(value)))] + ([repr(float(value))] if is_double else [])


def _has_fraction(shape: Number) -> bool:
    """Whether a short number that is not whole lies in the range."""
    for decimals in range(1, _EXACT_DIGITS):
        unit = Fraction(1, 10**decimals)
        first, last = _index_range(shape.low, shape.high, unit, 10**_EXACT_DIGITS - 1)
        first, last = max(first, 1 - 10**_EXACT_DIGITS), min(last, 10**_EXACT_DIGITS - 1)
        if first < last or (first == last and first * unit % 1):
            return True
    return False


def _index_range(low: Bound | None, high: Bound | None, step: Fraction, reach: int) -> tuple[int, int]:
    """The least and the greatest n with n * step in range. An open side ends at `reach`, or past the other."""
    first = last = None
    if low:
        first = math.floor(low.value / step) + 1 if low.is_exclusive else math.ceil(low.value / step)
    if high:
        last = math.ceil(high.value / step) - 1 if high.is_exclusive else math.floor(high.value / step)
    # A bound like 1e308 stands for "no bound", and must not allow hundreds of digits.
    floor, ceiling = min(-reach, 10 * (last or 0)), max(reach, 10 * (first or 0))
    return floor if first is None else max(first, floor), ceiling if last is None else min(last, ceiling)


def _num_decimals(value: Fraction) -> int:
    return next(n for n in range(400) if 10**n % value.denominator == 0)


def _multiples(shape: Number, step: Fraction, notes: list[Note], remainders: Budget) -> str | None:
    decimals = _num_decimals(step)
    modulus = int(step * 10**decimals)
    reach = 10 ** (MAX_WHOLE_DIGITS if step == 1 else _EXACT_DIGITS) - 1
    first, last = _index_range(shape.low, shape.high, step, reach // modulus)
    if first > last or min(abs(first), abs(last)) * step > _LARGEST:
        return None
    if modulus == 1 and not shape.excluded_steps:
        regex = _signed(first, last, decimals)
        return f"/{regex}/" if shape.is_integer or decimals else rf"/{regex}(?:\.0)?/"
    if last - first < _MAX_LISTED:
        values = [n * step for n in range(first, last + 1) if shape.admits(n * step)]
        listed = tuple(int(v) if shape.is_integer else float(v) for v in values if _is_writable(v, shape))
        return listed_numbers(listed, shape) or None
    in_range = f"/{_signed(first * modulus, last * modulus, decimals)}/"
    if not shape.excluded_steps and (endings := _endings(step, modulus, decimals)):
        return f"{in_range} & /-?{endings}/"
    is_small = max(-first, last) * modulus < 10**_EXACT_DIGITS
    rule = None
    if is_small and 1 < modulus <= _MAX_MODULUS and decimals <= _MAX_STEP_DECIMALS and remainders.spend(modulus):
        rule = _remainder_rule(step, first, last)
    if shape.excluded_steps or not rule:
        notes.append(Note(shape.path, "multipleOf"))
    return rule or in_range


@functools.lru_cache(maxsize=256)
def _remainder_rule(step: Fraction, first: int, last: int) -> str | None:
    schema = {
        "type": "integer" if step.denominator == 1 else "number",
        "multipleOf": float(step),
        "minimum": float(first * step),
        "maximum": float(last * step),
        "x-guidance": {"whitespace_flexible": False},
    }
    rule = f"%json {json.dumps(schema)}"
    # llguidance scales the step in binary, and refuses those like 0.07 that then come out uneven.
    return None if compile_error(f"start: {rule}") else rule


def _endings(step: Fraction, modulus: int, decimals: int) -> str | None:
    """The multiples of a step like 0.25 or 500, which their last digits give away."""
    if step.numerator == 1 and step.denominator <= _MAX_LISTED:
        fractions = [f"{n * modulus:0{decimals}}".rstrip("0") for n in range(1, step.denominator)]
        return rf"[0-9]+(?:\.(?:0|{'|'.join(fractions)})0*)?"
    width = next((n for n in range(_EXACT_DIGITS) if 10**n % modulus == 0), 0)
    if decimals or not width or 10**width // modulus > _MAX_LISTED:
        return None
    multiples = range(0, 10**width, modulus)
    return f"(?:{'|'.join(map(str, multiples))}|[0-9]+(?:{'|'.join(f'{n:0{width}}' for n in multiples)}))"


def _is_writable(value: Fraction, shape: Number) -> bool:
    return abs(value) <= _LARGEST and (shape.is_integer or exact(float(value)) == value)


def _inclusive(bound: Bound | None, inwards: float) -> Bound | None:
    """The nearest double inside the bound. A parser's rounding then takes no admitted number outside."""
    if bound is None:
        return None
    value = float(max(-_LARGEST, min(bound.value, _LARGEST)))
    beyond = (exact(value) - bound.value) * (1 if inwards > 0 else -1)
    if beyond < 0 or (beyond == 0 and bound.is_exclusive):
        value = math.nextafter(value, inwards)
    return Bound(exact(value) if math.isfinite(value) else bound.value * 2, False)


@functools.lru_cache(maxsize=1024)
def _reals(low: Bound | None, high: Bound | None) -> str | None:
    inner_low, inner_high = _inclusive(low, math.inf), _inclusive(high, -math.inf)
    unit = Fraction(1, 10**MAX_FRACTION_DIGITS)
    first, last = _index_range(inner_low, inner_high, unit, 10 ** (MAX_WHOLE_DIGITS + MAX_FRACTION_DIGITS) - 1)
    options = []
    if first <= last and min(abs(first), abs(last)) * unit <= _LARGEST:
        options.append(_signed(first, last, MAX_FRACTION_DIGITS))
    least = inner_low.value if inner_low else -_LARGEST
    most = inner_high.value if inner_high else _LARGEST
    options += _scientific(least, most)
    options += [f"-{option}" for option in _scientific(-most, -least)]
    return f"(?:{'|'.join(options)})" if options else None


def _scientific(least: Fraction, most: Fraction) -> list[str]:
    """The positive numbers in the range, written like 2.5e-7."""
    decimals = _EXACT_DIGITS + 1
    least = max(least, Fraction(10) ** -MAX_EXPONENT)
    most = min(most, Fraction(10) ** (MAX_EXPONENT + 1) - Fraction(10) ** (MAX_EXPONENT - decimals))
    if least > most:
        return []
    # Powers of ten fall on either side of a rounded logarithm, so one more is tried on each side.
    bottom, top = math.floor(math.log10(least)), math.floor(math.log10(most))
    edges = sorted({bottom - 1, bottom, bottom + 1, top - 1, top, top + 1})
    spans = [(exponent, exponent) for exponent in edges] + [(bottom + 2, top - 2)] * (top - bottom >= 4)
    exponents: dict[tuple[int, int], list[int]] = {}
    for start, end in spans:
        unit = Fraction(10) ** (start - decimals)
        first = max(math.ceil(least / unit), 10**decimals)
        last = min(math.floor(most / unit), 10 ** (decimals + 1) - 1)
        if first <= last:
            exponents.setdefault((first, last), []).extend((start, end))
    return [
        f"{_unsigned(first, last, decimals)}[eE]{_exponents(min(ends), max(ends))}"
        for (first, last), ends in exponents.items()
    ]


def _exponents(first: int, last: int) -> str:
    options = [rf"\+?0?{_wholes(max(first, 0), last)}"] if last >= 0 else []
    options += [f"-0?{_wholes(max(-last, 1), -first)}"] if first < 0 else []
    return _either(options)


def _either(options: list[str]) -> str:
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"


@functools.lru_cache(maxsize=1024)
def _signed(first: int, last: int, decimals: int) -> str:
    """The numbers from `first` to `last`, both counted in units of the last decimal."""
    options = [_unsigned(max(first, 0), last, decimals)] if last >= 0 else []
    options += [f"-{_unsigned(max(-last, 1), -first, decimals)}"] if first < 0 else []
    return _either(options)


def _unsigned(first: int, last: int, decimals: int) -> str:
    if not decimals:
        return _wholes(first, last)
    full = 10**decimals - 1
    (low, low_rest), (high, high_rest) = divmod(first, full + 1), divmod(last, full + 1)

    def fraction(start: int, end: int) -> str:
        digits = _digit_range(f"{start:0{decimals}}", f"{end:0{decimals}}", may_stop=True)
        return rf"(?:\.{digits})" + ("" if start else "?")

    if low == high:
        return f"{low}{fraction(low_rest, high_rest)}"
    options = [f"{low}{fraction(low_rest, full)}"] if low_rest else []
    options += [f"{high}{fraction(0, high_rest)}"] if high_rest < full else []
    low, high = low + bool(low_rest), high - (high_rest < full)
    options += [_wholes(low, high) + fraction(0, full)] if low <= high else []
    return _either(options)


def _wholes(first: int, last: int) -> str:
    low, high = str(first), str(last)
    if len(low) == len(high):
        return _digit_range(low, high)
    options = [_digit_range(low, "9" * len(low)), _digit_range("1".ljust(len(high), "0"), high)]
    if len(high) - len(low) > 1:
        options.append(f"[1-9][0-9]{{{len(low)},{len(high) - 2}}}")
    return _either(options)


def _digit_range(low: str, high: str, *, may_stop: bool = False) -> str:
    """Digit strings between two of one length. With `may_stop`, trailing zeros can be left out."""
    if len(low) > 2 * MAX_WHOLE_DIGITS:
        # Only the leading digits of an enormous number are free, since a regex nests once for each.
        keep = MAX_WHOLE_DIGITS
        start = str(int(low[:keep]) + bool(low[keep:].strip("0")))
        is_roomy = len(start) == keep and start <= high[:keep]
        return _digit_range(start, high[:keep]) + "0" * (len(low) - keep) if is_roomy else low

    def then(start: str, end: str) -> str:
        if not start:
            return ""
        rest = _digit_range(start, end, may_stop=may_stop)
        return f"(?:{rest})?" if may_stop and not start.strip("0") else rest

    zeros, nines = "0" * (len(low) - 1), "9" * (len(low) - 1)
    if low == "0" + zeros and high in (low, "9" + nines):
        return f"[0-{high[0]}]{{{1 if may_stop else len(low)},{len(low)}}}"
    if low[0] == high[0]:
        return low[0] + then(low[1:], high[1:])
    options = [low[0] + then(low[1:], nines)] if low[1:] != zeros else []
    options += [high[0] + then(zeros, high[1:])] if high[1:] != nines else []
    start_digit, end_digit = int(low[0]) + (low[1:] != zeros), int(high[0]) - (high[1:] != nines)
    options += [f"[{start_digit}-{end_digit}]{then(zeros, nines)}"] if start_digit <= end_digit else []
    return _either(options)
