"""What goes into the engine and what comes out."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from decoding.constraints.constraint import Constraint
from decoding.sampling import Logprobs, Sampling

FinishReason = Literal["stop", "length"]


class Origin(NamedTuple):
    """How a token came about: sampled, forced by jump-forward, or sampled and equal to its speculative draft."""

    kind: Literal["sampled", "forced", "drafted"]
    step: int  # how many steps had picked tokens for the job by then


@dataclass(frozen=True, slots=True)
class Job:
    """One reply to generate. The prompt and `max_tokens` together must fit the model's context."""

    prompt_ids: list[int]
    max_tokens: int
    sampling: Sampling
    matcher: Constraint | None = None  # the engine works on copies
    draft_key: str = ""  # earlier replies with the same key feed the drafts
    min_tokens: int = 0
    ignore_end: bool = False  # go on past an end token; only without a matcher
    cache_scope: str = ""  # jobs share cached prefixes and drafts only within one
    is_traced: bool = False
    # Report where the constraint overrules the model. Forced tokens then need logits too, except those
    # within one of `frame_texts`: the call format's markers and separators.
    reports_overrules: bool = False
    frame_texts: tuple[bytes, ...] = ()
    # The reply's opening, if it is being resumed. `max_tokens` counts it, and the matcher stands after it.
    reply_ids: list[int] = field(default_factory=list)
    forced_ids: list[int] = field(default_factory=list)  # follow `reply_ids` as if the constraint had forced them


@dataclass(frozen=True, slots=True)
class Output:
    """A job's new tokens, the end token included. The last output has a finish reason or an error."""

    job_id: int
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)  # one for each token, if asked for
    num_cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    origins: list[Origin] = field(default_factory=list)  # one for each token, if the job is traced
    # By index into `token_ids`: the token that the model wanted there, where the constraint overruled it.
    wanted_ids: dict[int, int] = field(default_factory=dict)
