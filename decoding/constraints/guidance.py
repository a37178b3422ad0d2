"""The default mask engine: llguidance, which builds each mask when it is asked for."""

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from decoding.constraints import lark
from decoding.constraints.constraint import GrammarError
from decoding.constraints.lark import LarkBuilder
from decoding.constraints.matcher import Matcher
from decoding.constraints.schema import Schema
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

    def text_without(self, tag: str) -> str:
        return self._builder.terminal(f"/(?s:.+)/ & ~({_ANY_TEXT} {lark.literal(tag)} {_ANY_TEXT})") + "?"

    def text_through(self, tag: str) -> str:
        return self._builder.rule(f"{_ANY_TEXT} {lark.literal(tag)}", "[lazy]")

    def regex(self, pattern: str) -> str:
        return f"/{regex_to_lark(pattern, 'dw')}/"

    def json(self, schema: Schema) -> str:
        return schema.add_to(self._builder)

    def context_free(self, grammar: str) -> str:
        try:
            text = any_to_lark(grammar)
        except Exception as error:  # the converter raises plain Exception
            raise GrammarError(f"neither GBNF nor Lark with a 'start' rule: {error}") from None
        Matcher.compile(text, self._vocabulary)  # alone first, so that an error has the user's line numbers
        return self._builder.rule(f"%lark {{\n{text}\n}}")

    def enforces(self, schema: Schema) -> bool:
        return not schema.needs_check

    def compile(self, start: str) -> Matcher:
        return Matcher.compile(self._builder.build(start), self._vocabulary)
