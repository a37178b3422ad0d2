"""The default mask engine: llguidance, which builds each mask when it is asked for."""

from collections.abc import Sequence

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from decoding.constraints import lark
from decoding.constraints.constraint import GrammarError
from decoding.constraints.lark import LarkBuilder
from decoding.constraints.matcher import Matcher
from decoding.constraints.schema import Schema
from decoding.constraints.schema.notation import JSON, Notation
from decoding.vocabulary import Vocabulary

_ANY_TEXT = "/(?s:.*)/"


class GuidanceWriter:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._builder = LarkBuilder()

    def literal(self, text: str) -> str:
        return lark.literal(text)

    def token(self, token_id: int) -> str:
        return lark.token(token_id)

    def group(self, expression: str) -> str:
        return self._builder.rule(expression)

    def text_without(self, tags: Sequence[str], bad_starts: Sequence[str] = ()) -> str:
        return self._text(f"/(?s:.+)/ & ~({_ANY_TEXT} {_one_of(tags)} {_ANY_TEXT})", bad_starts) + "?"

    def text_through(self, tags: Sequence[str], bad_starts: Sequence[str] = ()) -> str:
        return self._builder.rule(self._text(f"{_ANY_TEXT} {_one_of(tags)}", bad_starts), "[lazy]")

    def _text(self, body: str, bad_starts: Sequence[str]) -> str:
        return self._builder.terminal(f"({body}) & ~({_one_of(bad_starts)} {_ANY_TEXT})" if bad_starts else body)

    def regex(self, pattern: str) -> str:
        return f"/{regex_to_lark(pattern, 'dw')}/"

    def value(self, schema: Schema, notation: Notation = JSON) -> str:
        return schema.add_to(self._builder, notation)

    def context_free(self, grammar: str) -> str:
        text = as_lark(grammar)
        Matcher.compile(text, self._vocabulary)  # alone first, so that an error has the user's line numbers
        return self._builder.rule(f"%lark {{\n{text}\n}}")

    def enforces(self, schema: Schema) -> bool:
        return not schema.needs_check

    def compile(self, start: str) -> Matcher:
        return Matcher.compile(self._builder.build(start), self._vocabulary)


def as_lark(grammar: str) -> str:
    try:
        return any_to_lark(grammar)
    except Exception as error:  # the converter raises plain Exception
        raise GrammarError(f"neither GBNF nor Lark with a 'start' rule: {error}") from None


def _one_of(texts: Sequence[str]) -> str:
    return f"({' | '.join(map(lark.literal, texts))})"
