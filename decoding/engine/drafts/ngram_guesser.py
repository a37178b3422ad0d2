"""Guesses a reply's next token, from earlier replies and from its own prompt."""

import bisect
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import NamedTuple

from decoding.constraints.constraint import Constraint
from decoding.engine.drafts.ngram_tables import Counts, NgramTables, count
from decoding.engine.drafts.prompt_words import PromptWords
from decoding.engine.sequence import Sequence

_NUM_RECENT_TOKENS = 8
_NOVELTY = 2.0
_SURE = 0.85  # once a guess is this likely, no other source is asked, and being right teaches nothing
# Lengths in bytes at which a copy is looked for, and how far back.
_COPY_LENGTHS = (2, 3, 5, 8, 12, 20, 32)
_COPY_REACH = 32768

_Lookups = tuple[tuple[Counts, Hashable], ...]


class Guess(NamedTuple):
    chance: float
    token_id: int
    kind: Hashable  # guesses of one kind share a measured hit rate


class Context(NamedTuple):
    """The end of a reply, real or drafted."""

    recent_ids: tuple[int, ...]
    recent_text: bytes
    # The last pick that was followed by jump-forward tokens, with those: in a call, mostly the key whose value is being written.
    # It tells which key comes next, however long the value was.
    last_jump: tuple[int, ...]


