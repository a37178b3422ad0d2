"""The normal form of a schema: a union of shapes, each of one JSON type, and their intersection.

A shape names its members' schemas as nodes and does not expand them, so recursive schemas stay finite.
"""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

from decoding.constraints.schema.document import Subschema
from decoding.constraints.schema.errors import Note
from decoding.constraints.schema.validators import satisfies

S = TypeVar("S", bound="Shape")
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Constant:
    """One part of an `enum` or `const` value."""

    value: Any
    path: str


@dataclass(frozen=True)
class Not:
    node: "Node"
    origin: Note = field(default=Note("", "not"), compare=False)


Term = Subschema | Constant | Not
# The values that meet every one of the terms.
Node = tuple[Term, ...]

ANY: Node = ()
NEVER: Node = (Not(ANY),)
_MAX_TAGS = 32


def join(a: Node, b: Node) -> Node:
    if not a or not b or a == b:
        return a or b
    if a is NEVER or b is NEVER:
        return NEVER
    # Tags that contradict each other show without expanding anything, which keeps tagged unions small.
    if (tags := _tags(a)) and (others := _tags(b)) and tags.isdisjoint(others):
        return NEVER
    joined = tuple(dict.fromkeys(a + b))
    if any(isinstance(term, Not) and all(t in joined for t in term.node) for term in joined):
        return NEVER
    return joined


def negate(node: Node, origin: Note) -> Node:
    return NEVER if not node else ANY if node is NEVER else (Not(node, origin),)


def _tags(node: Node) -> set[str] | None:
    """The only strings that the node can be, if a short `enum` or a `const` says so."""
    tags = None
    for term in node:
        if isinstance(term, Subschema):
            values = [term.keywords["const"]] if "const" in term.keywords else term.keywords.get("enum")
            if values and len(values) <= _MAX_TAGS and all(isinstance(value, str) for value in values):
                tags = set(values) if tags is None else tags.intersection(values)
    return tags


