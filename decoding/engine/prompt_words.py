"""What a prompt suggests for the places in a call that no earlier reply can foretell: keys, and how values begin."""

import itertools
import re
from functools import cached_property

from decoding.constraints.constraint import Constraint
from decoding.vocabulary import Vocabulary

_MAX_WORDS_TRIED = 400
_NUMBER = re.compile(rb"-?\d[\d.]*\d|\d")
# Quoted words, names inside a sentence, and codes or dates.
_NAME = re.compile(rb"""(?<=\s['"])\w[^'"]*|(?<=[a-z,] )[A-Z]\w+(?: [A-Z]\w+)*|\w*\d[-:/]\d[\w:/-]*""")


class PromptWords:
    def __init__(self, prompt_ids: list[int], vocabulary: Vocabulary) -> None:
        self._prompt_ids = prompt_ids
        self._vocabulary = vocabulary

    def first_quoted(self, matcher: Constraint) -> int | None:
        """Of the words that the prompt has in quotes, as it has its tools' keys and enums, the first that fits."""
        return next(filter(matcher.allows, self._quoted_ids), None)

    def next_value(self, is_string: bool, reply: bytes) -> int | None:
        """The first token of the last message's first name or number that the reply has not used yet."""
        values = (_NAME if is_string else _NUMBER).findall(self._last_message)
        unused = next((value for value in values if value not in reply), None)
        return None if unused is None else self._vocabulary.encode(unused.decode(errors="replace"))[0]

    @cached_property
    def _quoted_ids(self) -> list[int]:
        spelled = self._vocabulary.token_bytes
        pairs = dict.fromkeys(itertools.pairwise(self._prompt_ids))
        quoted = (after for before, after in pairs if spelled[before][-1:] == b'"' and spelled[after][:1].isalpha())
        return list(dict.fromkeys(quoted))[:_MAX_WORDS_TRIED]

    @cached_property
    def _last_message(self) -> bytes:
        """The last text between special tokens that is longer than a role's name."""
        spelled = self._vocabulary.token_bytes
        parts = b"".join(spelled[token_id] or b"\xff" for token_id in self._prompt_ids[-256:]).split(b"\xff")
        return next((part for part in reversed(parts) if len(part) > 16), b"")
