"""Turns a reply's token ids into events, one token at a time, so that steps of any size give the same events."""

from collections.abc import Callable
from typing import Literal

from chat_templates.events import CallArguments, CallStart, Event, Reasoning, Text
from chat_templates.formats.hermes import HermesFormat
from chat_templates.grammar import TurnGrammar
from chat_templates.markers import Marker, Thinking
from chat_templates.request import RequestError, TurnRequest
from chat_templates.text_stream import TextStream, open_ending
from decoding.constraints.schema import Violation
from decoding.vocabulary import Vocabulary


class CheckError(RequestError):
    """A finished call or answer breaks its schema. It has not been released."""

    def __init__(self, tool_name: str | None, violation: Violation) -> None:
        what = "The answer" if tool_name is None else f"The call to '{tool_name}'"
        path = "".join(f"/{part}" for part in violation.path) or "the top level"
        message = f"{what} failed its schema's '{violation.keyword}' at {path}: {violation.message}"
        if tool_name is None:
            super().__init__(message, "answer", "json_validate_failed")
        else:
            super().__init__(message, "tools", "tool_call_failed")


class TurnParser:
    """A state machine. Each `_read` method takes what it can from the buffer, and may hand over to another."""

    def __init__(
        self,
        request: TurnRequest,
        grammar: TurnGrammar,
        thinking: Thinking | None,
        call_format: HermesFormat,
        vocabulary: Vocabulary,
    ) -> None:
        self._request = request
        self._grammar = grammar
        self._thinking = thinking
        self._format = call_format
        self._token_bytes = vocabulary.token_bytes
        markers = [thinking.opener, thinking.closer] if thinking else []
        self._openers: list[Marker] = [call_format.opener] if grammar.tool_schemas else []
        if self._openers:
            markers += [call_format.opener, call_format.closer]
        self._spellings = {m.token_id: m.spelling for m in markers if m.token_id is not None}
        self._buffer = bytearray()
        self._events: list[Event] = []
        self._stream = TextStream()
        self._num_sent: int | None = None  # bytes of the current call or answer; None before a call's start is sent
        self._read: Callable[[], None] = self._read_opening
        self.num_calls = 0
        self.num_reasoning_tokens = 0
        self.has_stopped = False  # at one of the request's stop strings or tokens
        if thinking is None:
            self._begin_body(follows_tag=False)
        elif thinking.is_open:
            self._begin_reasoning()

    def feed(self, token_id: int) -> list[Event]:
        """The end token is not fed."""
        if token_id in self._request.stop_token_ids and self._read == self._read_text:
            self.has_stopped = True
            return []
        self.num_reasoning_tokens += self._read == self._read_reasoning
        self._buffer += self._spellings.get(token_id) or self._token_bytes[token_id]
        read = None
        while read != self._read:
            read = self._read
            read()
        return self._take_events()

    def finish(self, reason: Literal["stop", "length"]) -> list[Event]:
        """A call that was cut off is dropped. Closing it would make half a path look valid."""
        if self._read == self._read_reasoning:
            self._emit(Reasoning, self._stream.push(self._take_text()) + self._stream.flush())
        elif self._read in (self._read_text, self._read_opening):
            text = self._stream.push(b"" if self._stream.has_stopped else self._take_text()) + self._stream.flush()
            self._emit(Text, text.rstrip() if self.num_calls else text)
        elif self._read == self._read_answer and reason == "stop":
            assert self._grammar.answer_schema is not None
            if violation := self._grammar.answer_schema.check(bytes(self._buffer)):
                raise CheckError(None, violation)
            self._send(Text, 0, len(self._buffer))
        return self._take_events()

    def _read_opening(self) -> None:
        assert self._thinking is not None
        opener = self._thinking.opener.spelling
        if self._buffer.startswith(opener):
            del self._buffer[: len(opener)]
            self._begin_reasoning()
        elif not opener.startswith(self._buffer):
            self._begin_body(follows_tag=False)

    def _begin_reasoning(self) -> None:
        self._stream, self._read = TextStream(strips_start=True, holds_space=True), self._read_reasoning

    def _read_reasoning(self) -> None:
        assert self._thinking is not None
        if self._read_until([self._thinking.closer], Reasoning):
            self._begin_body(follows_tag=True)

    def _begin_body(self, follows_tag: bool) -> None:
        if self._grammar.answer_schema is not None or self._request.tool_choice.mode == "required":
            self._read = self._read_gap
            return
        stops, has_calls = self._request.stop_strings, bool(self._openers)
        self._stream, self._read = (TextStream(stops, strips_start=follows_tag, holds_space=has_calls), self._read_text)

    def _read_text(self) -> None:
        if self._read_until(self._openers, Text):
            self._begin_call()
        self.has_stopped = self._stream.has_stopped

    def _read_gap(self) -> None:
        """In a turn without free text, what follows whitespace is a call or the answer."""
        self._buffer = self._buffer.lstrip()
        opener = self._format.opener.spelling
        if self._buffer.startswith(opener):
            del self._buffer[: len(opener)]
            self._begin_call()
        elif not opener.startswith(self._buffer):
            self._stream, self._num_sent, self._read = TextStream(), 0, self._read_answer

    def _read_answer(self) -> None:
        assert self._grammar.answer_schema is not None
        if not self._grammar.answer_schema.needs_check:
            self._send(Text, 0, len(self._buffer))

    def _begin_call(self) -> None:
        self._stream, self._num_sent, self._read = TextStream(), None, self._read_call

    def _read_call(self) -> None:
        call = self._format.read(self._buffer)
        if call is None:
            return
        schema = self._grammar.tool_schemas[call.name]
        if call.end is None and (schema.needs_check or not self._request.streams_arguments):
            return
        if call.end is not None and (violation := schema.check(bytes(self._buffer[call.arguments]))):
            raise CheckError(call.name, violation)
        if self._num_sent is None:
            self._events.append(CallStart(call.name))
        self._send(CallArguments, call.arguments.start, call.arguments.stop)
        if call.end is not None:
            del self._buffer[: call.end]
            self.num_calls += 1
            self._begin_body(follows_tag=True)

    def _send(self, kind: type[Text | CallArguments], start: int, stop: int) -> None:
        """Send what is new of the JSON text in this part of the buffer."""
        self._emit(kind, self._stream.push(bytes(self._buffer[start + (self._num_sent or 0) : stop])))
        self._num_sent = stop - start

    def _read_until(self, markers: list[Marker], kind: type[Text | Reasoning]) -> bool:
        """Send the text that lies before any of the markers. True if a marker was reached, and taken."""
        spellings = [marker.spelling for marker in markers]
        for spelling in spellings:
            if (at := self._buffer.find(spelling)) >= 0:
                text = self._stream.push(self._take_text(at))
                self._emit(kind, (text + self._stream.flush()).rstrip())
                del self._buffer[: len(spelling)]
                return not self._stream.has_stopped
        self._emit(kind, self._stream.push(self._take_text(open_ending(bytes(self._buffer), spellings))))
        return False

    def _take_text(self, num_bytes: int | None = None) -> bytes:
        """A marker token that means nothing at this place reads as its name."""
        text = bytes(self._buffer[:num_bytes])
        del self._buffer[:num_bytes]
        return text.replace(b"\xff", b"")

    def _emit(self, kind: type[Text | Reasoning | CallArguments], text: str) -> None:
        if text:
            self._events.append(kind(text))

    def _take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events
