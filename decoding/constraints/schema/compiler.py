"""A schema, ready to mask with and to check against."""

from typing import Any

from decoding.constraints.lark import LarkBuilder
from decoding.constraints.schema import limits
from decoding.constraints.schema.check import check
from decoding.constraints.schema.document import Document
from decoding.constraints.schema.plan import ObjectPlan, Planner
from decoding.constraints.schema.probe import compile_error
from decoding.constraints.schema.reports import SchemaError, Violation
from decoding.constraints.schema.rules import RuleWriter

# Below these, a grammar is far from llguidance's limits, and a trial would only double the cost.
_SMALL_NUM_RULES = 250
_SMALL_NUM_BYTES = 100_000
_SMALL_NUM_PROBES = 8


class Schema:
    """Immutable once built, so threads can share it.

    `arguments` takes the schema as a tool's parameters: an object, and `{}` if it declares nothing.
    `ordered` keeps keys in schema order. `closed` keeps invented keys out of objects that declare properties.
    """

    def __init__(
        self, document: dict[str, Any] | bool, *, arguments: bool = False, ordered: bool = False, closed: bool = True
    ) -> None:
        loaded = Document.load(document)
        planner = Planner(loaded, closed=closed)
        self._validator = loaded.validator
        self._values = planner.plan(arguments=arguments)
        self._arguments = arguments
        self._ordered = ordered
        containers = [container for value in self._values for container in value.containers]
        notes = [note for value in self._values for note in value.notes]
        notes += [note for container in containers for note in container.notes]
        self.is_satisfiable = self._values[0].is_possible
        if self.is_satisfiable:
            builder = LarkBuilder()
            writer = RuleWriter(builder, ordered=ordered)
            _try_out(builder, writer.write(self._values), len(planner.strings.probed))
            notes += writer.notes
        self.notes = list(dict.fromkeys(notes))
        # The mask is wider than the schema, so a value must be held until it is checked.
        self.needs_check = any(note.kind == "checked" for note in notes)
        # Some object takes keys of the model's choosing. No mask can keep those from repeating.
        self.has_free_keys = any(isinstance(plan, ObjectPlan) and plan.free for plan in containers)

    def add_to(self, builder: LarkBuilder) -> str:
        """Add the rules, and return an expression for one JSON value."""
        if not self.is_satisfiable:
            raise SchemaError("no value satisfies the schema")
        return RuleWriter(builder, ordered=self._ordered).write(self._values)

    def check(self, text: bytes) -> Violation | None:
        violation = check(self._validator, text)
        if violation is None and self._arguments and not text.lstrip().startswith(b"{"):
            return Violation((), "type", "a tool's arguments must be an object", (0, len(text)))
        return violation


def _try_out(builder: LarkBuilder, start: str, num_probes: int) -> None:
    """Refuse a grammar that would fail, or crash, when it is compiled together with other tools'."""
    grammar = builder.build(start)
    if builder.num_rules < _SMALL_NUM_RULES and len(grammar) < _SMALL_NUM_BYTES and num_probes < _SMALL_NUM_PROBES:
        return
    if builder.num_rules > limits.MAX_RULES or len(grammar) > limits.MAX_GRAMMAR_BYTES:
        raise SchemaError(
            f"the schema's grammar has more than {limits.MAX_RULES:,} rules or {limits.MAX_GRAMMAR_BYTES:,} bytes"
        )
    if builder.depth(start) > limits.MAX_RULE_DEPTH:
        raise SchemaError(f"the schema's references chain more than {limits.MAX_RULE_DEPTH} rules deep")
    if error := compile_error(grammar):
        raise SchemaError(f"the schema is too complex for the mask engine: {error[:200]}")
