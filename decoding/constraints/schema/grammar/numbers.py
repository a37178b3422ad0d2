"""Terminals for numbers: every valid one in plain digits, however long, and in the usual forms with an exponent.

As in the check, a number with a point or an exponent is a double, and one without is exact. A few invalid numbers pass,
such as one whose 31st digit breaks a bound. They get no note, as each number is checked when it ends.
"""

import json
import math
import sys
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

from decoding.constraints.lark import literal
from decoding.constraints.schema.errors import Note
from decoding.constraints.schema.grammar.number_ranges import (
    MANTISSA_PADDING,
    either,
    exponents,
    plain,
    scientific,
    wholes,
)
from decoding.constraints.schema.limits import Budget
from decoding.constraints.schema.memo import memoized
from decoding.constraints.schema.normal_form.shapes import Bound, Number, exact
from decoding.constraints.schema.probe import compile_error

# A double holds this many digits, so that rounding changes no remainder.
_EXACT_DIGITS = 15
_MAX_LISTED = 200
# llguidance searches the remainders at each step. At 251 it can run out of fuel, and nine digits take minutes.
_MAX_MODULUS = 100
_MAX_STEP_DECIMALS = 8
_LARGEST = Fraction(sys.float_info.max)
_LARGEST_ROUNDED_UP = Decimal("1.8e308")  # Its regex is far shorter.
_MAX_BOUND = 10**1000  # Python writes no integer of more than 4,300 digits.
_ZERO_FRACTION = r"(?:\.0+)?"
_ANY_UNSIGNED = (
    r"(?:(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE](?:-[0-9]{1,3}|\+?0?[0-9]{1,2}))?"
    r"|(?:0|[1-9][0-9]{0,2})(?:\.[0-9]+)?[eE]\+?(?:[12][0-9]{2}|30[0-5])"
    r"|[1-9](?:\.[0-9]+)?[eE]\+?30[67]|1(?:\.[0-7][0-9]*)?[eE]\+?308)"
)
_NOT_WHOLE = r"/-?(?:[0-9]{1,16}\.[0-9]*[1-9]0*|[0-9](?:\.[0-9]+)?[eE]-0*[1-9][0-9]*)/"


def number_terminal(shape: Number, notes: list[Note], remainders: Budget) -> str | None:
    """A terminal, or a `%json` rule for a remainder, which no small regex tracks. None if no number fits."""
    if shape.values is not None:
        return listed_numbers(shape.values, shape) or None
    if shape.step:
        return _multiples(shape, shape.step, notes, remainders)
    if (regex := _reals(shape.low, shape.high)) is None:
        return None
    if shape.excluded_steps == (Fraction(1),):
        return f"/{regex}/ & {_NOT_WHOLE}" if _has_fraction(shape) else None
    if shape.excluded_steps:
        notes.append(Note(shape.path, "multipleOf"))
    return f"/{regex}/"


def listed_numbers(values: tuple[int | float, ...], shape: Number) -> str:
    if shape.is_digits_only:
        return " | ".join(literal(str(int(value))) for value in values)
    if len(values) > _MAX_LISTED:
        texts = (
            text for value in values for text in (repr(value), f"{Decimal(value if value % 1 == 0 else repr(value)):f}")
        )
        return " | ".join(map(literal, dict.fromkeys(texts)))
    return " | ".join(f"/{_spellings(value)}/" for value in values)


def _spellings(value: int | float) -> str:
    # Past 2**53 an integer and a double of the same digits may differ, as 10**23 and 1e23 do.
    if isinstance(value, int) and (abs(value) > _LARGEST or float(value) != value):
        return str(value)
    number = Decimal(repr(abs(float(value)))).normalize()
    options = [plain(number, number, math.inf)] if abs(value) <= 2**53 else [str(abs(int(value)))]
    # Small integers get no exponent: under `enum: [1, 25]`, neither 10 nor 2.5 should begin a value.
    if number.as_tuple().exponent not in (0, 1) or abs(value) > 2**53:
        for exponent in range(number.adjusted() - 2, number.adjusted() + 2):
            if exponent > 0 or value % 1:
                mantissa = number.scaleb(-exponent)
                options.append(
                    f"{plain(mantissa, mantissa, math.inf, MANTISSA_PADDING)}[eE]{exponents(exponent, exponent)}"
                )
    return "-" * (value < 0) + either(options)


def _signed(
    low: Decimal | None, high: Decimal | None, unsigned: Callable[[Decimal, Decimal | None], list[str]]
) -> list[str]:
    """Applies a writer of ranges from zero upwards to each side of zero. None is an open side."""
    zero = Decimal(0)
    positive = unsigned(max(low or zero, zero), high) if high is None or high >= 0 else []
    negative = []
    if low is None or low < 0:
        negative = unsigned(min(high or zero, zero).copy_abs(), None if low is None else low.copy_abs())
    if positive == negative:
        return [f"-?{either(positive)}"] if positive else []
    return positive + ([f"-{either(negative)}"] if negative else [])


def _doubles(low: Bound | None, high: Bound | None) -> tuple[Decimal | None, Decimal | None] | None:
    """The least and the greatest double in range, if any. Rounding takes no number between them out of range."""
    ends: list[Decimal | None] = []
    for bound, inwards in ((low, 1), (high, -1)):
        if bound is None or bound.value * inwards < -_LARGEST:
            ends.append(None)
            continue
        value = float(bound.value) if abs(bound.value) <= _LARGEST else math.inf
        margin = (exact(value) - bound.value) * inwards if math.isfinite(value) else 1
        if margin < 0 or (margin == 0 and bound.is_exclusive):
            value = math.nextafter(value, math.inf * inwards)
        if not math.isfinite(value):
            return None
        ends.append(Decimal(repr(value + 0.0)))  # The sum turns -0.0 into 0.0.
    least, most = ends
    return None if least is not None and most is not None and least > most else (least, most)


