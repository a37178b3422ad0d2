"""Guesses from the prompt for what n-grams of earlier replies cannot predict: keys, and how values begin."""

import itertools
import re
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from decoding.constraints.constraint import Constraint
from decoding.engine.drafts.ngram_tables import NgramTables

_MAX_WORDS_TRIED = 400
_NUMBER = re.compile(rb"-?\d[\d.]*\d|\d")
# Quoted words, names inside a sentence, and codes or dates.
_NAME = re.compile(rb"""(?<=\s['"])\w[^'"]*|(?<=[a-z,] )[A-Z]\w+(?: [A-Z]\w+)*|\b\w*\d[-:/]\d[\w:/-]*""")


class PromptWords:
    def __init__(self, prompt_ids: NDArray[np.int32], tables: NgramTables) -> None:
        self._prompt_ids = prompt_ids
        self._tables = tables
        self._first_ids: dict[bytes, int] = {}

    def first_quoted(self, matcher: Constraint) -> int | None:
        """The first word in quotes that the grammar allows. The prompt quotes its tools' keys and enum values."""
        return next(filter(matcher.allows, self._quoted_ids), None)

    def next_value(self, is_string: bool, reply: bytes) -> int | None:
        """The first token of the last message's first name or number that the reply has not used yet."""
        unused = next((value for value in self._values[is_string] if value not in reply), None)
        if unused is None:
            return None
        if unused not in self._first_ids:
            self._first_ids[unused] = self._tables.vocabulary.encode(unused.decode(errors="replace"))[0]
        return self._first_ids[unused]

    @cached_property
    def _quoted_ids(self) -> list[int]:
        ids, tables = self._prompt_ids, self._tables
        quoted = ids[1:][tables.ends_in_quote[ids[:-1]] & tables.begins_word[ids[1:]]]
        return list(dict.fromkeys(quoted.tolist()))[:_MAX_WORDS_TRIED]

    @cached_property
    def _values(self) -> tuple[list[bytes], list[bytes]]:
        """The numbers and the names in the last text between special tokens that is longer than a role's name."""
        ids = self._prompt_ids[-256:]
        bounds = [-1, *np.flatnonzero(self._tables.lengths[ids] == 0).tolist(), len(ids)]
        for stop, before in itertools.pairwise(reversed(bounds)):
            message = b"".join(self._tables.spellings[ids[before + 1 : stop]].tolist())
            if len(message) > 16:
                return _NUMBER.findall(message), _NAME.findall(message)
        return [], []
