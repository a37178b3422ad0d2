"""Turns a reply's bytes into text that is safe to send at once: it never has to be taken back."""

import codecs
from collections.abc import Iterable
from typing import AnyStr


def open_ending(text: AnyStr, targets: Iterable[AnyStr]) -> int:
    """Where the longest ending of the text begins that more text could complete to a target."""
    start = len(text)
    for target in targets:
        at = text.find(target[:1], max(len(text) - len(target) + 1, 0), start)
        while at >= 0 and not target.startswith(text[at:]):
            at = text.find(target[:1], at + 1, start)
        start = start if at < 0 else at
    return start


class TextStream:
    """Holds back part of a character, what may become a stop string, and whitespace that may end up beside a tag."""

    def __init__(
        self, stop_strings: tuple[str, ...] = (), *, strips_start: str = "", holds_space: bool = False
    ) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stop_strings = stop_strings
        self._strips_start = strips_start
        self._holds_space = holds_space
        self._held = ""
        self.stop_string: str | None = None  # set once the text has reached one

    @property
    def has_stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def is_within_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def push(self, data: bytes) -> str:
        text = self._held + self._decoder.decode(data)
        if self._strips_start:
            text = text.lstrip(self._strips_start)
            self._strips_start = "" if text else self._strips_start
        if matches := [(at, stop) for stop in self._stop_strings if (at := text.find(stop)) >= 0]:
            (at, self.stop_string), self._held = min(matches), ""
            return text[:at]
        end = open_ending(text, self._stop_strings)
        if self._holds_space:
            end = len(text[:end].rstrip())
        self._held = text[end:]
        return text[:end]

    def flush(self) -> str:
        return "" if self.has_stopped else self._held + self._decoder.decode(b"", final=True)
