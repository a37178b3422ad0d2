"""Writes a turn's grammar in Lark, for llguidance."""

from collections.abc import Sequence

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from decoding.constraints import lark
from decoding.constraints.constraint import GrammarError
from decoding.constraints.lark import LarkBuilder
from decoding.constraints.llguidance_engine.matcher import Matcher
from decoding.constraints.schema import Schema
from decoding.constraints.schema.notation import JSON, Notation
from decoding.constraints.spec import ConstraintSpec
from decoding.vocabulary import Vocabulary

_ANY_TEXT = "/(?s:.*)/"


class GuidanceWriter:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._builder = LarkBuilder()

    def literal(self, text: str) -> str:
        return lark.literal(text)

    def token(self, token_id: int) -> str:
        return lark.token(token_id)

    def group(self, expression: str) -> str:
        return self._builder.rule(expression)

    def text_without(self, tags: Sequence[str], bad_starts: Sequence[str] = ()) -> str:
        return self._text(_untagged(tags), bad_starts)

    def text_through(self, ends: Sequence[str], tags: Sequence[str], bad_starts: Sequence[str] = ()) -> str:
        return self._text(f"{_untagged(tags)} {_one_of(ends)}", bad_starts)

    def _text(self, body: str, bad_starts: Sequence[str]) -> str:
        return self._builder.terminal(f"({body}) & ~({_one_of(bad_starts)} {_ANY_TEXT})" if bad_starts else body)

    def regex(self, pattern: str) -> str:
        return f"/{regex_to_lark(pattern, 'dw')}/"

    def value(self, schema: Schema, notation: Notation = JSON) -> str:
        return schema.add_to(self._builder, notation)

    def context_free(self, grammar: str) -> str:
        text = as_lark(grammar)
        Matcher.compile(text, self.vocabulary)  # alone first, so that an error has the user's line numbers
        return self._builder.rule(f"%lark {{\n{text}\n}}")

    def enforces(self, schema: Schema) -> bool:
        return not schema.needs_check

    def spec(self, start: str) -> ConstraintSpec:
        return ConstraintSpec.of("llguidance", self._builder.build(start).encode())

    def compile(self, start: str) -> Matcher:
        return Matcher.compile(self._builder.build(start), self.vocabulary)


def as_lark(grammar: str) -> str:
    try:
        return any_to_lark(grammar)
    except Exception as error:  # the converter raises plain Exception
        raise GrammarError(f"neither GBNF nor Lark with a 'start' rule: {error}") from None


def _one_of(texts: Sequence[str]) -> str:
    return f"({' | '.join(map(lark.literal, texts))})"


def _untagged(tags: Sequence[str]) -> str:
    """Text that holds none of the tags: it is split at each tag's first character, and no piece may spell a tag.

    In this form (a plain repetition, no lazy lexeme) llguidance can allow whole precomputed slices of the
    vocabulary at once, which makes a mask 15 times as fast.
    """
    firsts = {tag[0] for tag in tags}
    assert firsts.isdisjoint("".join(tag[1:] for tag in tags)), "no tag may begin within another"
    plain = "/[^" + "".join(rf"\x{{{ord(char):x}}}" for char in sorted(firsts)) + "]*/"
    return f"{plain} (({_one_of(sorted(firsts))} {plain}) & ~({_one_of(tags)} {plain}))*"
