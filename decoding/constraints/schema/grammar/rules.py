"""Writes a plan as Lark rules.

Every alternative splits JSON into the same lexemes: a bracket, a separator, a scalar, or a key with its colon.
So no lexeme is a proper prefix of another that is open at the same point, except among numbers, where the
greedy lexer is right. What an object or an array has seen so far is kept in its rules' 64-bit parameter.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from decoding.constraints.schema import limits
from decoding.constraints.schema.errors import Note, SchemaLimitError
from decoding.constraints.schema.grammar.fragment import Fragment
from decoding.constraints.schema.grammar.plan import NUM_STATE_BITS, ArrayPlan, ContainsPlan, ObjectPlan, Value
from decoding.constraints.schema.grammar.strings import one_of
from decoding.constraints.schema.notation import Level, spellings

_TRUE, _FALSE = "true", "not(true)"


class TooWideError(SchemaLimitError):
    """The parser would hold more items at one point than llguidance allows."""


def _all(*conditions: str) -> str:
    return _fold("and", conditions, _TRUE, _FALSE)


def _any(*conditions: str) -> str:
    return _fold("or", conditions, _FALSE, _TRUE)


def _not(condition: str) -> str:
    return {_TRUE: _FALSE, _FALSE: _TRUE}.get(condition, f"not({condition})")


def _fold(operator: str, conditions: tuple[str, ...], neutral: str, decisive: str) -> str:
    if decisive in conditions:
        return decisive
    first, *others = [condition for condition in conditions if condition != neutral] or [neutral]
    for other in others:
        first = f"{operator}({first}, {other})"
    return first


@dataclass(frozen=True)
class _Bits:
    """A slice of the parameter: flags, or a counter that stops at its largest value."""

    start: int
    size: int

    def __str__(self) -> str:
        return f"[{self.start}:{self.start + self.size}]"

    def then(self, size: int) -> "_Bits":
        return _Bits(self.start + self.size, size)

    def all_set(self) -> str:
        return f"is_ones({self})" if self.size else _TRUE

    def below(self, count: float) -> str:
        return _FALSE if count <= 0 else _TRUE if count > limits.MAX_COUNT else f"lt({self}, {int(count)})"

    def incremented(self) -> str:
        return f"incr({self})" if self.size else "_"


def _counter_size(*counts: float) -> int:
    return max((int(count).bit_length() for count in counts if 0 < count <= limits.MAX_COUNT), default=0)


@dataclass(frozen=True)
class _Layout:
    """How an object's keys share the parameter when they may come in any order."""

    flagged: list[str]  # Required keys with a flag each.
    queued: list[str]  # Required keys for which no bit is left. They keep the schema's order among themselves.
    optional: list[str]  # Optional keys with a flag each.
    untracked: list[str]  # Optional keys for which no bit is left. Only the check sees them repeat.
    num_extra: tuple[int, float]  # The fewest and the most keys beyond the required ones.

    @classmethod
    def of(cls, plan: ObjectPlan) -> "_Layout":
        required = [name for name in plan.members if name in plan.required]
        optional = [name for name in plan.members if name not in plan.required]
        most = plan.high - len(required)
        num_extra = max(plan.low - len(required), 0), most if plan.free or most < len(optional) else math.inf
        room = NUM_STATE_BITS - _counter_size(*num_extra)
        num_flagged = len(required) if len(required) <= room else room - _counter_size(len(required))
        room = max(room - len(required), 0)
        return cls(required[:num_flagged], required[num_flagged:], optional[:room], optional[room:], num_extra)

    @property
    def is_counted(self) -> bool:
        return self.num_extra != (0, math.inf)


