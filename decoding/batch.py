"""One step's work for the model, as plain data."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from decoding.sampling import Logprobs, Sampling


class DeviceLostError(Exception):
    """The device has failed for good, so no step can run any more."""


class TokenFilter(Protocol):
    def allows(self, token_id: int) -> bool: ...

    def mask(self) -> bytes:
        """One bit for each token id, lowest bit first, set where the token is allowed."""


@dataclass(slots=True)
class Segment:
    """Consecutive tokens of one sequence. Prompt, forced and drafted tokens look the same here."""

    token_ids: list[int]
    start: int  # position of the first token; keys and values before it are already in the pages
    page_ids: Sequence[int]  # covers at least start + len(token_ids) positions
    # Of recurrent layers, after `start` tokens. The runner moves it on in place; the engine only copies it.
    state: dict[str, Any] = field(default_factory=dict)
    # If set, the one token is not known yet: it is the pick of this sample point of the step in flight.
    pending_pick: int | None = None


@dataclass(slots=True)
class SamplePoint:
    """A place in the step at which a token is picked."""

    row: int  # the token, counted over all segments, whose logits decide
    sampling: Sampling
    reply_index: int  # with the seed, all that the random draw depends on
    allowed: TokenFilter | None = None
    banned_ids: Collection[int] = ()
    context_ids: Sequence[int] = ()  # prompt and reply so far; filled only for penalties
    forced_id: int | None = None  # the only allowed token: nothing is picked, but it is scored
    reports_overrule: bool = False
    may_skip_mask: bool = False  # the engine checks the pick, and asks again in its next step if it is not allowed


@dataclass(slots=True)
class Batch:
    """Segments may share pages, but only whole ones, and each slot is written by one segment at most."""

    segments: list[Segment]
    sample_points: list[SamplePoint]


class Pick(NamedTuple):
    token_id: int
    logprobs: Logprobs | None
    # The likeliest forbidden token, if the forbidden ones hold most of the probability. That is judged on the model's
    # own logits, at the sampling temperature or at 1 if that is lower. Under greedy decoding, the top token decides.
    wanted_id: int | None = None


class Picks(Protocol):
    """A step's result, by index into its sample points. Reading one raises if that point alone has failed."""

    def __getitem__(self, index: int, /) -> Pick: ...


class StepResult(NamedTuple):
    picks: Picks
    device_s: float


class Runner(Protocol):
    """What the engine needs of a model."""

    @property
    def page_size(self) -> int: ...

    @property
    def num_pages(self) -> int: ...

    @property
    def max_states(self) -> int | None:
        """How many recurrent states there is memory for, running and kept. None without recurrent layers."""

    @property
    def max_steps_in_flight(self) -> int:
        """2 if the host is free while a step runs, and otherwise 1."""

    def submit(self, batch: Batch) -> None:
        """Queue a step. Each layer stores all segments' keys and values before any segment reads.

        Steps run strictly in order. So a step may read pages that the one in flight has yet to fill, and pages that
        the one in flight still uses may be handed to it.
        """

    def collect(self) -> StepResult:
        """Wait for the oldest step. If this or `submit` raises, all steps in flight are over and lost."""
