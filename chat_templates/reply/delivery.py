"""Decides when an attempt's events may go out, and remembers what has."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from chat_templates.events import Conflict, Event
from chat_templates.formats.arguments.as_json import outline_json
from chat_templates.reply.conflicts.reviews import Review
from chat_templates.reply.outbox import Outbox
from chat_templates.reply.parser import StreamedValue, TurnParser
from chat_templates.reply.reply_tokens import ReplyTokens
from chat_templates.request import Call
from decoding.job import FinishReason

# Sees the tool's name and the value of each finished call or answer before it goes out. May raise ConflictError.
CheckValue = Callable[[str | None, Any], None]


class SentPrefix(NamedTuple):
    """The part of a call or an answer that has been streamed. A retry must go on from it."""

    token_ids: list[int]
    num_sent: int  # as `Outbox` counts
    reviews: list[Review]  # of the repairs in it


class Delivery:
    def __init__(self, tokens: ReplyTokens, check_value: CheckValue | None, prefix: SentPrefix | None) -> None:
        self._tokens = tokens
        self._check_value = check_value
        self._prefix = prefix  # that an earlier attempt has sent, until its call is whole
        self._streamed_value: StreamedValue | None = None
        self.outbox = Outbox(prefix.num_sent if prefix else 0)
        self.reviews = list(prefix.reviews) if prefix else []  # for the open call or answer
        self.num_fixed_bytes = 0  # of the reply, that have been sent and can no longer be taken back
        self.calls: list[Call] = []  # that have gone out whole
        self.conflicts: list[Conflict] = []

    def release(self, parser: TurnParser) -> list[Event]:
        """After each token. Raises ConflictError."""
        if parser.num_calls > len(self.calls):
            self._review(parser)
            name, arguments = parser.last_value
            self.calls.append(Call("", name or "", arguments.decode()))
            self._prefix = None
        elif self._is_holding(parser):
            return []
        self.num_fixed_bytes = max(self.num_fixed_bytes, parser.num_fixed_bytes)
        self._streamed_value = parser.streamed_value
        return self.outbox.take(self._tokens.num_before(self.num_fixed_bytes))

    def finish(self, parser: TurnParser, reason: FinishReason) -> list[Event]:
        """Raises CheckError or ConflictError."""
        self.outbox.add(parser.finish(reason))
        if reason == "stop" and parser.is_in_answer:
            self._review(parser)
        elif self._is_holding(parser):
            self.outbox.go_back(0)
        elif parser.is_in_answer and self.reviews:  # it is cut off, but its repairs have been sent
            self._list(self._reviewed(outline_json(parser.open_text or parser.last_value[1]).value))
        return self.outbox.take(len(self._tokens.ids))

    def sent_prefix(self) -> SentPrefix | None:
        if (value := self._streamed_value) is None:
            return self._prefix
        text = bytes(self._tokens.text[value.start :])
        sent = text[: self.num_fixed_bytes - value.start]
        num_sent = len(sent.decode(errors="ignore")) + bool(value.head)
        # With the sign that ends a number, or the retry could add digits to it.
        is_in_number = sent[-1:].isdigit() and text[len(sent) : len(sent) + 1] in (b",", b"}", b"]")
        token_ids = self._tokens.encode(value.head + text[: len(sent) + is_in_number])
        return SentPrefix(token_ids, num_sent, [] if value.head else self.reviews)  # a call is held from its repair on

    def _is_holding(self, parser: TurnParser) -> bool:
        """What may yet be refused is not streamed. A review can refuse a call, but not an answer."""
        if self._check_value is not None:
            return parser.is_in_call or parser.is_in_answer
        return bool(self.reviews) and parser.is_in_call

    def _review(self, parser: TurnParser) -> None:
        if self.reviews or self._check_value:
            tool_name, text = parser.last_value
            conflicts = self._reviewed(value := json.loads(text))
            if self._check_value is not None:
                self._check_value(tool_name, value)
            self._list(conflicts)

    def _reviewed(self, value: Any) -> list[Conflict]:
        conflicts = [conflict for review in self.reviews if (conflict := review(value))]
        # A retry may repeat a repair from just behind the prefix.
        return [c for i, c in enumerate(conflicts) if self._prefix is None or c not in conflicts[:i]]

    def _list(self, conflicts: list[Conflict]) -> None:
        self.conflicts += conflicts
        self.reviews = []
