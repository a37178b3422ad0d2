"""What goes into the engine and what comes out, as plain data that can cross to another process."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from decoding.constraints.constraint import GrammarError
from decoding.constraints.spec import ConstraintSpec
from decoding.sampling import Logprobs, Sampling, SamplingError

FinishReason = Literal["stop", "length"]

# A client is told of these in words of their own.
_KNOWN_ERRORS = (GrammarError, SamplingError, MemoryError)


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
    constraint: ConstraintSpec | None = None
    draft_key: str = ""  # earlier replies with the same key feed the drafts
    min_tokens: int = 0
    ignore_end: bool = False  # go on past an end token; only without a constraint
    cache_scope: str = ""  # jobs share cached prefixes and drafts only within one
    is_traced: bool = False
    # Report where the constraint overrules the model. Forced tokens then need logits too, except those
    # within one of `frame_texts`: the call format's markers and separators.
    reports_overrules: bool = False
    frame_texts: tuple[bytes, ...] = ()
    # The reply's opening, if it is being resumed. `max_tokens` counts it, and the constraint must allow it.
    reply_ids: list[int] = field(default_factory=list)
    forced_ids: list[int] = field(default_factory=list)  # follow `reply_ids` as if the constraint had forced them
    bans: frozenset[bytes] = frozenset()  # texts that must not follow `reply_ids`; only with a constraint


@dataclass(frozen=True, slots=True)
class JobError:
    """Why a job has failed."""

    kind: str  # the name of the exception's class
    message: str

    @classmethod
    def of(cls, error: Exception) -> "JobError":
        kind = next((known for known in _KNOWN_ERRORS if isinstance(error, known)), type(error))
        return cls(kind.__name__, str(error).encode(errors="replace").decode())

    def as_exception(self) -> Exception:
        kind = next((known for known in _KNOWN_ERRORS if known.__name__ == self.kind), None)
        return kind(self.message) if kind else RuntimeError(f"{self.kind}: {self.message}")


@dataclass(frozen=True, slots=True)
class Output:
    """A job's new tokens, the end token included. The last output has a finish reason or an error."""

    job_id: int
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)  # one for each token, if asked for
    num_cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    error: JobError | None = None
    origins: list[Origin] = field(default_factory=list)  # one for each token, if the job is traced
    # By index into `token_ids`: the token that the model wanted there, where the constraint overruled it.
    wanted_ids: dict[int, int] = field(default_factory=dict)
