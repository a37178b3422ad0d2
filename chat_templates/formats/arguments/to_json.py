"""Translates arguments in another notation to JSON, and maps a violation's span back to the source."""

import json
import re
from dataclasses import replace

from decoding.constraints.schema import Schema, Violation
from decoding.constraints.schema.notation import PYTHON_WORDS

# A string in either quotes, a bracket, a separator, or anything else up to one of those.
LEXEME = re.compile(rb""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'|[\[\]{}()=]|[,:] ?|[^\[\]{}()=,:"']++""", re.DOTALL)
_WORDS = {python.encode(): word.encode() for word, python in PYTHON_WORDS.items()}
_REQUOTED = {b'"': b'\\"', b"\\'": b"'"}


class Translation:
    def __init__(self) -> None:
        self.text = bytearray()
        self._places: list[tuple[int, int, int]] = []  # each piece's end here, and its span in the source

    def add(self, piece: bytes, span: tuple[int, int]) -> None:
        self.text += piece
        self._places.append((len(self.text), *span))

    def add_string(self, raw: bytes, span: tuple[int, int]) -> None:
        self.add(json.dumps(raw.decode(), ensure_ascii=False).encode(), span)

    def add_lexeme(self, lexeme: bytes, span: tuple[int, int]) -> None:
        """Python's words and single quotes become JSON's."""
        if lexeme.startswith(b"'"):
            lexeme = b'"%b"' % re.sub(rb'"|\\.', lambda found: _REQUOTED.get(found[0], found[0]), lexeme[1:-1])
        self.add(_WORDS.get(lexeme, lexeme), span)

    def check(self, schema: Schema) -> bytes | Violation:
        """A violation's span is in the source."""
        violation = schema.check(text := bytes(self.text))
        if violation is None:
            return text
        first, last = violation.span
        start = next((start for end, start, _ in self._places if end > first), 0)
        stop = next(stop for end, _, stop in self._places if end >= last)
        return replace(violation, span=(start, stop))
