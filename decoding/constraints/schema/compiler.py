"""A schema, ready to mask with and to check against."""

from collections.abc import Iterable
from typing import Any

from decoding.constraints.lark import LarkBuilder
from decoding.constraints.schema import limits
from decoding.constraints.schema.check import check
from decoding.constraints.schema.document import Document
from decoding.constraints.schema.errors import SchemaError, SchemaLimitError, Violation
from decoding.constraints.schema.grammar.fragment import Fragment
from decoding.constraints.schema.grammar.plan import ObjectPlan, Planner
from decoding.constraints.schema.grammar.rules import RuleWriter, TooWideError
from decoding.constraints.schema.memo import memo_scope
from decoding.constraints.schema.notation import JSON, Notation
from decoding.constraints.schema.probe import compile_error

# Below these, a grammar is far from llguidance's limits, and a trial compilation would only double the cost.
_SMALL_NUM_RULES = 2_000
_SMALL_NUM_BYTES = 200_000
_SMALL_NUM_PROBES = 8


class Schema:
    """Immutable once built, so threads can share it.

    `arguments` takes the schema as a tool's parameters, which are an object.
    `ordered` keeps keys in schema order. `closed` keeps invented keys out of objects that declare properties.
    `notations` are those that the mask will be needed in.
    `max_steps` bounds the work for each: past it, SchemaLimitError. It never changes a result.
    `rereads` lists what was not valid JSON Schema, and how it was read.
    """

    @memo_scope()
    def __init__(
        self,
        document: dict[str, Any] | bool,
        *,
        arguments: bool = False,
        ordered: bool = False,
        closed: bool = True,
        notations: Iterable[Notation] = (JSON,),
        max_steps: int = limits.MAX_STEPS,
    ) -> None:
        self._document = Document.load(document, is_parameters=arguments)
        self.rereads = self._document.rereads
        self._arguments = arguments
        self._max_steps = max_steps
        self._rules: dict[Notation, tuple[Fragment, str]] = {}
        for notation in notations:
            try:
                self._compile(notation, ordered, closed, limits.MAX_UNION_WEIGHT)
            except TooWideError:
                self._compile(notation, ordered, closed, limits.RETRY_UNION_WEIGHT)

    def _compile(self, notation: Notation, ordered: bool, closed: bool, max_weight: int) -> None:
        planner = Planner(self._document, notation, closed=closed, max_weight=max_weight, max_steps=self._max_steps)
        values = planner.plan(arguments=self._arguments)
        containers = [container for value in values for container in value.containers]
        notes = [note for value in values for note in value.notes]
        notes += [note for container in containers for note in container.notes]
        self.is_satisfiable = values[0].is_possible
        if self.is_satisfiable:
            fragment = Fragment()
            writer = RuleWriter(fragment, notation.nested, ordered=ordered)
            self._rules[notation] = fragment, writer.write(values)
            _verify_grammar(*self._rules[notation], len(planner.strings.probed))
            notes += writer.notes
        self.notes = list(dict.fromkeys(notes))
        # The mask is wider than the schema, so a value must be held until it is checked.
        self.needs_check = any(note.kind == "checked" for note in notes)
        # Some object takes keys of the model's choosing. No mask can keep those from repeating.
        self.has_free_keys = any(isinstance(plan, ObjectPlan) and plan.free for plan in containers)

    @property
    def document(self) -> dict[str, Any] | bool:
        """The schema as the check reads it: no `$schema`, rereads applied, `nullable` restated. Not to be changed."""
        return self._document.root

    @property
    def graph(self) -> Document:
        """The subschemas, with their references resolved. Not to be changed."""
        return self._document

    @property
    def keywords(self) -> set[tuple[str, str]]:
        """The path and name of each keyword that constrains a value."""
        return {(subschema.path, name) for subschema in self._document.subschemas for name in subschema.keywords}

    def add_to(self, builder: LarkBuilder, notation: Notation = JSON) -> str:
        """Add the rules, and return an expression for one value."""
        if not self.is_satisfiable:
            raise SchemaError("no value satisfies the schema")
        fragment, start = self._rules[notation]
        return fragment.add_to(builder, start)

    def check(self, text: bytes) -> Violation | None:
        violation = check(self._document, text)
        if violation is None and self._arguments and not text.lstrip().startswith(b"{"):
            return Violation((), "type", "a tool's arguments must be an object", (0, len(text)))
        return violation


def _verify_grammar(fragment: Fragment, start: str, num_probes: int) -> None:
    """Refuse a grammar that would fail, or crash, when it is compiled together with other tools'."""
    num_names, num_bytes = fragment.num_names, fragment.num_bytes
    if num_names > limits.MAX_RULES:
        raise SchemaLimitError(f"the schema's grammar has more than {limits.MAX_RULES:,} rules")
    if num_bytes > limits.MAX_GRAMMAR_BYTES:
        raise SchemaLimitError(f"the schema's grammar is larger than {limits.MAX_GRAMMAR_BYTES:,} bytes")
    if num_names > limits.MAX_RULE_DEPTH and fragment.depth(start) > limits.MAX_RULE_DEPTH:
        raise SchemaLimitError(f"the schema's references chain more than {limits.MAX_RULE_DEPTH} rules deep")
    if num_names > _SMALL_NUM_RULES or num_bytes > _SMALL_NUM_BYTES or num_probes > _SMALL_NUM_PROBES:
        builder = LarkBuilder()
        if error := compile_error(builder.build(fragment.add_to(builder, start))):
            raise SchemaLimitError(f"the schema is too complex for the mask engine: {error[:200]}")
