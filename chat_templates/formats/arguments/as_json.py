"""Arguments and answers in JSON."""

import json
from functools import partial

from chat_templates.formats.arguments.outline import Outline, Path, Piece
from chat_templates.formats.arguments.syntax import Syntax
from decoding.constraints.schema import Schema, Violation, notation
from decoding.constraints.schema.lookup import lookup_for

_QUOTE, _BACKSLASH, _COMMA = b'"\\,'


class JsonReader:
    """Also spots a repeated key as it arrives, which no mask can do in an object whose keys are free.

    With `is_streamed`, it checks each scalar as it ends, and tells how much of the text can no longer be taken back.
    """

    def __init__(self, schema: Schema, is_streamed: bool = False) -> None:
        self._schema = schema
        self._lookup = lookup_for(schema) if is_streamed else None
        self._keys: list[set[str] | None] = []  # of each open object; None for an array
        self._path: list[str | int] = []
        self._num_read = 0
        self._scalar_start: int | None = None  # of the open key, string, number or word
        self._is_escaped = False
        self._is_at_key = False  # the text ends before or inside a key
        self._is_in_free_text = False
        self.is_in_string = False
        self.has_free_text = False
        self.num_sendable_bytes = 0  # up to the last checked value, or to the end within a string that has no rules

    def read(self, text: bytearray) -> int | Violation | None:
        for at in range(self._num_read, len(text)):
            byte, violation = text[at], None
            if not self.is_in_string:
                if self._scalar_start is not None and byte in b",]} \n":
                    violation = self._end_scalar(text, at)
                self._read_outside_string(byte, at)
                if byte in b"}]" and not self._keys and not violation:
                    self._num_read = at + 1
                    return at + 1
            elif self._is_escaped or byte != _QUOTE:
                self._is_escaped = byte == _BACKSLASH and not self._is_escaped
            else:
                violation = self._end_key(text, at + 1) if self._is_at_key else self._end_scalar(text, at + 1)
                self.is_in_string = self._is_in_free_text = False
            if violation:
                return violation
        self._num_read = len(text)
        if self._is_in_free_text:
            self.num_sendable_bytes = len(text) - self._is_escaped
        return None

    def finish(self, text: bytes) -> bytes | Violation:
        return self._schema.check(text) or text

    def _read_outside_string(self, byte: int, at: int) -> None:
        if byte == _QUOTE:
            self._scalar_start, self.is_in_string = at, True
            if self._lookup is not None and not self._is_at_key:
                self._is_in_free_text = self._lookup.has_no_rules(tuple(self._path))
                self.has_free_text |= self._is_in_free_text
        elif byte in b"}]":
            del self._keys[-1:], self._path[-1:]
            self._is_at_key = False
            if self._keys:
                self.num_sendable_bytes = at + 1
        elif byte in b"{[,":
            if byte != _COMMA:
                self._keys.append(set() if byte in b"{" else None)
                self._path.append(-1)
            self._is_at_key = self._keys[-1] is not None
            if isinstance(index := self._path[-1], int):
                self._path[-1] = index + 1
        elif self._scalar_start is None and byte not in b": \n":
            self._scalar_start = at

    def _end_key(self, text: bytearray, stop: int) -> Violation | None:
        start, keys = self._scalar_start or 0, self._keys[-1]
        assert keys is not None
        key = self._path[-1] = json.loads(text[start:stop])
        self._scalar_start, self._is_at_key = None, False
        if key in keys:
            return Violation(tuple(self._path), "duplicate key", f"the key {key!r} comes twice", (start, stop))
        keys.add(key)
        return None

    def _end_scalar(self, text: bytearray, stop: int) -> Violation | None:
        start, self._scalar_start = self._scalar_start or 0, None
        if self._lookup is None:
            return None
        path: Path = tuple(self._path)
        if not self._is_in_free_text and (fault := self._lookup.fault(path, json.loads(text[start:stop]))):
            return Violation(path, *fault, (start, stop))
        self.num_sendable_bytes = stop
        return None


def outline_json(text: bytes) -> Outline:
    outline = Outline(text)
    return outline.read(lambda: outline.read_value((), outline.root))


def spell_json(piece: Piece) -> tuple[str, str]:
    if piece.kind == "close":
        return "", "}" if isinstance(piece.value, dict) else "]"
    if piece.kind == "key":
        return "" if piece.is_first else ", ", f"{piece.literal}:"
    separator = ""
    if piece.path:
        separator = " " if isinstance(piece.path[-1], str) else "" if piece.is_first else ", "
    if piece.kind == "open":
        return separator, "{" if isinstance(piece.value, dict) else "["
    return separator, piece.literal if piece.is_complete else piece.literal[:-1]


write_json = partial(json.dumps, ensure_ascii=False)
JSON = Syntax(notation.JSON, JsonReader, write_json, lambda text, _: outline_json(text), spell_json, is_json=True)
INDENTED_JSON = JSON._replace(notation=notation.INDENTED_JSON)
