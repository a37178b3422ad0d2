"""One reply in progress: the tokens known, the tokens computed, and where its grammar stands."""

from dataclasses import dataclass
from typing import Literal

from decoding.constraints.constraint import Constraint
from decoding.engine.pages import PageTable
from decoding.job import FinishReason, Job, Origin, Output
from decoding.sampling import Logprobs


@dataclass(slots=True)
class Advance:
    """A picked token, the forced tokens behind it, and where they lead."""

    token_ids: list[int]
    matcher: Constraint | None
    finish_reason: FinishReason | None


class Sequence:
    def __init__(self, job_id: int, job: Job, end_ids: frozenset[int]) -> None:
        self.job_id = job_id
        self.job = job
        self.end_ids = end_ids
        self.token_ids = job.prompt_ids + job.reply_ids
        self.num_prompt_tokens = len(job.prompt_ids)
        self.max_length = self.num_prompt_tokens + job.max_tokens
        self.wants_logprobs = job.sampling.num_top_logprobs is not None
        self.num_computed = 0  # tokens whose keys and values are in the pages
        self.num_reported = len(self.token_ids)
        self.num_cached_tokens: int | None = None  # set when first admitted
        self.table = PageTable()
        self.matcher: Constraint | None = None
        self.finish_reason: FinishReason | None = None
        self.num_steps = 0  # that picked tokens
        self._origins: list[Origin] = []  # of the tokens not yet reported
        self.apply(self.advance(job.matcher, [], len(self.token_ids)), "forced")

    @property
    def num_needed(self) -> int:
        """Tokens to compute before the next pick. A finished reply waits only for its last logprobs."""
        return len(self.token_ids) - (self.finish_reason is not None)

    @property
    def is_done(self) -> bool:
        return self.finish_reason is not None and self.num_reported == len(self.token_ids)

    def advance(self, matcher: Constraint | None, picked: list[int], position: int) -> Advance:
        """What follows from picking a token, or none, at this position. Drafts and real picks both use this."""
        token_ids = picked
        has_ended = bool(picked) and picked[0] in self.end_ids
        if matcher is None:
            has_ended = has_ended and not self.job.ignore_end
        elif not has_ended:
            matcher = matcher.copy()
            matcher.consume(picked)
            token_ids = picked + matcher.jump_forward()
            if has_ended := matcher.is_finished:
                token_ids.append(min(self.end_ids))
        room = self.max_length - position
        if has_ended and len(token_ids) <= room:
            return Advance(token_ids, matcher, "stop")
        return Advance(token_ids[:room], matcher, "length" if len(token_ids) >= room else None)

    def apply(self, advance: Advance, first_kind: Literal["sampled", "forced", "drafted"]) -> None:
        if self.job.is_traced:
            self._origins += [
                Origin("forced" if i else first_kind, self.num_steps) for i in range(len(advance.token_ids))
            ]
        self.token_ids += advance.token_ids
        self.matcher, self.finish_reason = advance.matcher, advance.finish_reason

    def report(self, logprobs: list[Logprobs]) -> Output | None:
        """The tokens not yet reported. Where logprobs are wanted, a token waits until it has them."""
        start = self.num_reported
        self.num_reported = start + len(logprobs) if self.wants_logprobs else len(self.token_ids)
        if self.num_reported == start:
            return None
        origins, self._origins = self._origins[: self.num_reported - start], self._origins[self.num_reported - start :]
        return Output(
            self.job_id,
            self.token_ids[start : self.num_reported],
            logprobs,
            self.num_cached_tokens or 0,
            self.finish_reason if self.is_done else None,
            origins=origins,
        )
