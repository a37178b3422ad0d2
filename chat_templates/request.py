"""The internal request that every protocol translates to: a conversation, and what the next turn may hold."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import msgspec
from pydantic_core import from_json

TOOL_NAME_PATTERN = r"^[A-Za-z0-9_.:/-]{1,128}$"

Role = Literal["system", "user", "assistant", "tool"]
# What to do when the model wants a value that its schema forbids: tell it and ask again, fail, or let the mask decide.
OnConflict = Literal["retry", "error", "force"]
# The part of a request that a RequestError is about. Each protocol has its own field name for these.
Subject = Literal["messages", "tools", "tool_choice", "answer", "template_options", "logit_bias"]


class RequestError(Exception):
    """The request cannot be served as it stands, and sending it again will not help."""

    conflicts: tuple[Any, ...] = ()  # the `events.Conflict`s of a turn that failed

    def __init__(self, message: str, subject: Subject, code: str | None = None, index: int | None = None) -> None:
        super().__init__(message)
        self.subject = subject
        self.code = code
        self.index = index  # which of the tools


class ContextOverflowError(RequestError):
    def __init__(self, num_tokens: int, max_tokens: int, is_exact: bool = True) -> None:
        # Clients recognise an overflow by these opening words.
        message = (
            f"This model's maximum context length is {max_tokens} tokens. The prompt has "
            f"{'' if is_exact else 'at least '}{num_tokens} tokens, which leaves no room for a reply."
        )
        super().__init__(message, "messages", "context_length_exceeded")
        self.num_tokens = num_tokens
        self.max_tokens = max_tokens


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str  # JSON text; in a client's history it may be broken


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # the call that a tool message answers
    name: str = ""  # of the speaker, where several share a role


@dataclass(frozen=True)
class SchemaNote:
    """Tells the client that a schema was not taken as it was written."""

    tool: str | None  # None for the schema of a JSON answer
    path: str  # a JSON pointer into the schema
    keyword: str
    action: Literal["reread", "masked_out"]
    message: str


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] = field(  # by default it takes no arguments
        default_factory=lambda: {"type": "object", "properties": {}, "additionalProperties": False}
    )
    is_strict: bool = False  # keys come in schema order
    input_grammar: str | None = None  # in Lark, for the one string that a free-text tool takes

    @cached_property
    def digest(self) -> bytes:
        """A cache key. Unlike `==`, it tells apart the order of keys, and 1 from 1.0 and true."""
        fields = (self.name, self.description, self.parameters, self.is_strict, self.input_grammar)
        return hashlib.sha256(msgspec.json.encode(fields)).digest()


def tools_digest(tools: Iterable[Tool]) -> bytes:
    return hashlib.sha256(b"".join(tool.digest for tool in tools)).digest()


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    names: tuple[str, ...] | None = None  # None allows every tool; the prompt shows them all either way
    is_parallel: bool = True
    max_repeats: int | None = None  # a tool is masked once the history ends in this many equal calls and results


@dataclass(frozen=True)
class JsonAnswer:
    """Text, where the turn has any, must be one JSON value."""

    schema: dict[str, Any] | None = None  # None takes any object
    description: str | None = None
    is_strict: bool = False


@dataclass(frozen=True)
class PatternAnswer:
    """The turn's text must match a regular expression, be one of some texts, or fit a GBNF or Lark grammar."""

    kind: Literal["regex", "choice", "grammar"]
    sources: tuple[str, ...]  # one, unless they are choices


@dataclass(frozen=True)
class TurnRequest:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    answer: JsonAnswer | PatternAnswer | None = None
    stop_strings: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    streams_arguments: bool = False  # send a call's fragments before it is complete and checked
    template_options: dict[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None  # "none" turns reasoning off
    thinking_budget: int | None = None  # tokens of reasoning, after which it is closed
    adds_generation_prompt: bool = True
    continues_last_message: bool = False
    on_conflict: OnConflict | None = None  # None takes the server's default


def decode_arguments(arguments: str) -> dict[str, Any]:
    """Templates need a mapping. Arguments that are not one stay visible, so that the model can correct them."""
    try:
        decoded = from_json(arguments.strip() or "{}")
    except ValueError:
        decoded = arguments
    if decoded is None:
        return {}
    return decoded if isinstance(decoded, dict) else {"invalid_arguments": arguments}


def thinking_budget(request: TurnRequest) -> int | None:
    """The most tokens of reasoning. It is 0 when reasoning is off, as some templates have no switch for it."""
    is_off = not request.template_options.get("enable_thinking", request.reasoning_effort != "none")
    return 0 if is_off else request.thinking_budget
