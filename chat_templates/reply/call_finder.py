"""Finds where a call begins in free text."""

import re
from collections.abc import Iterable

from chat_templates.formats.bound import BoundFormat
from chat_templates.reply.text_stream import open_ending


class CallFinder:
    def __init__(self, calls: BoundFormat, names: Iterable[str]) -> None:
        form = calls.unmarked
        self._marked = [opener.spelling for opener in calls.openers]
        self._openers = [*self._marked, *(text.encode() for text in (form.openers if form else ()))]
        self._opener = re.compile(b"|".join(map(re.escape, self._openers)))
        self._names = tuple(form.name.format(name).encode() for name in names) if form else ()

    def find(self, text: bytearray) -> tuple[int, bool]:
        """Where the text ends that is surely no call, and whether a call surely begins there."""
        for found in self._opener.finditer(text):
            rest = text[found.end() :]
            if found[0] in self._marked or rest.startswith(self._names):
                return found.start(), True
            if any(name.startswith(rest) for name in self._names):
                return found.start(), False
        return open_ending(bytes(text), self._openers), False
