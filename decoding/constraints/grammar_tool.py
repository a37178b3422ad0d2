"""The arguments of a tool that takes free text in a context-free grammar."""

import json
import re
from collections.abc import Iterable
from typing import Any

from decoding.constraints.llguidance_engine.writer import as_lark
from decoding.constraints.schema import Schema, SchemaError, Violation
from decoding.constraints.schema.notation import Notation
from decoding.constraints.schema.probe import compile_error, num_fitting_bytes

_OPENING = re.compile(rb'\{\s*"input": "')
_CHARACTER = re.compile(rb"\\u[dD][89abAB]..\\u....|\\u....|\\.|[^\x80-\xbf][\x80-\xbf]*", re.DOTALL)


class GrammarToolSchema(Schema):
    """An object with the one string `input`. Only the final check applies the grammar: the mask sees escaped JSON."""

    def __init__(self, document: dict[str, Any], grammar: str, notations: Iterable[Notation]) -> None:
        super().__init__(document, arguments=True, notations=notations)
        self._lark = as_lark(grammar)
        if error := compile_error(self._lark):
            raise SchemaError(f"its grammar does not compile: {error}")
        self.needs_check = True

    def check(self, text: bytes) -> Violation | None:
        if violation := super().check(text):
            return violation
        value = json.loads(text)["input"].encode()
        if (num_bytes := num_fitting_bytes(self._lark, value)) is None:
            return None
        opening = _OPENING.match(text)
        characters = list(_CHARACTER.finditer(text, opening.end() if opening else 0))
        span = characters[len(value[:num_bytes].decode(errors="ignore"))].span()
        return Violation(("input",), "grammar", "the text does not fit the tool's grammar", span)
