"""What goes into the engine and what comes out."""

from dataclasses import dataclass, field
from typing import Literal

from decoding.constraints.matcher import Matcher
from decoding.sampling import Logprobs, Sampling

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Job:
    """One reply to generate. The prompt and `max_tokens` together must fit the model's context."""

    prompt_ids: list[int]
    max_tokens: int
    sampling: Sampling
    matcher: Matcher | None = None  # at the grammar's start; the engine works on copies
    topic: str = ""  # earlier replies on the same topic feed the drafts
    min_tokens: int = 0
    ignore_end: bool = False  # go on past an end token; a grammar still ends where it ends


@dataclass(frozen=True, slots=True)
class Output:
    """A job's new tokens, the end token included. The last output has a finish reason or an error."""

    job_id: int
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)  # one for each token, if asked for
    num_cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    error: Exception | None = None
