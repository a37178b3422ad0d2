"""Takes excluded values out of shapes: the exact form of `not`, `oneOf` and the `else` side of `if`."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from decoding.constraints.schema import limits
from decoding.constraints.schema.errors import Note
from decoding.constraints.schema.normal_form.expansion import Expander
from decoding.constraints.schema.normal_form.shapes import (
    NEVER,
    Array,
    Bound,
    Contains,
    Node,
    Number,
    Object,
    Shape,
    String,
    exact,
    intersect,
    join,
    kind,
    negate,
    weight,
    widened,
)

# How many levels of properties and items are searched for proof that a shape is empty.
_PROOF_DEPTH = 4


class _InexpressibleError(Exception):
    """The difference of two shapes is no union of shapes, or too large a one."""


class Subtractor:
    def __init__(self, expander: Expander) -> None:
        self._expander = expander
        self._budget = limits.Budget(limits.MAX_NEGATION_STEPS)
        self._is_empty: dict[tuple[Node, int], bool] = {}

    def apply_exclusions(self, shapes: list[Shape], depth: int = _PROOF_DEPTH) -> list[Shape]:
        """The same values as shapes that exclude nothing. What cannot be taken out is left to the check."""
        if not any(shape.excluded for shape in shapes):
            return shapes
        spare = self._expander.max_weight - weight(shapes)
        results = []
        pending = shapes[::-1]
        while pending:
            shape = pending.pop()
            # Exclusions that remove nothing are skipped. The first that does splits the shape into pending pieces.
            for index, exclusion in enumerate(shape.excluded):
                try:
                    pieces = self._without(shape, exclusion.node, exclusion.origin, depth, max(spare, 0))
                except _InexpressibleError:
                    shape = widened(shape, exclusion.origin)
                    continue
                if pieces is not None:
                    spare -= weight(pieces) - weight([shape])
                    later = shape.excluded[index + 1 :]
                    pending += [replace(piece, excluded=piece.excluded + later) for piece in reversed(pieces)]
                    break
            else:
                results.append(replace(shape, excluded=()) if shape.excluded else shape)
        return results

    def _spend(self, num_steps: int) -> None:
        self._expander.spend(num_steps)
        if not self._budget.spend(num_steps):
            raise _InexpressibleError

    def _without(self, shape: Shape, node: Node, origin: Note, depth: int, spare: int) -> list[Shape] | None:
        """The parts of the shape outside the node, or None if that is all of it."""
        others = self._expander.shapes(node)
        self._spend(len(others))
        overlapping = [other for other in others if self._overlap(shape, other, depth)]
        if not overlapping:
            return None
        pieces = [replace(shape, excluded=())]
        for other in overlapping:
            pieces = [part for piece in pieces for part in self._difference(piece, other, origin, depth)]
            if weight(pieces) - weight([shape]) > spare:
                raise _InexpressibleError
        return pieces

    def _difference(self, shape: Shape, other: Shape, origin: Note, depth: int) -> list[Shape]:
        self._spend(1 + len(other.excluded))
        if not self._overlap(shape, other, depth):
            return [shape]
        if other.unenforced:
            raise _InexpressibleError
        pieces: list[Shape | None] = []
        for outside in _complement(shape, other, origin):
            self._spend(1 + weight([shape]) // 8)
            if self._overlap(shape, outside, depth):
                pieces.append(intersect(shape, outside))
        # Values that `other` excludes are not in `other`, so they belong to the difference.
        for exclusion in other.excluded:
            self._spend(len(self._expander.shapes(exclusion.node)))
            pieces += [
                intersect(shape, s) for s in self._expander.shapes(exclusion.node) if self._overlap(shape, s, depth)
            ]
        return [piece for piece in pieces if piece]

    def _overlap(self, a: Shape, b: Shape, depth: int) -> bool:
        """False only if the shapes share no value."""
        if kind(a) != kind(b):
            return False
        if isinstance(a, Object) and isinstance(b, Object):
            names = [name for name in b.properties if name in b.required or name in a.required]
            names += [name for name in a.properties if name in a.required and name not in b.properties]
            needed = []
            for name in names:
                needed.append(join(a.value(name), b.value(name)))
                if needed[-1] is NEVER:
                    return False
            if max(a.low, b.low, len(names)) > min(a.high, b.high):
                return False
        else:
            both = intersect(a, b)
            if not isinstance(both, Array):
                return both is not None
            needed = [both.item(index) for index in range(min(both.low, len(both.prefix) + 1))]
            needed += [join(both.rest, c.node) for c in both.contains if c.low and not both.prefix]
        return not any(self._proves_empty(node, depth) for node in needed)

    def _proves_empty(self, node: Node, depth: int) -> bool:
        if node is NEVER:
            return True
        if depth == 0 or not node:
            return False
        if (node, depth) not in self._is_empty:
            self._expander.spend(1)
            if not self._budget.spend():
                return False
            self._is_empty[node, depth] = not any(
                self._overlap(piece, piece, depth - 1)
                for shape in self._expander.shapes(node)
                for piece in self.apply_exclusions([shape], depth - 1)
            )
        return self._is_empty[node, depth]


def _complement(shape: Shape, other: Shape, origin: Note) -> Iterator[Shape]:
    """One shape for each way in which a value of `shape` can fail `other`."""
    if isinstance(other, String | Array | Object):
        if other.low:
            yield type(other)(high=other.low - 1)
        if other.high < math.inf:
            yield type(other)(low=int(other.high) + 1)
    if isinstance(other, String):
        if other.values is not None:
            yield String(excluded_values=other.values)
        if other.excluded_values:
            yield String(values=other.excluded_values)
        yield from (String(tests=(test._replace(expected=not test.expected),)) for test in other.tests)
    elif isinstance(other, Number):
        yield from _number_complement(other)
    elif isinstance(shape, Array) and isinstance(other, Array):
        yield from _array_complement(shape, other, origin)
    elif isinstance(shape, Object) and isinstance(other, Object):
        yield from _object_complement(shape, other, origin)


def _number_complement(other: Number) -> Iterator[Shape]:
    if other.values is not None:
        gaps = [None, *(Bound(value, True) for value in sorted(map(exact, other.values))), None]
        yield from (Number(low=low, high=high) for low, high in itertools.pairwise(gaps))
    if other.low:
        yield Number(high=Bound(other.low.value, not other.low.is_exclusive))
    if other.high:
        yield Number(low=Bound(other.high.value, not other.high.is_exclusive))
    if other.step:
        yield Number(excluded_steps=(other.step,))
    yield from (Number(step=step) for step in other.excluded_steps)


def _array_complement(shape: Array, other: Array, origin: Note) -> Iterator[Shape]:
    if other.is_unique and not shape.is_unique and shape.high > 1:
        raise _InexpressibleError
    length = max(len(shape.prefix), len(other.prefix))
    for index in range(length):
        if node := other.item(index):
            yield Array(prefix=((),) * index + (negate(node, origin),), low=index + 1)
    if other.rest and shape.high > length and join(shape.rest, failing := negate(other.rest, origin)) is not NEVER:
        if other.rest is NEVER:
            yield Array(low=length + 1)
        elif other.prefix:
            raise _InexpressibleError
        else:
            yield Array(contains=(Contains(failing, 1, math.inf),))
    for node, low, high in other.contains:
        if low == 1:
            yield Array(rest=negate(node, origin))
        elif low:
            yield Array(contains=(Contains(node, 0, low - 1),))
        if high < math.inf:
            yield Array(contains=(Contains(node, int(high) + 1, math.inf),))


def _object_complement(shape: Object, other: Object, origin: Note) -> Iterator[Shape]:
    # No shape can say "at least one undeclared key breaks a rule".
    if not shape.is_sealed and any(rule not in shape.rules for rule in other.rules):
        raise _InexpressibleError
    if other.names and other.names != shape.names:
        raise _InexpressibleError
    for name in other.properties | shape.properties:
        if name in other.required and name not in shape.required:
            yield Object(properties={name: NEVER})
        if node := other.value(name):
            yield Object(properties={name: negate(node, origin)}, required=frozenset([name]))
