"""The one stream of events that every wire protocol translates from."""

from dataclasses import dataclass
from typing import Literal

from decoding.job import Origin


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
class TokenTrace:
    token: bytes
    origin: Origin
    wanted: bytes | None  # the model's likeliest token, if the mask ruled that out


@dataclass(frozen=True, slots=True)
class TurnEnd:
    reason: Literal["stop", "calls", "length"]
    num_tokens: int
    num_reasoning_tokens: int
    num_cached_tokens: int
    has_dropped_call: bool = False  # one was cut off
    stop_string: str | None = None  # that ended the turn


Event = Reasoning | Text | CallStart | CallArguments | TokenScore | TokenTrace | TurnEnd


def joined(events: list[Event]) -> list[Event]:
    """With neighbouring pieces of text as one, and the reports on tokens first."""
    reports = [event for event in events if isinstance(event, TokenScore | TokenTrace)]
    rest: list[Event] = []
    for event in events:
        if isinstance(event, Text | Reasoning | CallArguments) and rest and isinstance(last := rest[-1], type(event)):
            rest[-1] = type(event)(last.text + event.text)
        elif not isinstance(event, TokenScore | TokenTrace):
            rest.append(event)
    return [*reports, *rest]
