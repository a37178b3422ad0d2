"""What a turn's grammar needs of a mask engine."""

from collections.abc import Sequence
from typing import Protocol

from decoding.constraints.constraint import Constraint
from decoding.constraints.schema import Schema
from decoding.constraints.schema.notation import JSON, Notation
from decoding.constraints.spec import ConstraintSpec
from decoding.constraints.worker import Worker
from decoding.vocabulary import Vocabulary

# The texts that take one option from each of these parts, in order.
Phrases = Sequence[Sequence[str]]


class GrammarWriter(Protocol):
    """Writes one grammar. Expressions combine with spaces, parentheses, `|`, `?`, `*` and `+`."""

    vocabulary: Vocabulary

    def literal(self, text: str) -> str: ...

    def token(self, token_id: int) -> str: ...

    def group(self, expression: str) -> str:
        """The same as parentheses, but written only once however often it is used."""

    def text_without(self, tags: Sequence[str], bad_starts: Phrases = ()) -> str:
        """Free text, maybe none, that spells none of the tags and begins with none of `bad_starts`."""

    def text_through(self, ends: Sequence[str], tags: Sequence[str], bad_starts: Phrases = ()) -> str:
        """Free text up to and including the first of the tags that it spells, which must be one of `ends`."""

    def lexeme(self, phrases: Phrases) -> str:
        """Matched whole, so that free text with the same opening stays possible up to the last byte."""

    def regex(self, pattern: str) -> str: ...

    def choice(self, texts: Sequence[str]) -> str: ...

    def value(self, schema: Schema, notation: Notation = JSON) -> str: ...

    def context_free(self, grammar: str) -> str:
        """A user's grammar, in GBNF or Lark."""

    def enforces(self, schema: Schema) -> bool:
        """Whether the mask alone keeps a value valid, so that it may be sent before it is checked."""

    def spec(self, start: str, has_costly_schema: bool = False) -> ConstraintSpec:
        """The finished grammar, for `MatcherCache`."""

    def compile(self, start: str) -> Constraint:
        """The finished grammar's matcher, past every cache."""


class WriterFactory(Protocol):
    def __call__(self, worker: Worker | None = None) -> GrammarWriter:
        """The worker takes what is not plainly cheap. Without one, each such job gets a worker of its own."""
