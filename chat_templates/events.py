"""The one stream of events that every protocol translates from."""

from dataclasses import dataclass
from typing import Any, Literal

Outcome = Literal[
    "respelled",  # written in the valid spelling
    "completed",  # the model added a missing part
    "dropped",  # an answer's extra key, or a null, was left out
    "corrected",  # once told, the model wrote something valid
    "withdrawn",  # the call was not made, and the reply's text says so
    "failed",  # the reply ended in an error, or at the token limit
]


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
    # A "conflict" entry has no token: it marks the place of one, and `wanted` is all that the model wrote there.
    kind: Literal["sampled", "forced", "drafted", "conflict"]
    step: int
    wanted: bytes | None  # the model's own token, if the mask overruled it


@dataclass(frozen=True, slots=True)
class Conflict:
    """The model wanted a name, a key or a value that the schema forbids."""

    tool: str | None  # as the model named it; None in a JSON answer
    path: str  # a JSON pointer into the arguments or the answer
    keyword: str  # the rule in the way, such as "maximum"; "name" if there is no such tool
    message: str
    wanted: Any  # a JSON value; None also where the model left something out
    outcome: Outcome
    delivered: Any = None  # the value at `path` in the end, if any


@dataclass(frozen=True, slots=True)
class TurnEnd:
    reason: Literal["stop", "calls", "length"]
    num_tokens: int
    num_reasoning_tokens: int
    num_cached_tokens: int
    has_dropped_call: bool = False  # one was cut off
    stop_string: str | None = None  # that ended the turn
    conflicts: tuple[Conflict, ...] = ()
    num_added_prompt_tokens: int = 0  # that retries after conflicts added to the prompt
    is_context_full: bool = False  # the context, and not the request's limit, made the reason "length"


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