def _with_exponent(low: Decimal, high: Decimal | None, step_exponent: int | None) -> list[str]:
    return scientific(low, _LARGEST_ROUNDED_UP if high is None else high, step_exponent)


@memoized
def _reals(low: Bound | None, high: Bound | None) -> str | None:
    def unsigned(least: Decimal, most: Decimal | None) -> list[str]:
        if not least and most is None:
            return [_ANY_UNSIGNED]
        return [plain(least, most, math.inf), *_with_exponent(least, most, None)]

    options = _signed(*doubles, unsigned) if (doubles := _doubles(low, high)) else []
    if any(bound and abs(bound.value) > 2**53 for bound in (low, high)):
        # Integers that lie between such a bound and the nearest double.
        first, last = _index_range(low, high, Fraction(1))
        options += [_in_units(first, last, 0, True)] if _count(first, last) > 0 else []
    return either(options) if options else None


def _has_fraction(shape: Number) -> bool:
    """Whether a double that is not whole lies in the range."""
    least, most = _doubles(shape.low, shape.high) or (None, None)
    low, high = -(2.0**52) if least is None else float(least), 2.0**52 if most is None else float(most)
    return low < 2**52 and high > -(2**52) and (low < high or low % 1 != 0)


def _index_range(low: Bound | None, high: Bound | None, step: Fraction) -> tuple[int | None, int | None]:
    """The least and the greatest n with n * step in range."""
    first = last = None
    if low:
        first = math.floor(low.value / step) + 1 if low.is_exclusive else math.ceil(low.value / step)
    if high:
        last = math.ceil(high.value / step) - 1 if high.is_exclusive else math.floor(high.value / step)
    return first, last


def _count(first: int | None, last: int | None) -> float:
    return math.inf if first is None or last is None else last - first + 1


def _in_units(first: int | None, last: int | None, decimals: int, is_digits_only: bool) -> str:
    """The numbers from `first` to `last` in plain digits, both counted in units of the last decimal."""

    def unsigned(least: Decimal, most: Decimal | None) -> list[str]:
        return [
            wholes(int(least), None if most is None else int(most)) if is_digits_only else plain(least, most, decimals)
        ]

    low = None if first is None or first < -_MAX_BOUND else Decimal(f"{min(first, _MAX_BOUND)}e-{decimals}")
    high = None if last is None or last > _MAX_BOUND else Decimal(f"{max(last, -_MAX_BOUND)}e-{decimals}")
    return either(_signed(low, high, unsigned))


@memoized
def _power_multiples(low: Bound | None, high: Bound | None, step_exponent: int) -> list[str]:
    """The multiples of a power of ten that lie in range, written with an exponent."""
    doubles = _doubles(low, high)
    return _signed(*doubles, lambda least, most: _with_exponent(least, most, step_exponent)) if doubles else []


def _multiples(shape: Number, step: Fraction, notes: list[Note], remainders: Budget) -> str | None:
    decimals = next(n for n in range(400) if 10**n % step.denominator == 0)
    modulus = int(step * 10**decimals)
    first, last = _index_range(shape.low, shape.high, step)
    if _count(first, last) <= 0:
        return None
    is_every_unit = modulus == 1 and not shape.excluded_steps
    if first is not None and last is not None and last - first < _MAX_LISTED and not is_every_unit:
        values = [n * step for n in range(first, last + 1) if shape.admits(n * step)]
        listed = tuple(float(v) if v % 1 else int(v) for v in values if _is_writable(v))
        return listed_numbers(listed, shape) or None

    def or_with_exponent(terminal: str, step_exponent: int) -> str:
        options = [] if shape.is_digits_only else _power_multiples(shape.low, shape.high, step_exponent)
        return f"({terminal}) | /{either(options)}/" if options else terminal

    in_range = f"/{_in_units(first and first * modulus, last and last * modulus, decimals, shape.is_digits_only)}/"
    if is_every_unit:
        return or_with_exponent(in_range, -decimals)
    if not shape.excluded_steps and (endings := _endings(step, modulus, decimals)):
        least_power = next(n for n in range(_EXACT_DIGITS) if 10**n % step == 0)
        return or_with_exponent(f"{in_range} & /-?{endings}/", least_power)
    rule = None
    if 1 < modulus <= _MAX_MODULUS and decimals <= _MAX_STEP_DECIMALS and remainders.spend(modulus):
        rule = _remainder_rule(step, first, last, modulus)
    if shape.excluded_steps or not rule:
        notes.append(Note(shape.path, "multipleOf"))
    return rule or or_with_exponent(in_range, -decimals)


@memoized
def _remainder_rule(step: Fraction, first: int | None, last: int | None, modulus: int) -> str | None:
    schema = {
        "type": "integer" if step.denominator == 1 else "number",
        "multipleOf": float(step),
        "x-guidance": {"whitespace_flexible": False},
    }
    # llguidance takes bounds as doubles, so a longer one is left to the check.
    for keyword, index, inwards in (("minimum", first, 1), ("maximum", last, -1)):
        if index is not None and abs(index) * modulus < 10**_EXACT_DIGITS:
            schema[keyword] = float(index * step)
        elif index is not None and index * inwards > 0:
            return None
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
    padded = "|".join(f"{n:0{width}}" for n in multiples)
    return f"(?:{'|'.join(map(str, multiples))}|[0-9]+(?:{padded})){_ZERO_FRACTION}"


def _is_writable(value: Fraction) -> bool:
    return abs(value) <= _LARGEST and exact(float(value)) == value if value % 1 else abs(value) <= _MAX_BOUND
