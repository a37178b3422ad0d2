"""Writes a turn's grammar in Lark, for llguidance."""

from collections.abc import Sequence

from llguidance import regex_to_lark

from decoding.constraints import lark
from decoding.constraints.constraint import Constraint, GrammarError, GrammarLimitError
from decoding.constraints.cost import Cost, choice_cost, regex_cost, text_cost
from decoding.constraints.lark import LarkBuilder
from decoding.constraints.llguidance_engine import trial
from decoding.constraints.llguidance_engine.costly_matcher import costly_matcher
from decoding.constraints.llguidance_engine.matcher import Matcher
from decoding.constraints.schema import Schema
from decoding.constraints.schema.notation import JSON, Notation
from decoding.constraints.spec import ConstraintSpec
from decoding.constraints.worker import Worker, run_on
from decoding.constraints.writer import Phrases
from decoding.vocabulary import Vocabulary

MAX_GRAMMAR_BYTES = 8_000_000
_ANY_TEXT = "/(?s:.*)/"


class GuidanceWriter:
    def __init__(self, vocabulary: Vocabulary, worker: Worker | None = None) -> None:
        self.vocabulary = vocabulary
        self._worker = worker
        self._builder = LarkBuilder()
        self._is_costly = False

    def literal(self, text: str) -> str:
        return lark.literal(text)

    def token(self, token_id: int) -> str:
        return lark.token(token_id)

    def group(self, expression: str) -> str:
        return self._builder.rule(expression)

    def text_without(self, tags: Sequence[str], bad_starts: Phrases = ()) -> str:
        return self._text(_untagged(tags), bad_starts)

    def text_through(self, ends: Sequence[str], tags: Sequence[str], bad_starts: Phrases = ()) -> str:
        return self._text(f"{_untagged(tags)} {_one_of(ends)}", bad_starts)

    def _text(self, body: str, bad_starts: Phrases) -> str:
        return self._builder.terminal(f"({body}) & ~({_phrases(bad_starts)} {_ANY_TEXT})" if bad_starts else body)

    def lexeme(self, phrases: Phrases) -> str:
        return self._builder.terminal(_phrases(phrases))

    def regex(self, pattern: str) -> str:
        if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # regex_to_lark would drop it
            raise GrammarError("the regex ends in a lone backslash")
        return self._terminal(f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""', regex_cost(pattern))

    def choice(self, texts: Sequence[str]) -> str:
        # One terminal: as a rule, each text would be a parser item, and a row holds only 2,000 of those.
        return self._terminal(_one_of(texts), choice_cost(map(text_cost, texts)))

    def _terminal(self, body: str, cost: Cost) -> str:
        if not cost.is_cheap:
            run_on(self._worker, trial.CAPS, trial.try_lark, f"start: T\nT: {body}")
            self._is_costly = True
        return self._builder.terminal(body)

    def value(self, schema: Schema, notation: Notation = JSON) -> str:
        return schema.add_to(self._builder, notation)

    def context_free(self, grammar: str) -> str:
        num_tokens = self.vocabulary.grammar_tokenizer.vocab_size
        text = run_on(self._worker, trial.CAPS, trial.try_grammar, grammar, num_tokens)
        self._is_costly = True
        return self._builder.rule(f"%lark {{\n{text}\n}}")

    def enforces(self, schema: Schema) -> bool:
        return not schema.needs_check

    def spec(self, start: str, has_costly_schema: bool = False) -> ConstraintSpec:
        if len(source := self._builder.build(start).encode()) > MAX_GRAMMAR_BYTES:
            raise GrammarLimitError(f"its grammar is larger than {MAX_GRAMMAR_BYTES:,} bytes")
        return ConstraintSpec.of("llguidance", source, self._is_costly or has_costly_schema)

    def compile(self, start: str) -> Constraint:
        return (costly_matcher if self._is_costly else Matcher.compile)(self._builder.build(start), self.vocabulary)


def _one_of(texts: Sequence[str]) -> str:
    return f"({' | '.join(map(lark.literal, texts))})"


def _phrases(phrases: Phrases) -> str:
    return " ".join(map(_one_of, phrases))


def _untagged(tags: Sequence[str]) -> str:
    """Text that holds none of the tags: it is split at each tag's first character, and no piece may spell a tag.

    In this form (a plain repetition, no lazy lexeme) llguidance can allow whole precomputed slices of the
    vocabulary at once, which makes a mask 15 times as fast.
    """
    firsts = {tag[0] for tag in tags}
    assert firsts.isdisjoint("".join(tag[1:] for tag in tags)), "no tag may begin within another"
    plain = "/[^" + "".join(rf"\x{{{ord(char):x}}}" for char in sorted(firsts)) + "]*/"
    return f"{plain} (({_one_of(sorted(firsts))} {plain}) & ~({_one_of(tags)} {plain}))*"