@dataclass(frozen=True, eq=False, kw_only=True)
class Shape:
    path: str = ""
    # Values that do not belong to the shape. They are taken out last, when all else about it is known.
    excluded: tuple[Not, ...] = ()
    # Keywords that the shape ignores. With any, it is wider than the schema.
    unenforced: tuple[Note, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Word(Shape):
    """One of null, true and false."""

    text: str


class Bound(NamedTuple):
    value: Fraction
    is_exclusive: bool

    def as_upper(self) -> tuple[Fraction, bool]:
        """Sorts upper bounds from the tightest to the loosest."""
        return self.value, not self.is_exclusive


@dataclass(frozen=True, eq=False, kw_only=True)
class Number(Shape):
    values: tuple[int | float, ...] | None = None
    low: Bound | None = None
    high: Bound | None = None
    # An integer has a whole step. In draft 4 it is also written in digits only: there 3.0 is no integer.
    step: Fraction | None = None
    is_digits_only: bool = False
    excluded_steps: tuple[Fraction, ...] = ()

    def admits(self, value: Fraction) -> bool:
        return (
            not (self.low and (value <= self.low.value if self.low.is_exclusive else value < self.low.value))
            and not (self.high and (value >= self.high.value if self.high.is_exclusive else value > self.high.value))
            and not (self.step and value % self.step)
            and all(value % step for step in self.excluded_steps)
        )


class StringCondition(NamedTuple):
    """A `pattern` or a `format` that a string must meet, or must not."""

    keyword: str
    argument: str
    expected: bool = True
    # Masked without the pattern's larger repeat limits, which are what makes a regex costly.
    is_relaxed: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class String(Shape):
    values: tuple[str, ...] | None = None
    excluded_values: tuple[str, ...] = ()
    low: int = 0
    high: float = math.inf
    tests: tuple[StringCondition, ...] = ()

    def admits(self, value: str) -> bool:
        return (
            self.low <= len(value) <= self.high
            and value not in self.excluded_values
            and all(satisfies(value, test.keyword, test.argument) == test.expected for test in self.tests)
        )


class Contains(NamedTuple):
    node: Node
    low: int
    high: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Array(Shape):
    prefix: tuple[Node, ...] = ()
    rest: Node = ANY
    low: int = 0
    high: float = math.inf
    is_unique: bool = False
    contains: tuple[Contains, ...] = ()
    # How many leading items some keyword has described, for `unevaluatedItems`.
    num_evaluated: float = 0

    def item(self, index: int) -> Node:
        return self.prefix[index] if index < len(self.prefix) else self.rest


class KeyRule(NamedTuple):
    """The value of a key that matches the one pattern or, if `is_fallback`, none of the patterns."""

    patterns: tuple[str, ...]
    is_fallback: bool
    node: Node


@dataclass(frozen=True, eq=False, kw_only=True)
class Object(Shape):
    # Holds every required key. Each node is all that is asked of that key: `rules` cover only the others.
    properties: dict[str, Node] = field(default_factory=dict)
    required: frozenset[str] = frozenset()
    rules: tuple[KeyRule, ...] = ()
    names: Node = ANY
    low: int = 0
    high: float = math.inf
    # The keys that `properties` and `patternProperties` describe, and whether a keyword covers the rest.
    # These decide both `unevaluatedProperties` and whether the object is closed to invented keys.
    evaluated: frozenset[str] = frozenset()
    evaluated_patterns: tuple[str, ...] = ()
    evaluates_all: bool = False

    def value(self, name: str) -> Node:
        node = self.properties.get(name)
        if node is None:
            node = ANY
            for rule in self.rules:
                if matches_any(name, rule.patterns) != rule.is_fallback:
                    node = join(node, rule.node)
        return node

    @property
    def is_sealed(self) -> bool:
        """Whether it is plain that only `properties` can be present."""
        return KeyRule((), True, NEVER) in self.rules


def matches_any(name: str, patterns: tuple[str, ...]) -> bool:
    return any(satisfies(name, "pattern", pattern) for pattern in patterns)


def exact(number: int | float) -> Fraction:
    """The decimal that was written, not the binary fraction nearest to it."""
    return Fraction(number) if isinstance(number, int) else Fraction(repr(number))


def kind(shape: Shape) -> object:
    """Shapes of different kinds share no value."""
    return shape.text if isinstance(shape, Word) else type(shape)


def weight(shapes: list[Shape]) -> int:
    return sum(1 + len(shape.properties) if isinstance(shape, Object) else 1 for shape in shapes)


def widened(shape: S, note: Note) -> S:
    return shape if note in shape.unenforced else replace(shape, unenforced=(*shape.unenforced, note))


def intersect(a: Shape, b: Shape) -> Shape | None:
    """The values in both shapes, or None if there are plainly none."""
    common: dict[str, Any] = {
        "path": a.path or b.path,
        "excluded": _both(a.excluded, b.excluded),
        "unenforced": _both(a.unenforced, b.unenforced),
    }
    if isinstance(a, Object) and isinstance(b, Object):
        return _intersect_objects(a, b, common)
    if isinstance(a, String) and isinstance(b, String):
        return _intersect_strings(a, b, common)
    if isinstance(a, Number) and isinstance(b, Number):
        return _intersect_numbers(a, b, common)
    if isinstance(a, Array) and isinstance(b, Array):
        return _intersect_arrays(a, b, common)
    if isinstance(a, Word) and isinstance(b, Word) and a.text == b.text:
        return Word(text=a.text, **common)
    return None


def _both(a: tuple[T, ...], b: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(a + b)) if a and b else a or b


def _shared(a: tuple[T, ...] | None, b: tuple[T, ...] | None) -> tuple[T, ...] | None:
    if a is None or b is None:
        return b if a is None else a
    return tuple(filter(set(b).__contains__, a))


def _intersect_strings(a: String, b: String, common: dict[str, Any]) -> String | None:
    if (values := _shared(a.values, b.values)) is not None:
        values = tuple(value for value in values if a.admits(value) and b.admits(value))
        return String(values=values, **common) if values else None
    low, high, tests = max(a.low, b.low), min(a.high, b.high), _both(a.tests, b.tests)
    if low > high or any(test._replace(expected=not test.expected) in tests for test in tests):
        return None
    excluded_values = _both(a.excluded_values, b.excluded_values)
    return String(excluded_values=excluded_values, low=low, high=high, tests=tests, **common)


def _intersect_numbers(a: Number, b: Number, common: dict[str, Any]) -> Number | None:
    is_digits_only = a.is_digits_only or b.is_digits_only
    if (values := _shared(a.values, b.values)) is not None:
        values = tuple(value for value in values if a.admits(exact(value)) and b.admits(exact(value)))
        return Number(values=values, is_digits_only=is_digits_only, **common) if values else None
    low = max(filter(None, (a.low, b.low)), default=None)
    high = min(filter(None, (a.high, b.high)), key=Bound.as_upper, default=None)
    step = common_multiple(a.step, b.step) if a.step and b.step else a.step or b.step
    excluded_steps = _both(a.excluded_steps, b.excluded_steps)
    if step and any(step % other == 0 for other in excluded_steps):
        return None
    if low and high and (low.value, low.is_exclusive or high.is_exclusive) > (high.value, False):
        return None
    return Number(low=low, high=high, is_digits_only=is_digits_only, step=step, excluded_steps=excluded_steps, **common)


def common_multiple(a: Fraction, b: Fraction) -> Fraction:
    return Fraction(math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator))


def _intersect_arrays(a: Array, b: Array, common: dict[str, Any]) -> Array | None:
    low, high = max(a.low, b.low), min(a.high, b.high)
    if low > high:
        return None
    return Array(
        prefix=tuple(join(a.item(i), b.item(i)) for i in range(max(len(a.prefix), len(b.prefix)))),
        rest=join(a.rest, b.rest),
        low=low,
        high=high,
        is_unique=a.is_unique or b.is_unique,
        contains=_both(a.contains, b.contains),
        num_evaluated=max(a.num_evaluated, b.num_evaluated),
        **common,
    )


def _intersect_objects(a: Object, b: Object, common: dict[str, Any]) -> Object | None:
    required = a.required | b.required
    low, high = max(a.low, b.low), min(a.high, b.high)
    if max(low, len(required)) > high:
        return None
    properties = {}
    for name in a.properties | b.properties:
        node = properties[name] = join(a.value(name), b.value(name))
        if node is NEVER and name in required:
            return None
    return Object(
        properties=properties,
        required=required,
        rules=_both(a.rules, b.rules),
        names=join(a.names, b.names),
        low=low,
        high=high,
        evaluated=a.evaluated | b.evaluated,
        evaluated_patterns=_both(a.evaluated_patterns, b.evaluated_patterns),
        evaluates_all=a.evaluates_all or b.evaluates_all,
        **common,
    )
