"""The one stream of events that every wire protocol translates from."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    """Unless the request streams arguments, this comes only once the whole call has passed its check."""

    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """More JSON text for the latest call."""

    text: str


@dataclass(frozen=True, slots=True)
class TokenScore:
    token: bytes
    logprob: float
    top: list[tuple[bytes, float]]


@dataclass(frozen=True, slots=True)
class TurnEnd:
    reason: Literal["stop", "calls", "length"]
    num_tokens: int
    num_reasoning_tokens: int
    num_cached_tokens: int


Event = Reasoning | Text | CallStart | CallArguments | TokenScore | TurnEnd
