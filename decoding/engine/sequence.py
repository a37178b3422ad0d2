"""One reply in progress: the tokens known, the tokens computed, and where its grammar stands."""

import struct
from collections import deque
from dataclasses import dataclass
from typing import Literal

import numpy as np

from decoding.batch import Pick
from decoding.constraints.constraint import Constraint
from decoding.engine.pages import PageTable
from decoding.job import FinishReason, Job, Origin, Output
from decoding.sampling import Logprobs
from decoding.vocabulary import Vocabulary


@dataclass(slots=True)
class Advance:
    """A picked token, the jump-forward tokens behind it, and where they lead."""

    token_ids: list[int]
    matcher: Constraint | None
    finish_reason: FinishReason | None
    scored_positions: list[int]  # of the forced tokens that need the model's logits


class Sequence:
    def __init__(self, job_id: int, job: Job, matcher: Constraint | None, vocabulary: Vocabulary) -> None:
        # Three times as fast as numpy's own conversion of a list.
        self.prompt_array = np.frombuffer(struct.pack(f"={len(job.prompt_ids)}i", *job.prompt_ids), np.int32)
        if not 0 <= self.prompt_array.min() <= self.prompt_array.max() < vocabulary.num_tokens:
            raise ValueError("the prompt has a token id that the model lacks")
        self.job_id = job_id
        self.job = job
        self._vocabulary = vocabulary
        self.end_ids = vocabulary.end_ids
        self.token_ids = job.prompt_ids + job.reply_ids
        self.num_prompt_tokens = len(job.prompt_ids)
        self.max_length = self.num_prompt_tokens + job.max_tokens
        self.num_computed = 0  # tokens whose keys and values are in the KV cache, or in a step in flight
        self.num_steps_in_flight = 0  # that pick tokens
        self.num_reported = len(self.token_ids)
        self.num_cached_tokens: int | None = None  # set when first admitted
        self.table = PageTable()
        self.matcher: Constraint | None = None
        self.finish_reason: FinishReason | None = None
        self.num_steps = 0  # that picked tokens
        self.unscored_positions: deque[int] = deque()  # no token is reported from the first of these on
        self._scores_all = job.sampling.num_top_logprobs is not None or job.is_traced
        self._masks_optional_from = self.num_prompt_tokens + _num_needed_masks(job)
        # Of the tokens not yet reported.
        self._origins: list[Origin] = []
        self._logprobs: list[Logprobs] = []
        self._wanted_ids: dict[int, int] = {}
        self.apply(self.advance(matcher, job.forced_ids, len(self.token_ids), is_picked=False), "forced")

    @property
    def num_needed(self) -> int:
        """Tokens to compute before the next pick. A finished reply waits only for its last scores."""
        return self.unscored_positions[-1] if self.finish_reason else len(self.token_ids)

    def is_mask_optional(self, position: int) -> bool:
        """Whether a pick that is made without the mask, and turns out to be allowed, says all that is needed."""
        return position >= self._masks_optional_from

    def pick_again(self, position: int) -> None:
        """A pick without its mask was forbidden. That costs a step, so from now on this reply gets all its masks."""
        self.num_computed, self._masks_optional_from = position - 1, self.max_length

    def advance(self, matcher: Constraint | None, given: list[int], position: int, is_picked: bool = True) -> Advance:
        """Write the given tokens at this position, and jump forward. Drafts and real picks both use this."""
        token_ids = given
        has_ended = bool(given) and given[-1] in self.end_ids
        if matcher is None:
            has_ended = has_ended and not self.job.ignore_end
        elif not has_ended:
            matcher = matcher.copy()
            matcher.consume(given)
            token_ids = given + matcher.jump_forward()
            if has_ended := matcher.is_finished:
                token_ids.append(min(self.end_ids))
        room = self.max_length - position
        finish_reason: FinishReason | None = None
        if has_ended and len(token_ids) <= room:
            finish_reason = "stop"
        elif len(token_ids) >= room:
            token_ids, finish_reason = token_ids[:room], "length"
        scored = []
        if self._scores_all:
            scored = list(range(position + is_picked, position + len(token_ids)))
        elif self.job.reports_overrules and len(token_ids) > len(given):
            scored = [position + index for index in self._content_indexes(token_ids) if index >= len(given)]
        return Advance(token_ids, matcher, finish_reason, scored)

    def apply(self, advance: Advance, first_kind: Literal["sampled", "forced", "drafted"]) -> None:
        if self.job.is_traced:
            self._origins += [
                Origin("forced" if i else first_kind, self.num_steps) for i in range(len(advance.token_ids))
            ]
        self.token_ids += advance.token_ids
        self.unscored_positions += advance.scored_positions
        self.matcher, self.finish_reason = advance.matcher, advance.finish_reason

    def record(self, position: int, pick: Pick) -> None:
        """Keep what the model said of the token at this position. Positions must come in order."""
        if pick.logprobs is not None:
            self._logprobs.append(pick.logprobs)
        if pick.wanted_id is not None:
            self._wanted_ids[position - self.num_reported] = pick.wanted_id

    def report(self) -> Output | None:
        """The tokens not yet reported, up to the first that still waits for its score."""
        start = self.num_reported
        self.num_reported = self.unscored_positions[0] if self.unscored_positions else len(self.token_ids)
        if (num_tokens := self.num_reported - start) == 0:
            return None
        output = Output(
            self.job_id,
            self.token_ids[start : self.num_reported],
            self._logprobs,
            self.num_cached_tokens or 0,
            None if self.unscored_positions else self.finish_reason,
            origins=self._origins[:num_tokens],
            wanted_ids=self._wanted_ids,
        )
        self._origins, self._logprobs, self._wanted_ids = self._origins[num_tokens:], [], {}
        return output

    def _content_indexes(self, token_ids: list[int]) -> list[int]:
        """The tokens that could be part of a name, a key or a value, or that end one."""
        pieces = list(map(self._vocabulary.spell, token_ids))
        text = b"".join(pieces)
        for frame in self.job.frame_texts:
            text = text.replace(frame, bytes(len(frame)))
        indexes, start = [], 0
        for index, (token_id, piece) in enumerate(zip(token_ids, pieces, strict=True)):
            if token_id in self.end_ids:  # an answer that is a bare number has nothing else to end it
                is_content = text[start - 1 : start].isdigit()
            else:
                is_content = any(text[start : start + len(piece)])
            if is_content:
                indexes.append(index)
            start += len(piece)
        return indexes


def _num_needed_masks(job: Job) -> int:
    """How many of a reply's first tokens cannot be picked without their masks."""
    sampling = job.sampling
    if not job.reports_overrules:
        return job.max_tokens if sampling.has_cutoffs else 0
    # Only the model's own top token shows that nothing was overruled.
    is_top_picked = sampling.is_greedy and not (sampling.logit_bias or sampling.has_penalties)
    return job.min_tokens if is_top_picked else job.max_tokens
