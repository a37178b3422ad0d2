"""Writes a turn's grammar as one regular expression, and has Outlines index it."""

import pickle
import re
import secrets
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from llguidance import regex_to_lark

from decoding.constraints.constraint import GrammarError
from decoding.constraints.outlines_engine import build_index
from decoding.constraints.outlines_engine.matcher import IndexMatcher
from decoding.constraints.schema import Schema
from decoding.constraints.schema.notation import JSON, Notation
from decoding.constraints.spec import ConstraintSpec
from decoding.vocabulary import Vocabulary

MAX_COMPILE_S = 10
_OUTER_ANCHORS = re.compile(r"^\^|(?<!\\)\$$")


class OutlinesWriter:
    """The expression is in verbose mode, where spaces only separate. A control token is spelled NUL, id, `;`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._schemas: dict[str, Any] = {}  # by placeholder; expanded in the worker, as that too can hang
        self._spellings = dict.fromkeys(vocabulary.end_ids, "\0end;")

    def literal(self, text: str) -> str:
        return f"(?:{''.join(map(_escape, text))})"

    def token(self, token_id: int) -> str:
        return self.literal(self._spellings.setdefault(token_id, f"\0{token_id};"))

    def group(self, expression: str) -> str:
        return f"(?:{expression})"

    def text_without(self, tags: Sequence[str], bad_starts: Sequence[str] = ()) -> str:
        tag, *others = tags
        assert not others and not bad_starts, "only for call formats that are `is_plain_json`"
        # A tag's first character occurs only once in it. So split the text there, and let no piece spell the tag.
        first, piece = _escape(tag[0]), ""
        for char in map(_escape, reversed(tag[1:])):
            piece = rf"(?:[^\x00{first}{char}][^\x00{first}]*{f'|{char}{piece}' if piece else ''})?"
        return rf"(?:[^\x00{first}]*(?:{first}{piece})*)"

    def text_through(self, ends: Sequence[str], tags: Sequence[str], bad_starts: Sequence[str] = ()) -> str:
        return self.group(self.text_without(tags, bad_starts) + self.literal(ends[0]))

    def regex(self, pattern: str) -> str:
        try:
            re.compile(pattern)  # unbalanced parentheses would reach into the rest of the grammar
        except re.error as error:
            raise GrammarError(f"invalid regex: {error}") from None
        # As under the other engine, \d and \w are ASCII.
        return f"(?-x:{regex_to_lark(_OUTER_ANCHORS.sub('', pattern), 'dw')})"

    def value(self, schema: Schema, notation: Notation = JSON) -> str:
        assert notation == JSON, "only for call formats that are `is_plain_json`"
        placeholder = secrets.token_hex(16)
        self._schemas[placeholder] = schema.document
        return placeholder

    def context_free(self, grammar: str) -> str:
        raise GrammarError("Outlines cannot enforce a context-free grammar; the llguidance engine can")

    def enforces(self, schema: Schema) -> bool:
        return False  # Outlines skips the keywords that it does not know, and does not say which

    def compile(self, start: str) -> IndexMatcher:
        return IndexMatcher.load(self.spec(start).source, self.vocabulary)

    def spec(self, start: str) -> ConstraintSpec:
        vocabulary = self.vocabulary
        # The index keeps only the first alternative that matches. With the end spelled out, none begins another.
        regex = f"(?x){self.group(start)}{self.token(min(vocabulary.end_ids))}"
        arguments = (regex, self._schemas, self._token_ids(), vocabulary.grammar_tokenizer.vocab_size)
        try:
            run = subprocess.run(
                [sys.executable, "-P", build_index.__file__],
                input=pickle.dumps(arguments),
                capture_output=True,
                timeout=MAX_COMPILE_S,
                check=True,
            )
        except (subprocess.TimeoutExpired, subprocess.CalledProcessError):
            raise GrammarError(
                f"Outlines cannot index this within {MAX_COMPILE_S} s and its memory limit; the llguidance engine can"
            ) from None
        index = pickle.loads(run.stdout)
        if isinstance(index, str):
            raise GrammarError(f"Outlines refuses this: {index}")
        return ConstraintSpec.of("outlines", run.stdout)

    def _token_ids(self) -> dict[bytes, list[int]]:
        token_ids: dict[bytes, list[int]] = {}
        control_ids = set(self.vocabulary.control_ids.values())
        for token_id, text in enumerate(self.vocabulary.token_bytes):
            if token_id in self._spellings:
                token_ids.setdefault(self._spellings[token_id].encode(), []).append(token_id)
            elif text and b"\0" not in text and token_id not in control_ids:
                token_ids.setdefault(text, []).append(token_id)
        return token_ids


def _escape(char: str) -> str:
    return rf"\x{{{ord(char):x}}}"
