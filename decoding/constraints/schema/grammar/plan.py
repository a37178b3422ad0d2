"""The graph of values that the mask admits: the schema's shapes, less the branches that no value satisfies."""

import itertools
import math
from dataclasses import dataclass, field, replace

from decoding.constraints.schema import limits
from decoding.constraints.schema.document import Document, Subschema
from decoding.constraints.schema.errors import Note
from decoding.constraints.schema.grammar.numbers import listed_numbers, number_terminal
from decoding.constraints.schema.grammar.strings import StringWriter, one_of
from decoding.constraints.schema.normal_form.closing import close
from decoding.constraints.schema.normal_form.expansion import Expander
from decoding.constraints.schema.normal_form.shapes import (
    ANY,
    Array,
    Node,
    Number,
    Object,
    Shape,
    String,
    StringCondition,
    Word,
    intersect,
    join,
    negate,
)
from decoding.constraints.schema.normal_form.subtraction import Subtractor
from decoding.constraints.schema.notation import Level, Notation

NUM_STATE_BITS = 64  # The size of a rule's parameter in llguidance.
_MAX_CROSSED_PATTERNS = 4


@dataclass(eq=False)
class Value:
    """The alternatives that one JSON value may take. With none, no value is valid."""

    scalars: list[str] = field(default_factory=list)
    containers: list["ObjectPlan | ArrayPlan"] = field(default_factory=list)
    end: str = ""  # What follows a container or a `%json` rule. Terminals have it built in.
    is_possible: bool = False
    notes: list[Note] = field(default_factory=list)


@dataclass(eq=False)
class ObjectPlan:
    path: str
    level: Level
    members: dict[str, Value]
    required: frozenset[str]
    # A terminal for a class of undeclared keys, and their value.
    free: list[tuple[str, Value]]
    low: int
    high: float
    notes: list[Note]
    member_paths: dict[str, str]

    def children(self) -> list[Value]:
        return [*self.members.values(), *(value for _, value in self.free)]

    def is_possible(self) -> bool:
        if not all(self.members[name].is_possible for name in self.required):
            return False
        has_free = any(value.is_possible for _, value in self.free)
        num_keys = math.inf if has_free else sum(value.is_possible for value in self.members.values())
        return max(self.low, len(self.required)) <= min(self.high, num_keys)

    def prune(self) -> None:
        for name, path in self.member_paths.items():
            if not self.members[name].is_possible:
                self.notes.append(Note(path, "properties", "unsatisfiable"))
        self.members = {name: value for name, value in self.members.items() if value.is_possible}
        self.free = [(key, value) for key, value in self.free if value.is_possible]


@dataclass(eq=False)
class ContainsPlan:
    """`contains`: between `low` and `high` items are `hits`, and the others are the array's `rest`."""

    hits: Value
    low: int
    high: float


@dataclass(eq=False)
class ArrayPlan:
    prefix: list[Value]
    rest: Value
    low: int
    high: float
    notes: list[Note]
    # Terminals for all the items there are, each to be used at most once.
    distinct: list[str] | None = None
    contains: ContainsPlan | None = None

    def children(self) -> list[Value]:
        return [*self.prefix, self.rest, *([self.contains.hits] if self.contains else [])]

    def _longest(self) -> float:
        for index, item in enumerate(self.prefix):
            if not item.is_possible:
                return min(self.high, index)
        if self.rest.is_possible:
            return self.high
        return min(self.high, len(self.prefix) + self._most_hits())

    def _most_hits(self) -> float:
        return self.contains.high if self.contains and self.contains.hits.is_possible else 0

    def is_possible(self) -> bool:
        num_hits = self.contains.low if self.contains else 0
        return max(self.low, num_hits) <= min(self._longest(), limits.MAX_COUNT) and num_hits <= self._most_hits()

    def prune(self) -> None:
        self.high = self._longest()
        self.prefix = self.prefix[: int(min(self.high, len(self.prefix)))]
        if not self._most_hits():
            self.contains = None


