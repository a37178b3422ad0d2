"""Keeps users' text from becoming control tokens on its way through a template."""

import re
import secrets
from typing import Any

from decoding.vocabulary import Vocabulary


class Escaper:
    """Before rendering, a secret is put wherever a control token's name could begin in users' text.

    Names that are whole after rendering are then the template's own. They become tokens, and the secret goes.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # Digits pass unchanged through tojson, repr, trim and upper.
        self._secret = f"{secrets.randbits(80):025d}"
        names = sorted(vocabulary.control_ids, key=len, reverse=True)
        self._names = re.compile("|".join(map(re.escape, names)))
        # Two characters, or one at a string's end, also catch a name split over strings that a template joins.
        self._starts = re.compile(
            "|".join(sorted({rf"{re.escape(name[0])}(?={re.escape(name[1:2])}|\s*\Z)" for name in names}))
        )

    def escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._starts.sub(rf"\g<0>{self._secret}", value)
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return value

    def unescape(self, text: str) -> str:
        return text.replace(self._secret, "")

    def encode(self, rendered: str) -> list[int]:
        aliased = self.unescape(self._names.sub(lambda name: self._vocabulary.alias(name[0]), rendered))
        return self._vocabulary.encode_prompt(aliased)
