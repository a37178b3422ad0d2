"""Writes a turn's grammar as one regular expression, and has Outlines index it."""

import json
import secrets
from collections.abc import Sequence

from decoding.constraints.constraint import Constraint, GrammarError, GrammarLimitError
from decoding.constraints.outlines_engine.build_index import CAPS, build_index
from decoding.constraints.outlines_engine.matcher import load_matcher
from decoding.constraints.outlines_engine.schema_regex import escape
from decoding.constraints.schema import Schema
from decoding.constraints.schema.notation import JSON, Notation
from decoding.constraints.spec import ConstraintSpec
from decoding.constraints.worker import Worker, run_on
from decoding.constraints.writer import Phrases
from decoding.vocabulary import Vocabulary


class OutlinesWriter:
    """The expression is in verbose mode, where spaces only separate. A control token is spelled NUL, id, `;`."""

    def __init__(self, vocabulary: Vocabulary, worker: Worker | None = None) -> None:
        self.vocabulary = vocabulary
        self._worker = worker
        # Each text, with the placeholder that stands for it. The worker reads them, as that too can hang.
        self._patterns: dict[str, str] = {}
        self._schemas: dict[str, str] = {}
        self._spellings = dict.fromkeys(vocabulary.end_ids, "\0end;")

    def literal(self, text: str) -> str:
        return f"(?:{escape(text)})"

    def token(self, token_id: int) -> str:
        return self.literal(self._spellings.setdefault(token_id, f"\0{token_id};"))

    def group(self, expression: str) -> str:
        return f"(?:{expression})"

    def text_without(self, tags: Sequence[str], bad_starts: Phrases = ()) -> str:
        tag, *others = tags
        assert not others and not bad_starts, "only for call formats that are `is_plain_json`"
        # A tag's first character occurs only once in it. So split the text there, and let no piece spell the tag.
        first, piece = escape(tag[0]), ""
        for char in map(escape, reversed(tag[1:])):
            piece = rf"(?:[^\x00{first}{char}][^\x00{first}]*{f'|{char}{piece}' if piece else ''})?"
        return rf"(?:[^\x00{first}]*(?:{first}{piece})*)"

    def text_through(self, ends: Sequence[str], tags: Sequence[str], bad_starts: Phrases = ()) -> str:
        return self.group(self.text_without(tags, bad_starts) + self.literal(ends[0]))

    def lexeme(self, phrases: Phrases) -> str:
        return " ".join(map(self.choice, phrases))

    def regex(self, pattern: str) -> str:
        return self._patterns.setdefault(pattern, secrets.token_hex(16))

    def choice(self, texts: Sequence[str]) -> str:
        return self.group("|".join(map(escape, texts)))

    def value(self, schema: Schema, notation: Notation = JSON) -> str:
        assert notation == JSON, "only for call formats that are `is_plain_json`"
        return self._schemas.setdefault(json.dumps(schema.document), secrets.token_hex(16))

    def context_free(self, grammar: str) -> str:
        raise GrammarError("Outlines cannot enforce a context-free grammar; the llguidance engine can")

    def enforces(self, schema: Schema) -> bool:
        return False  # Outlines skips the keywords that it does not know, and does not say which

    def spec(self, start: str, has_costly_schema: bool = False) -> ConstraintSpec:
        # The index keeps only the first alternative that matches. With the end spelled out, none begins another.
        regex = f"(?x){self.group(start)}{self.token(min(self.vocabulary.end_ids))}"
        tokens = self._token_ids(), self.vocabulary.grammar_tokenizer.vocab_size
        try:
            source = run_on(self._worker, CAPS, build_index, regex, self._patterns, self._schemas, *tokens)
        except GrammarLimitError as error:
            raise GrammarLimitError(f"under Outlines, {error}; the llguidance engine can do more") from None
        return ConstraintSpec.of("outlines", source)

    def compile(self, start: str) -> Constraint:
        return load_matcher(self.spec(start).source, self.vocabulary)

    def _token_ids(self) -> dict[bytes, list[int]]:
        token_ids: dict[bytes, list[int]] = {}
        control_ids = set(self.vocabulary.control_ids.values())
        for token_id, text in enumerate(self.vocabulary.token_bytes):
            if token_id in self._spellings:
                token_ids.setdefault(self._spellings[token_id].encode(), []).append(token_id)
            elif text and b"\0" not in text and token_id not in control_ids:
                token_ids.setdefault(text, []).append(token_id)
        return token_ids
