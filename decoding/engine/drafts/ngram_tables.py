"""N-gram counts from earlier replies. They change how fast a reply comes, never what it says."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable

import numpy as np

from decoding.vocabulary import Vocabulary

_MAX_DRAFT_KEYS = 64
_MAX_CONTEXTS_PER_KEY = 8192
_MAX_FOLLOWERS = 16

# How often each token followed a context.
Counts = dict[Hashable, dict[int, int]]


class NgramTables:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        spellings = self.token_bytes = vocabulary.token_bytes
        self.token_ids = {text: token_id for token_id, text in enumerate(spellings[: vocabulary.num_tokens])}
        self.shapes = [_shape(text) for text in spellings]
        # As arrays by token id, so that a whole prompt is looked up at once.
        self.spellings = np.array(spellings, object)
        self.lengths = np.array([len(text) for text in spellings], np.int32)
        self.ends_in_quote = np.array([text.endswith(b'"') for text in spellings])
        self.begins_word = np.array([text[:1].isalpha() for text in spellings])
        # A grammar that allows this token is in a free string, not in a key or an enum.
        self.free_text_id = vocabulary.encode("~")[-1]
        self.hit_rates: dict[Hashable, tuple[float, float]] = {}  # by kind of guess: (right, all)
        self._counts_by_key: OrderedDict[Hashable, Counts] = OrderedDict()

    def counts(self, draft_key: Hashable) -> Counts:
        counts = self._counts_by_key[draft_key] = self._counts_by_key.pop(draft_key, {})
        if len(self._counts_by_key) > _MAX_DRAFT_KEYS:
            self._counts_by_key.popitem(last=False)
        return counts


def count(counts: Counts, context: Hashable, token_id: int) -> None:
    """A full table evicts its oldest contexts, and a full context its rarest follower."""
    if (followers := counts.get(context)) is None:
        if len(counts) >= _MAX_CONTEXTS_PER_KEY:
            for oldest in list(itertools.islice(counts, _MAX_CONTEXTS_PER_KEY // 2)):
                del counts[oldest]
        counts[context] = {token_id: 1}
    elif token_id in followers:
        followers[token_id] += 1
    else:
        if len(followers) == _MAX_FOLLOWERS:
            del followers[min(followers, key=followers.__getitem__)]
        followers[token_id] = 1


def _shape(text: bytes) -> bytes:
    """A token's class: a capital or small letter, a digit or a sign, with or without a space before it."""
    space = text[:1] if text[1:] and text[:1] == b" " else b""
    first = text[len(space) :][:1]
    return space + (b"A" if first.isupper() else b"a" if first.islower() else b"0" if first.isdigit() else b".")
