"""Spots a repeated key as JSON text arrives. No mask can, in an object whose keys are free."""

import json

from decoding.constraints.schema import Violation

_QUOTE, _BACKSLASH, _COMMA = b'"\\,'


class KeyWatcher:
    """For text that is sent as it comes: holding back only keys lets a repeated one be sampled again."""

    def __init__(self) -> None:
        self._keys: list[set[str] | None] = []  # of each open object; None for an array
        self._num_read = 0
        self._string_start: int | None = None
        self._is_escaped = False
        self.is_at_key = False  # the text ends before or inside a key

    def read(self, text: bytes | bytearray) -> Violation | None:
        """Takes all the text so far, each time."""
        for at in range(self._num_read, len(text)):
            byte = text[at]
            if self._string_start is None:
                self._read_outside_string(byte, at)
            elif self._is_escaped or byte != _QUOTE:
                self._is_escaped = byte == _BACKSLASH and not self._is_escaped
            else:
                start, self._string_start = self._string_start, None
                if self.is_at_key and (keys := self._keys[-1]) is not None:
                    key, self.is_at_key = json.loads(text[start : at + 1]), False
                    if key in keys:
                        return Violation((), "duplicate key", f"the key {key!r} comes twice", (start, at + 1))
                    keys.add(key)
        self._num_read = len(text)
        return None

    def _read_outside_string(self, byte: int, at: int) -> None:
        if byte == _QUOTE:
            self._string_start = at
        elif byte in b"}]":
            self._keys.pop()
            self.is_at_key = False
        elif byte in b"{[,":
            if byte != _COMMA:
                self._keys.append(set() if byte in b"{" else None)
            self.is_at_key = self._keys[-1] is not None
