"""Guesses a reply's next token, from earlier replies and from its own prompt."""

import bisect
from array import array
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from decoding.constraints.constraint import Constraint
from decoding.engine.drafts.ngram_tables import Counts, NgramTables, count
from decoding.engine.drafts.prompt_words import PromptWords
from decoding.engine.sequence import Sequence

_NUM_RECENT_TOKENS = 8
_NOVELTY = 2.0
_HIT_RATE_STEP = 0.12
_SURE = 0.85  # once a guess is this likely, no other source is asked, and being right teaches nothing
# Lengths in bytes at which a copy is looked for, and how far back.
_COPY_LENGTHS = (2, 3, 5, 8, 12, 20, 32)
_COPY_REACH = 32768

_Lookups = tuple[tuple[Counts, Hashable], ...]


@dataclass(slots=True)
class Guess:
    chance: float
    token_id: int
    kind: Hashable  # guesses of one kind share a measured hit rate


@dataclass(slots=True)
class Context:
    """The end of a reply, real or drafted."""

    recent_ids: tuple[int, ...]
    recent_text: bytes
    # The last pick that had jump-forward tokens behind it, with those. In a call that is mostly the key whose value
    # is being written, which tells what key comes next, however long the value is.
    last_jump: tuple[int, ...]
    lookups: _Lookups  # the n-gram keys of this context, each with its table, the most specific first