class NgramGuesser:
    def __init__(self, tables: NgramTables, sequence: Sequence) -> None:
        self._tables = tables
        self._counts = tables.counts((sequence.job.cache_scope, sequence.job.draft_key))
        self._general_counts = tables.counts(sequence.job.cache_scope)  # over all draft keys: for new catalogs
        self._token_ids = sequence.token_ids
        pieces = list(map(tables.token_bytes.__getitem__, sequence.token_ids))
        self._text = bytearray().join(pieces)
        self._offsets = [0, *itertools.accumulate(map(len, pieces))]  # where each token starts in the text
        self._reply_start = self._offsets[sequence.num_prompt_tokens]
        self._words = PromptWords(sequence.job.prompt_ids, tables)
        self.context = self.after(Context((), b"", ()), sequence.token_ids[sequence.num_prompt_tokens :])

    def after(self, context: Context, token_ids: list[int]) -> Context:
        text = b"".join([self._tables.token_bytes[token_id] for token_id in token_ids])
        recent_ids = (*context.recent_ids, *token_ids)[-_NUM_RECENT_TOKENS:]
        last_jump = recent_ids[-len(token_ids) - 1 :] if len(token_ids) > 1 else context.last_jump
        return Context(recent_ids, (context.recent_text + text)[-_COPY_LENGTHS[-1] :], last_jump)

    def guess(self, context: Context, matcher: Constraint | None) -> Guess | None:
        recalled = self._recall(context, matcher)
        if recalled is not None and recalled.chance > _SURE:
            return recalled
        copied = self._copy(context, recalled)
        if copied is not None and matcher is not None and not matcher.allows(copied.token_id):
            copied = None
        guesses = [recalled, copied, None if matcher is None else self._suggest(context, matcher, recalled)]
        return max(filter(None, guesses), key=lambda guess: guess.chance, default=None)

    def learn(self, guess: Guess | None, token_ids: list[int]) -> None:
        """Take in a pick with its jump-forward tokens, and the guess that was made for the pick."""
        if guess is not None:
            right, total = self._tables.hit_rates.get(guess.kind, (0.0, 0.0))
            self._tables.hit_rates[guess.kind] = (right * 0.99 + (guess.token_id == token_ids[0]), total * 0.99 + 1)
        if guess is None or guess.token_id != token_ids[0] or guess.chance <= _SURE:
            for counts, key in self._lookups(self.context):
                count(counts, key, token_ids[0])
        for token_id in token_ids:
            self._text += self._tables.token_bytes[token_id]
            self._offsets.append(len(self._text))
        self.context = self.after(self.context, token_ids)

    def _recall(self, context: Context, matcher: Constraint | None) -> Guess | None:
        """The likeliest legal token. Asking the grammar is slow, so at first it is asked only about the favourite."""
        lookups = self._lookups(context)
        guess = self._blend(context, lookups, None)
        if guess is None or matcher is None or matcher.allows(guess.token_id):
            return guess
        return self._blend(context, lookups, functools.cache(matcher.allows))

    def _blend(self, context: Context, lookups: _Lookups, is_legal: Callable[[int], bool] | None) -> Guess | None:
        """The likeliest follower over all n-gram orders, interpolated in the manner of Witten and Bell."""
        chances: dict[int, float] = {}
        left, first_order = 1.0, None  # the probability that more specific keys have not claimed
        for order, (counts, key) in enumerate(lookups):
            followers = counts.get(key)
            if followers and is_legal:
                followers = {token_id: times for token_id, times in followers.items() if is_legal(token_id)}
            if not followers:
                continue
            first_order = order if first_order is None else first_order
            # The more different tokens have followed, the likelier it is that yet another will.
            unseen = _NOVELTY * len(followers)
            share = left / (sum(followers.values()) + unseen)
            for token_id, times in followers.items():
                chances[token_id] = chances.get(token_id, 0) + times * share
            left = unseen * share
            if left < 1 - _SURE:
                break
        if not chances:
            return None
        token_id = max(chances, key=chances.__getitem__)
        kind = first_order, int(chances[token_id] * 8), bool(context.last_jump)
        return self._rate(token_id, kind, chances[token_id])

    def _copy(self, context: Context, recalled: Guess | None) -> Guess | None:
        """Prompt lookup: what followed the longest match of the reply's end.

        It matches bytes, as a word is tokenized differently in quotes.
        """
        text, end, matched = self._text, len(self._text) - 1, 0
        for length in _COPY_LENGTHS:
            if length > len(context.recent_text):
                break
            found = text.rfind(context.recent_text[-length:], max(len(text) - _COPY_REACH, 0), end)
            if found < 0:
                break
            end, matched = found + length, length
        if not matched:
            return None
        index = bisect.bisect_right(self._offsets, end) - 1
        if self._offsets[index] == end:
            token_id = self._token_ids[index]
        elif (token_id := self._tables.token_ids.get(bytes(text[end : self._offsets[index + 1]]), -1)) < 0:
            return None
        is_seconded = recalled is not None and recalled.token_id == token_id
        kind = (matched, self._tables.shapes[token_id], is_seconded, bool(context.last_jump))
        return self._rate(token_id, kind, matched / (matched + (2 if is_seconded else 10)))

    def _suggest(self, context: Context, matcher: Constraint, recalled: Guess | None) -> Guess | None:
        """From the prompt, where a key or a value begins."""
        text, token_id = context.recent_text, None
        is_value, is_quoted = text.endswith((b": ", b': "', b"[", b'["', b", ")), text.endswith(b'"')
        is_listed = is_quoted and not matcher.allows(self._tables.free_text_id)
        if is_listed:
            token_id = self._words.first_quoted(matcher)
        elif is_value:
            token_id = self._words.next_value(
                is_quoted, bytes(self._text[max(self._reply_start, len(self._text) - 512) :]) + text
            )
        if token_id is None or not matcher.allows(token_id):
            return None
        is_seconded = None if recalled is None else recalled.token_id == token_id
        return self._rate(token_id, (is_value, is_quoted, is_listed, is_seconded, "prompt"), 0.5)

    def _lookups(self, context: Context) -> _Lookups:
        """The n-gram keys for this context, each with its table, the most specific first."""
        ids, last_jump, counts, general_counts = (
            context.recent_ids,
            context.last_jump,
            self._counts,
            self._general_counts,
        )
        if not ids:
            return (counts, ids), (general_counts, ids)
        shape = self._tables.shapes[ids[-1]]
        return (
            (counts, ids),
            (counts, (last_jump, ids[-2:])),
            (counts, (last_jump, ids[-1])),
            (counts, (ids[-2:],)),
            (counts, (last_jump, shape)),
            (general_counts, ids[-2:]),
            (general_counts, ids[-1]),
            (general_counts, (shape, bool(last_jump))),
        )

    def _rate(self, token_id: int, kind: Hashable, prior: float) -> Guess:
        right, total = self._tables.hit_rates.get(kind, (0.0, 0.0))
        return Guess((right + 4 * prior) / (total + 4), token_id, kind)
