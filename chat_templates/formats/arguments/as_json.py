"""Arguments and answers in JSON."""

import json
from functools import partial

from chat_templates.formats.arguments.syntax import Syntax
from decoding.constraints.schema import Schema, Violation, notation

_QUOTE, _BACKSLASH, _COMMA = b'"\\,'


class JsonReader:
    """Also spots a repeated key as it arrives. No mask can, in an object whose keys are free.

    Text can then be sent as it comes: holding back only keys lets a repeated one be sampled again.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._keys: list[set[str] | None] = []  # of each open object; None for an array
        self._num_read = 0
        self._string_start: int | None = None
        self._is_escaped = False
        self._is_at_key = False  # the text ends before or inside a key

    @property
    def is_sendable(self) -> bool:
        return not (self._is_at_key and self._schema.has_free_keys)

    def read(self, text: bytearray) -> int | Violation | None:
        for at in range(self._num_read, len(text)):
            byte = text[at]
            if self._string_start is None:
                self._read_outside_string(byte, at)
                if byte in b"}]" and not self._keys:
                    self._num_read = at + 1
                    return at + 1
            elif self._is_escaped or byte != _QUOTE:
                self._is_escaped = byte == _BACKSLASH and not self._is_escaped
            else:
                start, self._string_start = self._string_start, None
                if self._is_at_key and (keys := self._keys[-1]) is not None:
                    key, self._is_at_key = json.loads(text[start : at + 1]), False
                    if key in keys:
                        return Violation((), "duplicate key", f"the key {key!r} comes twice", (start, at + 1))
                    keys.add(key)
        self._num_read = len(text)
        return None

    def finish(self, text: bytes) -> bytes | Violation:
        return self._schema.check(text) or text

    def _read_outside_string(self, byte: int, at: int) -> None:
        if byte == _QUOTE:
            self._string_start = at
        elif byte in b"}]":
            del self._keys[-1:]
            self._is_at_key = False
        elif byte in b"{[,":
            if byte != _COMMA:
                self._keys.append(set() if byte in b"{" else None)
            self._is_at_key = self._keys[-1:] not in ([], [None])


write_json = partial(json.dumps, ensure_ascii=False)
JSON = Syntax(notation.JSON, JsonReader, write_json)
INDENTED_JSON = JSON._replace(notation=notation.INDENTED_JSON)
