"""The arguments of a tool that takes free text in a context-free grammar."""

import itertools
import json
import re
import time
from collections.abc import Iterable
from typing import Any

from decoding.constraints.constraint import GrammarError
from decoding.constraints.llguidance_engine import trial
from decoding.constraints.llguidance_engine.costly_matcher import CostlyMatcher, compile_unforced
from decoding.constraints.schema import Schema, Violation
from decoding.constraints.schema.notation import Notation
from decoding.constraints.worker import Worker

# Of processor time. Each check compiles the grammar and parses the text, while other requests wait.
_MAX_COMPILE_S = 0.1
_MAX_PARSE_S = 0.25
_CHUNK_BYTES = 16

_TOKENIZER = trial.byte_tokenizer()
_OPENING = re.compile(rb'\{\s*"input":\s*"')
_CHARACTER = re.compile(rb"\\u[dD][89abAB]..\\u....|\\u....|\\.|[^\x80-\xbf][\x80-\xbf]*", re.DOTALL)


class GrammarToolSchema(Schema):
    """An object with the one string `input`. Only the final check applies the grammar: the mask sees escaped JSON."""

    def __init__(self, document: dict[str, Any], grammar: str, notations: Iterable[Notation], worker: Worker) -> None:
        self._lark = worker.run(trial.CAPS, trial.try_grammar, grammar, 0, _MAX_COMPILE_S)
        super().__init__(document, arguments=True, notations=notations)
        self.needs_check = True

    def check(self, text: bytes) -> Violation | None:
        if violation := super().check(text):
            return violation
        value = json.loads(text)["input"].encode()
        if (num_bytes := self._num_fitting_bytes(value)) is None:
            return None
        opening = _OPENING.match(text)
        characters = _CHARACTER.finditer(text, opening.end() if opening else 0)
        span = next(itertools.islice(characters, len(value[:num_bytes].decode(errors="ignore")), None)).span()
        return Violation(("input",), "grammar", "the text does not fit the tool's grammar", span)

    def _num_fitting_bytes(self, value: bytes) -> int | None:
        """How much of the text some sentence of the grammar begins with. None if the text is one."""
        matcher = CostlyMatcher(compile_unforced(self._lark, _TOKENIZER))
        deadline = time.thread_time() + _MAX_PARSE_S
        for start in range(0, len(value), _CHUNK_BYTES):
            chunk = list(value[start : start + _CHUNK_BYTES])
            if (num_consumed := matcher.consume_while_allowed(chunk)) < len(chunk):
                return start + num_consumed
            if time.thread_time() > deadline:
                raise GrammarError(f"checking a call against its tool's grammar takes more than {_MAX_PARSE_S} s")
        return None if matcher.is_accepting else len(value)