class RuleWriter:
    def __init__(self, fragment: Fragment, nested: Level, *, ordered: bool) -> None:
        self._nested = nested
        self.notes: list[Note] = []
        self._fragment = fragment
        self._ordered = ordered
        self._names: dict[Value, str] = {}

    def write(self, values: list[Value]) -> str:
        """Adds the rules, and returns the name for the first value."""
        for value in values:
            is_single = len(value.scalars) == 1 and not value.containers
            self._names[value] = self._scalar(value.scalars[0], value.end) if is_single else self._fragment.reserve()
        for value in values:
            if len(value.scalars) != 1 or value.containers:
                self._fragment.define(self._names[value], " | ".join(self._alternatives(value)))
        return self._names[values[0]]

    def _scalar(self, body: str, end: str) -> str:
        if not body.startswith("%json"):
            return self._fragment.terminal(body)
        name = self._fragment.reserve()
        self._fragment.define(name, body)
        return self._ended(name, end)

    def _ended(self, expression: str, end: str) -> str:
        if not end:
            return expression
        name = self._fragment.reserve()
        self._fragment.define(name, f"({expression}) {end}")
        return name

    def _alternatives(self, value: Value) -> list[str]:
        objects = [plan for plan in value.containers if isinstance(plan, ObjectPlan)]
        # The parser holds an item for each key that may come next. Schema order leaves fewer of them.
        spare = limits.MAX_ROW_WIDTH - len(value.scalars) - 2 * len(value.containers)
        is_crowded = sum(min(len(plan.members), NUM_STATE_BITS + self._num_groups(plan)) for plan in objects) > spare
        fits_in_order = sum(map(_max_open_keys, objects)) <= spare
        if spare < 0 or (is_crowded and not fits_in_order):
            message = f"more than {limits.MAX_ROW_WIDTH:,} alternatives or keys are open at one point"
            raise TooWideError(message, objects[0].path if objects else "")
        in_order = fits_in_order and (self._ordered or is_crowded)
        containers = [
            self._object(plan, in_order) if isinstance(plan, ObjectPlan) else self._array(plan)
            for plan in value.containers
        ]
        return [*(self._scalar(s, value.end) for s in value.scalars), *(self._ended(c, value.end) for c in containers)]

    def _num_groups(self, plan: ObjectPlan) -> int:
        return len({self._names[value] for value in plan.members.values()})

    def _define(self, name: str, options: list[tuple[str, str]]) -> None:
        """A rule with a parameter, from its alternatives and their conditions."""
        options = [(body, condition) for body, condition in options if condition != _FALSE]
        if len(options) == 1 and options[0][1] == _TRUE:
            # llguidance inlines a rule with one plain alternative, and loses the caller's change of state.
            options = [(options[0][0], "ge(_, 0)")]
        texts = [f"{body} %if {condition}" for body, condition in options]
        self._fragment.define(name, " | ".join(texts), "::_")

    def _list(
        self,
        plan: ObjectPlan | ArrayPlan,
        entries: Callable[[str], list[tuple[str, str]]],
        more: str,
        done: str,
        may_be_empty: bool,
    ) -> str:
        """Entries between brackets. `entries` is given the rule that each must go on to, with the new state."""
        level = plan.level if isinstance(plan, ObjectPlan) else self._nested
        opening, closing = level.braces if isinstance(plan, ObjectPlan) else level.brackets
        entry, after = self._fragment.reserve(), self._fragment.reserve()
        self._define(entry, entries(after))
        self._define(after, [(f"{level.comma} {entry}::_", more), (closing, done)])
        return f"{opening} {entry}::0" + (f" | {opening} {closing}" if may_be_empty else "")

    def _member(self, plan: ObjectPlan, name: str) -> str:
        keys = spellings(name, plan.level.keys)
        key = keys[0] if len(keys) == 1 else self._fragment.terminal(" | ".join(keys))
        return f"{key} {self._names[plan.members[name]]}"

    def _free_members(self, plan: ObjectPlan) -> list[str]:
        return [f"{self._fragment.terminal(keys)} {self._names[value]}" for keys, value in plan.free]

    def _object(self, plan: ObjectPlan, in_order: bool) -> str:
        if plan.high == 0 or not (plan.members or plan.free):
            return " ".join(plan.level.braces)
        layout = _Layout.of(plan)
        # Skipping ahead in a fixed order could leave too few keys for `minProperties`.
        return self._ordered_object(plan) if in_order and not layout.is_counted else self._free_object(plan, layout)

    def _ordered_object(self, plan: ObjectPlan) -> str:
        """The state is the position of the next key. Undeclared keys come last."""
        members, earliest = [], 0
        for index, name in enumerate(plan.members):
            members.append((self._member(plan, name), index + 1, f"and(ge(_, {earliest}), le(_, {index}))"))
            earliest = index + 1 if name in plan.required else earliest
        end, done = len(plan.members), f"ge(_, {earliest})"
        members += [(member, end, done) for member in self._free_members(plan)]
        return self._list(
            plan,
            lambda after: [(f"{member} {after}::{state}", condition) for member, state, condition in members],
            _TRUE if plan.free else f"lt(_, {end})",
            done,
            not plan.required,
        )

    def _free_object(self, plan: ObjectPlan, layout: _Layout) -> str:
        flags = _Bits(0, len(layout.flagged))
        optional = flags.then(len(layout.optional))
        queue = optional.then(_counter_size(len(layout.queued)))
        count = queue.then(_counter_size(*layout.num_extra))
        has_room = count.below(layout.num_extra[1])
        groups: dict[str, list[str]] = {}
        for name in layout.untracked:
            groups.setdefault(self._names[plan.members[name]], []).append(name)
        repeatable = [f"{self._fragment.terminal(one_of(names, plan.level.keys))} {v}" for v, names in groups.items()]
        repeatable += self._free_members(plan)
        if layout.untracked:
            self.notes.append(Note(plan.path, "properties"))

        def entries(after: str) -> list[tuple[str, str]]:
            counted = after
            if count.size and (layout.optional or repeatable):
                counted = self._fragment.reserve()
                self._define(counted, [(f"{after}::{count.incremented()}", _TRUE)])
            options = []
            for bit, name in enumerate(layout.flagged + layout.optional):
                then, condition = (after, _TRUE) if bit < flags.size else (counted, has_room)
                options.append(
                    (f"{self._member(plan, name)} {then}::set_bit({bit})", _all(f"bit_clear({bit})", condition))
                )
            for index, name in enumerate(layout.queued):
                options.append((f"{self._member(plan, name)} {after}::{queue.incremented()}", f"eq({queue}, {index})"))
            return options + [(f"{member} {counted}::_", has_room) for member in repeatable]

        has_required = _all(flags.all_set(), _not(queue.below(len(layout.queued))))
        more = _any(_not(has_required), _all(has_room, _TRUE if repeatable else _not(optional.all_set())))
        done = _all(has_required, _not(count.below(layout.num_extra[0])))
        return self._list(plan, entries, more, done, not plan.required and not plan.low)

    def _array(self, plan: ArrayPlan) -> str:
        opening, closing = self._nested.brackets
        if plan.high == 0:
            return f"{opening} {closing}"
        if plan.distinct:
            return self._distinct_array(plan, plan.distinct)
        if plan.contains:
            return self._contains_array(plan, plan.contains)
        if not plan.prefix and plan.low <= 1 and plan.high > limits.MAX_COUNT:
            item = self._names[plan.rest]
            items_rule = f"{opening} {item} ({self._nested.comma} {item})* {closing}"
            return items_rule if plan.low else f"{items_rule} | {opening} {closing}"
        count = _Bits(0, _counter_size(len(plan.prefix), plan.low, plan.high))
        items = [(self._names[item], f"eq({count}, {index})") for index, item in enumerate(plan.prefix)]
        if plan.high > len(plan.prefix):
            items.append((self._names[plan.rest], _not(count.below(len(plan.prefix)))))
        return self._list(
            plan,
            lambda after: [(f"{item} {after}::{count.incremented()}", condition) for item, condition in items],
            count.below(plan.high),
            _not(count.below(plan.low)),
            not plan.low,
        )

    def _distinct_array(self, plan: ArrayPlan, items: list[str]) -> str:
        names = [self._fragment.terminal(item) for item in items]
        return self._list(
            plan,
            lambda after: [(f"{name} {after}::set_bit({bit})", f"bit_clear({bit})") for bit, name in enumerate(names)],
            f"bit_count_lt(_, {plan.high})",
            f"bit_count_ge(_, {plan.low})",
            not plan.low,
        )

    def _contains_array(self, plan: ArrayPlan, contains: ContainsPlan) -> str:
        """Keeps two counters: the items that match `contains`, and all items beyond its minimum of matches."""
        fewest, most = plan.low - contains.low, plan.high - contains.low
        hits = _Bits(0, _counter_size(contains.low, contains.high))
        extra = hits.then(_counter_size(fewest, most))
        owes_hit, has_room = hits.below(contains.low), extra.below(most)
        may_hit = _all(_not(owes_hit), has_room, hits.below(contains.high))
        may_miss = has_room if plan.rest.is_possible else _FALSE

        def entries(after: str) -> list[tuple[str, str]]:
            counted, hit = self._fragment.reserve(), self._names[contains.hits]
            self._define(counted, [(f"{after}::{extra.incremented()}", _TRUE)])
            return [
                (f"{hit} {after}::{hits.incremented()}", owes_hit),
                (f"{hit} {counted}::{hits.incremented()}", may_hit),
                (f"{self._names.get(plan.rest)} {counted}::_", may_miss),
            ]

        done = _all(_not(owes_hit), _not(extra.below(fewest)))
        return self._list(plan, entries, _any(owes_hit, may_hit, may_miss), done, not plan.low and not contains.low)


def _max_open_keys(plan: ObjectPlan) -> int:
    """The most keys that can come next, in schema order."""
    longest = run = 1
    for name in plan.members:
        run = 1 if name in plan.required else run + 1
        longest = max(longest, run)
    return longest + len(plan.free)
