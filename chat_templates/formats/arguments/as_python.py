"""Arguments as in a Python call, up to its closing parenthesis: a=1, b='x')

Python's own parser will not do: keys may be words like `from`, or hold hyphens.
"""

import re
from typing import Any

from chat_templates.formats.arguments.as_json import spell_json, write_json
from chat_templates.formats.arguments.outline import Outline, Piece
from chat_templates.formats.arguments.syntax import Syntax
from chat_templates.formats.arguments.to_json import LEXEME, Translation
from decoding.constraints.schema import Schema, Violation, notation


class PythonReader:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._num_read = 0
        self._quote: int | None = None
        self._is_escaped = False

    def read(self, text: bytearray) -> int | None:
        for at in range(self._num_read, len(text)):
            byte = text[at]
            if self._quote is None:
                if byte in b")":
                    return at + 1
                self._quote = byte if byte in b"'\"" else None
            elif self._is_escaped or byte != self._quote:
                self._is_escaped = byte in b"\\" and not self._is_escaped
            else:
                self._quote = None
        self._num_read = len(text)
        return None

    def finish(self, text: bytes) -> bytes | Violation:
        translation = Translation()
        translation.add(b"{", (0, 0))
        for found in LEXEME.finditer(text):
            lexeme, (start, stop) = found[0], found.span()
            if text[stop : stop + 1] == b"=" and not lexeme.startswith(b'"'):
                translation.add_string(lexeme, (start, stop + 1))
            else:
                translation.add_lexeme({b"=": b": ", b")": b"}"}.get(lexeme, lexeme), (start, stop))
        return translation.check(self._schema)


def _write(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{_keyword(key)}={_literal(value)}" for key, value in arguments.items()) + ")"


def _keyword(key: str) -> str:
    return key if re.fullmatch(notation.BARE_KEY, key) else write_json(key)


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{write_json(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    return notation.PYTHON_WORDS.get(text := write_json(value), text)


def _outline(text: bytes, _: Schema) -> Outline:
    outline = Outline(text)
    return outline.read(lambda: outline.read_members((), outline.root.setdefault("", {}), b")"))


def _spell(piece: Piece) -> tuple[str, str]:
    separator, text = spell_json(piece)
    if not piece.path:
        return "", ")"
    if len(piece.path) == 1 and piece.kind == "key":
        return separator, f"{_keyword(piece.value)}="
    return separator if len(piece.path) > 1 else "", notation.PYTHON_WORDS.get(text, text)


PYTHON = Syntax(notation.PYTHON, PythonReader, _write, _outline, _spell)