class NgramGuesser:
    def __init__(self, tables: NgramTables, sequence: Sequence) -> None:
        self._tables = tables
        self._counts = tables.counts((sequence.job.cache_scope, sequence.job.draft_key))
        self._general_counts = tables.counts(sequence.job.cache_scope)  # over all draft keys: for new catalogs
        self._token_ids = sequence.token_ids
        self._words = PromptWords(sequence.prompt_array, tables)
        # The text that copies come from begins with this token. Tokens average more than three bytes.
        self._first_index = max(sequence.num_prompt_tokens - _COPY_REACH // 3, 0)
        ids = sequence.prompt_array[self._first_index :]
        self._text = bytearray(b"".join(tables.spellings[ids].tolist()))
        self._reply_start = len(self._text)
        self._offsets = array("i", [0])  # where each token starts in the text
        self._offsets.frombytes(tables.lengths[ids].cumsum(dtype=np.int32).tobytes())
        self.hit_rate = 0.0 if sequence.matcher is None else 1.0  # of this reply's recent guesses
        self._unlearned: list[tuple[Context, Guess | None, int]] = []
        self._context = Context((), b"", (), ((self._counts, ()), (self._general_counts, ())))
        if reply_ids := sequence.token_ids[sequence.num_prompt_tokens :]:
            self._context = self.after(self._context, reply_ids)
        self._num_followed = len(self._token_ids)

    @property
    def context(self) -> Context:
        """The sequence's own. It catches up with tokens that `follow` was not told of."""
        if missed := self._token_ids[self._num_followed :]:
            self._context, self._num_followed = self.after(self._context, missed, False), len(self._token_ids)
        return self._context

    def after(self, context: Context, token_ids: list[int], is_one_pick: bool = True) -> Context:
        """The context behind a pick and its jump-forward tokens, or behind several picks."""
        token_bytes, last_id = self._tables.token_bytes, token_ids[-1]
        ids = (*context.recent_ids, *token_ids)[-_NUM_RECENT_TOKENS:]
        text, last_jump = token_bytes[last_id], context.last_jump
        if len(token_ids) > 1:
            text = b"".join(map(token_bytes.__getitem__, token_ids))
            last_jump = ids[-len(token_ids) - 1 :] if is_one_pick else last_jump
        counts, general_counts, pair, shape = self._counts, self._general_counts, ids[-2:], self._tables.shapes[last_id]
        lookups = (
            (counts, ids),
            (counts, (last_jump, pair)),
            (counts, (last_jump, last_id)),
            (counts, (pair,)),
            (counts, (last_jump, shape)),
            (general_counts, pair),
            (general_counts, last_id),
            (general_counts, (shape, bool(last_jump))),
        )
        return Context(ids, (context.recent_text + text)[-_COPY_LENGTHS[-1] :], last_jump, lookups)

    def guess(self, context: Context, matcher: Constraint | None) -> Guess | None:
        # Asking the grammar is slow, so at first it is asked only about the favourite.
        recalled = self._recall(context, None)
        if recalled is not None and matcher is not None and not matcher.allows(recalled.token_id):
            recalled = self._recall(context, matcher.allows)
        if recalled is not None and recalled.chance > _SURE:
            return recalled
        best, copied = recalled, self._copy(context, recalled)
        if copied and not (best and best.chance >= copied.chance) and (not matcher or matcher.allows(copied.token_id)):
            best = copied
        if matcher and not (best and best.chance > _SURE):
            suggested = self._suggest(context, matcher, recalled)
            if suggested and not (best and best.chance >= suggested.chance):
                best = suggested
        return best

    def follow(self, guess: Guess | None, token_ids: list[int], context: Context | None = None) -> None:
        """Take in a pick and its jump-forward tokens, just before the sequence does.

        `context` is the one behind them, if a draft has built it.
        """
        is_right = guess is not None and guess.token_id == token_ids[0]
        self.hit_rate += (is_right - self.hit_rate) * _HIT_RATE_STEP
        self._unlearned.append((self.context, guess, token_ids[0]))
        self._context = context or self.after(self._context, token_ids)
        self._num_followed += len(token_ids)

    def learn(self) -> None:
        """Count the picks that were followed. Nothing waits for this, so it is best done while the device works."""
        hit_rates = self._tables.hit_rates
        for context, guess, token_id in self._unlearned:
            if guess is not None:
                right, total = hit_rates.get(guess.kind, (0.0, 0.0))
                hit_rates[guess.kind] = (right * 0.99 + (guess.token_id == token_id), total * 0.99 + 1)
            if guess is None or guess.token_id != token_id or guess.chance <= _SURE:
                for counts, key in context.lookups:
                    count(counts, key, token_id)
        self._unlearned.clear()

    def _recall(self, context: Context, is_legal: Callable[[int], bool] | None) -> Guess | None:
        """The likeliest follower over all n-gram orders, interpolated in the manner of Witten and Bell."""
        chances: dict[int, float] = {}
        left, first_order = 1.0, 0  # the probability that more specific keys have not claimed
        for order, (counts, key) in enumerate(context.lookups):
            followers = counts.get(key)
            if followers and is_legal:
                followers = {token_id: times for token_id, times in followers.items() if is_legal(token_id)}
            if not followers:
                continue
            if not chances:
                first_order = order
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
        if len(chances) > 1:
            token_id = max(chances, key=chances.__getitem__)
        chance = chances[token_id]
        return self._rate(token_id, (first_order, int(chance * 8), bool(context.last_jump)), chance)

    def _copy(self, context: Context, recalled: Guess | None) -> Guess | None:
        """Prompt lookup: what followed the longest match of the reply's end.

        It matches bytes, as a word is tokenized differently in quotes.
        """
        text, recent = self._known_text(), context.recent_text
        start, end, matched = max(len(text) - _COPY_REACH, 0), len(text) - 1, 0
        for length in _COPY_LENGTHS:
            if length > len(recent) or (found := text.rfind(recent[-length:], start, end)) < 0:
                break
            end, matched = found + length, length
        if not matched:
            return None
        index = bisect.bisect_right(self._offsets, end) - 1
        if self._offsets[index] == end:
            token_id = self._token_ids[self._first_index + index]
        elif (token_id := self._tables.token_ids.get(bytes(text[end : self._offsets[index + 1]]), -1)) < 0:
            return None
        is_seconded = recalled is not None and recalled.token_id == token_id
        kind = (matched, self._tables.shapes[token_id], is_seconded, bool(context.last_jump))
        return self._rate(token_id, kind, matched / (matched + (2 if is_seconded else 10)))

    def _suggest(self, context: Context, matcher: Constraint, recalled: Guess | None) -> Guess | None:
        """From the prompt, where a key or a value begins."""
        recent, token_id = context.recent_text, None
        is_value, is_quoted = recent.endswith((b": ", b': "', b"[", b'["', b", ")), recent.endswith(b'"')
        is_listed = is_quoted and not matcher.allows(self._tables.free_text_id)
        if is_listed:
            token_id = self._words.first_quoted(matcher)
        elif is_value:
            text = self._known_text()
            token_id = self._words.next_value(
                is_quoted, bytes(text[max(self._reply_start, len(text) - 512) :]) + recent
            )
        if token_id is None or not matcher.allows(token_id):
            return None
        is_seconded = None if recalled is None else recalled.token_id == token_id
        return self._rate(token_id, (is_value, is_quoted, is_listed, is_seconded, "prompt"), 0.5)

    def _known_text(self) -> bytearray:
        """The end of the prompt and the reply so far. It is brought up to date only when it is needed."""
        for token_id in self._token_ids[self._first_index + len(self._offsets) - 1 :]:
            self._text += self._tables.token_bytes[token_id]
            self._offsets.append(len(self._text))
        return self._text

    def _rate(self, token_id: int, kind: Hashable, prior: float) -> Guess:
        right, total = self._tables.hit_rates.get(kind, (0.0, 0.0))
        return Guess((right + 4 * prior) / (total + 4), token_id, kind)