class Planner:
    def __init__(
        self, document: Document, notation: Notation, *, closed: bool, max_weight: int, max_steps: int
    ) -> None:
        self._top, self._nested = notation
        self._expander = Expander(document, max_weight, max_steps)
        self._subtractor = Subtractor(self._expander)
        self.strings = StringWriter(self._expander.spend)
        self._document = document
        self._closed = closed
        self._remainders = limits.Budget(limits.MAX_REMAINDERS)
        self._values: dict[tuple[Node, Level], Value] = {}
        self._pending: list[tuple[Node, Level]] = []

    def plan(self, *, arguments: bool) -> list[Value]:
        """The root first, then every value that it can hold. Only the root may be impossible."""
        node = self._expander.node(self._document.root)
        if arguments:
            # Not shared with a `$ref` to the root: only the arguments themselves must be an object.
            root = Value()
            self._fill(root, node, self._nested, is_arguments=True)
        else:
            root = self._value(node)
        for node, level in self._pending:
            self._fill(self._values[node, level], node, level)
        _mark_possible([root, *self._values.values()])
        return _reachable(root)

    def _value(self, node: Node, level: Level | None = None) -> Value:
        key = node, level or self._nested
        if key not in self._values:
            self._values[key] = Value(end=key[1].value_end)
            self._pending.append(key)
        return self._values[key]

    def _final_shapes(self, node: Node, *, is_arguments: bool = False) -> list[Shape]:
        shapes = self._expander.shapes(node)
        if is_arguments:
            shapes = [shape for shape in shapes if isinstance(shape, Object)]
        if self._closed:
            shapes = close(shapes, node)
        return self._subtractor.apply_exclusions(shapes)

    def _fill(self, value: Value, node: Node, level: Level, *, is_arguments: bool = False) -> None:
        listed: list[str] = []
        path = ""
        shapes = self._final_shapes(node, is_arguments=is_arguments)
        if level.value_end and any(isinstance(shape, Object | Array) for shape in shapes):
            # The greedy lexer reads a bracket as the start of a raw string, so that string must admit any container.
            strings = [shape for shape in shapes if isinstance(shape, String) and shape.values is None]
            value.notes += [Note(shape.path, "type") for shape in strings]
            shapes = [String() if shape in strings else shape for shape in shapes]
        for shape in shapes:
            if isinstance(shape, Object | Array):
                inner = self._top if is_arguments else self._nested
                container = self._object(shape, inner) if isinstance(shape, Object) else self._array(shape)
                self._expander.spend(2 + len(container.children()), shape.path)
                value.containers.append(container)
                continue
            self._expander.spend(1 + len(getattr(shape, "values", None) or ()) // 8, shape.path)
            if terminal := self._scalar(shape, value.notes, level):
                is_listed = not isinstance(shape, String | Number) or shape.values is not None
                (listed if is_listed else value.scalars).append(terminal)
                value.notes += shape.unenforced
                path = path or shape.path
        value.scalars = self.strings.affordable(list(dict.fromkeys(value.scalars)), value.notes, path, level.strings)
        if listed:
            # One terminal for all constants, however many branches they came from.
            value.scalars.append(" | ".join(dict.fromkeys(listed)))

    def _scalar(self, shape: Shape, notes: list[Note], level: Level) -> str | None:
        if isinstance(shape, String):
            return self.strings.terminal(shape, notes, level.strings)
        assert isinstance(shape, Number | Word)
        body = number_terminal(shape, notes, self._remainders) if isinstance(shape, Number) else level.word(shape.text)
        # In one lexeme with its end, or the greedy lexer would lose it to a raw string that begins alike.
        return f"({body}) {level.value_end}" if body and level.value_end and not body.startswith("%json") else body

    def _object(self, shape: Object, level: Level) -> ObjectPlan:
        notes = list(shape.unenforced)
        names = [s for s in self._final_shapes(shape.names) if isinstance(s, String)] if shape.names else [String()]
        notes += [note for s in names for note in s.unenforced]
        nodes = shape.properties
        if shape.names:
            nodes = nodes | {name: shape.value(name) for s in names for name in s.values or ()}
            self._expander.spend(len(nodes) * len(names) // 8, shape.path)
        members = {
            name: self._value(node, level) if not shape.names or any(_has(s, name) for s in names) else Value()
            for name, node in nodes.items()
        }
        free = []
        for tests, node in [] if shape.is_sealed else self._key_classes(shape, notes):
            keys = String(path=shape.path, tests=tests, excluded_values=tuple(nodes))
            for allowed in names:
                both = intersect(keys, allowed) if allowed.values is None else None
                if isinstance(both, String) and (terminal := self.strings.terminal(both, notes, level.keys)):
                    free.append((terminal, self._value(node, level)))
        # Report a property only if its own schema is unsatisfiable, not if one branch of a union rules it out.
        paths = {name: n[0].path for name, n in nodes.items() if len(n) == 1 and isinstance(n[0], Subschema)}
        return ObjectPlan(shape.path, level, members, shape.required, free, shape.low, shape.high, notes, paths)

    def _key_classes(self, shape: Object, notes: list[Note]) -> list[tuple[tuple[StringCondition, ...], Node]]:
        """Undeclared keys, split by the patterns that they match, with what each class asks of its values."""
        patterns = list(dict.fromkeys(pattern for rule in shape.rules for pattern in rule.patterns))
        is_crossed = len(patterns) <= _MAX_CROSSED_PATTERNS
        sizes = range(len(patterns) + 1 if is_crossed else 2)
        classes = []
        for matched in (subset for size in sizes for subset in itertools.combinations(patterns, size)):
            self._expander.spend(len(shape.rules), shape.path)
            node = ANY
            for rule in shape.rules:
                if any(pattern in matched for pattern in rule.patterns) != rule.is_fallback:
                    node = join(node, rule.node)
            if self._expander.shapes(node):
                tested = patterns if is_crossed or not matched else matched
                classes.append((tuple(StringCondition("pattern", p, p in matched) for p in tested), node))
        if classes and not is_crossed:
            notes.append(Note(shape.path, "patternProperties"))
        return classes

    def _array(self, shape: Array) -> ArrayPlan:
        notes = list(shape.unenforced)
        plan = ArrayPlan([*map(self._value, shape.prefix)], self._value(shape.rest), shape.low, shape.high, notes)
        contains = [c for c in shape.contains if c.low or c.high < math.inf]
        if contains and not shape.prefix:
            node, low, high = contains.pop(0)
            plan.contains = ContainsPlan(self._value(join(shape.rest, node)), low, high)
            if high < math.inf:
                plan.rest = self._value(join(shape.rest, negate(node, Note(shape.path, "maxContains"))))
        if contains:
            notes.append(Note(shape.path, "contains"))
        if shape.is_unique and shape.high > 1:
            items = None if shape.prefix or plan.contains else self._listed_items(shape.rest)
            if items is None:
                notes.append(Note(shape.path, "uniqueItems"))
            else:
                plan = replace(plan, distinct=items, high=min(shape.high, len(items)))
        return plan

    def _listed_items(self, node: Node) -> list[str] | None:
        """A terminal for each value of the node, if they are scalars and few enough to track."""
        items: dict[object, str] = {}
        for shape in self._final_shapes(node):
            values = None if shape.unenforced else _few_values(shape, self._nested)
            if values is None:
                return None
            items |= values
        return list(items.values()) if len(items) <= NUM_STATE_BITS else None


def _has(shape: String, text: str) -> bool:
    return shape.admits(text) if shape.values is None else text in shape.values


def _few_values(shape: Shape, level: Level) -> dict[object, str] | None:
    if isinstance(shape, Word):
        return {(shape.text,): level.word(shape.text)}
    if isinstance(shape, Number) and shape.step and not shape.step % 1 and shape.low and shape.high:
        first, last = math.floor(shape.low.value), math.ceil(shape.high.value)
        if last - first <= NUM_STATE_BITS + 1:
            both = intersect(shape, Number(values=tuple(range(first, last + 1))))
            return _few_values(both, level) if both else {}
    if isinstance(shape, String) and shape.values is not None:
        return {value: one_of([value], level.strings) for value in shape.values}
    if isinstance(shape, Number) and shape.values is not None:
        return {value: text for value in shape.values if (text := listed_numbers((value,), shape))}
    return None


def _mark_possible(values: list[Value]) -> None:
    """A value is possible if it has a finite instance: `{"next": itself}`, required, has none."""
    users: dict[Value, list[tuple[Value, ObjectPlan | ArrayPlan]]] = {}
    work = []
    for value in values:
        value.is_possible = bool(value.scalars)
        for container in value.containers:
            work.append((value, container))
            for child in set(container.children()):
                users.setdefault(child, []).append((value, container))
    while work:
        changed = []
        for value, container in reversed(work):
            if not value.is_possible and container.is_possible():
                value.is_possible = True
                changed.append(value)
        work = list(dict.fromkeys(user for value in changed for user in users.get(value, ())))


def _reachable(root: Value) -> list[Value]:
    values, seen = [root], {root}
    for value in values:
        value.containers = [container for container in value.containers if container.is_possible()]
        for container in value.containers:
            container.prune()
            for child in container.children():
                if child.is_possible and child not in seen:
                    seen.add(child)
                    values.append(child)
    return values
