"""Keeps users' text from becoming control tokens on its way through a template."""

import re
import secrets
from typing import Any

from decoding.vocabulary import Vocabulary


class Escaper:
    """`escape` inserts a random string wherever a control token's name could begin in users' text.

    After rendering, any unbroken name was therefore written by the template. `for_tokenizer` turns those into
    the aliases of control tokens, and removes the random string.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # Only digits, as they pass unchanged through tojson, repr, trim and upper.
        self._secret = f"{secrets.randbits(80):025d}"
        names = sorted(vocabulary.control_ids, key=len, reverse=True)
        self.control_names = re.compile("|".join(map(re.escape, names)))
        # Matching a name's first two characters, or its first at a string's end, also catches a name that is
        # split over two strings which the template joins.
        starts = {rf"{re.escape(name[0])}(?={re.escape(name[1:2])}|\s*\Z)" for name in names}
        # The template may supply a name's first character, as Qwen3-Coder's does when it makes tags of keys.
        starts.add(rf"\A(?={'|'.join(re.escape(name[1:]) for name in names if len(name) > 2) or '(?!)'})")
        self._starts = re.compile("|".join(sorted(starts)))
        self._tag_names = {inner for name in names for inner in (name[1:-1], name[1:-1].removeprefix("/"))}

    def escape(self, value: Any, is_schema: bool = False) -> Any:
        if isinstance(value, str):
            return self._starts.sub(rf"\g<0>{self._secret}", value)
        if isinstance(value, list):
            return [self.escape(item, is_schema) for item in value]
        if isinstance(value, dict):
            keys = [self._secret * (is_schema and key in self._tag_names) + self.escape(key) for key in value]
            items = [self.escape(item, is_schema or key == "parameters") for key, item in value.items()]
            return dict(zip(keys, items, strict=True))
        return value

    def unescape(self, text: str) -> str:
        return text.replace(self._secret, "")

    def for_tokenizer(self, rendered: str) -> str:
        return self.unescape(self.control_names.sub(lambda name: self._vocabulary.alias(name[0]), rendered))
