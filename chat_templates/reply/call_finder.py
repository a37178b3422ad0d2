"""Finds where a call begins in free text."""

import itertools
import re
from collections.abc import Collection
from functools import cached_property

from chat_templates.formats.bound import BoundFormat
from chat_templates.reply.text_stream import open_ending


class CallFinder:
    def __init__(self, calls: BoundFormat, names: Collection[str]) -> None:
        form = calls.unmarked
        self._marked = [opener.spelling for opener in calls.openers]
        self._openers = [*self._marked, *(text.encode() for text in (form.openers if form else ()))]
        self._opener = re.compile(b"|".join(map(re.escape, self._openers)))
        self._form = form
        self._names = names

    def find(self, text: bytearray) -> tuple[int, bool]:
        """Where the text ends that is surely no call, and whether a call surely begins there."""
        for found in self._opener.finditer(text):
            if found[0] in self._marked:
                return found.start(), True
            rest = text[found.end() :]
            # Also after a whole head, if it may yet become a longer one.
            if any(head.startswith(rest) and head != rest for head in self._heads):
                return found.start(), False
            if rest.startswith(self._heads):
                return found.start(), True
        return open_ending(bytes(text), self._openers), False

    @cached_property
    def _heads(self) -> tuple[bytes, ...]:
        """What makes a call of an opener that is no marker: all from there up to a declared tool's arguments."""
        form = self._form
        assert form is not None
        parts = form.before_name, map(form.name.format, self._names), form.after_name
        return tuple("".join(head).encode() for head in itertools.product(*parts))
