"""Turns a reply's token ids into events, one token at a time, so that steps of any size give the same events."""

from collections.abc import Callable

from chat_templates.events import CallArguments, CallStart, Event, Reasoning, Text
from chat_templates.formats.hermes import HermesFormat
from chat_templates.grammar import TurnGrammar
from chat_templates.markers import Marker, Thinking
from chat_templates.repeated_keys import KeyWatcher
from chat_templates.request import RequestError, TurnRequest
from chat_templates.runaways import RunawayWatcher
from chat_templates.text_stream import TextStream, open_ending
from decoding.constraints.constraint import GrammarError
from decoding.constraints.schema import Schema, Violation
from decoding.job import FinishReason
from decoding.vocabulary import Vocabulary


class CheckError(RequestError):
    """A call or an answer breaks its schema. The offending part has not been sent."""

    def __init__(self, tool_name: str | None, violation: Violation, offset: int) -> None:
        what = "The answer" if tool_name is None else f"The call to '{tool_name}'"
        path = "".join(f"/{part}" for part in violation.path) or "the top level"
        message = f"{what} failed its schema's '{violation.keyword}' at {path}: {violation.message}"
        if tool_name is None:
            super().__init__(message, "answer", "json_validate_failed")
        else:
            super().__init__(message, "tools", "tool_call_failed")
        # In bytes of the reply, as `Vocabulary.spell` writes its tokens.
        self.span = (offset + violation.span[0], offset + violation.span[1])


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
        self._vocabulary = vocabulary
        markers = [thinking.opener, thinking.closer] if thinking else []
        self._openers: list[Marker] = [call_format.opener] if grammar.tool_schemas else []
        if self._openers:
            markers += [call_format.opener, call_format.closer]
        self._spellings = {m.token_id: m.spelling for m in markers if m.token_id is not None}
        self._buffer = bytearray()
        self._num_bytes = 0  # of the whole reply
        self._events: list[Event] = []
        self._stream = TextStream()
        self._runaways = RunawayWatcher()
        self._keys = KeyWatcher()
        self._num_sent: int | None = None  # bytes of the current call or answer; None before a call's start is sent
        self._read: Callable[[], None] = self._read_opening
        self.num_calls = 0
        self.num_reasoning_tokens = 0
        self.is_holding = False  # nothing of the last token has been sent, so it can still be taken back
        self.ending: FinishReason | None = None  # set where the turn ends before the model does
        if thinking is None:
            self._begin_body(follows_tag=False)
        elif thinking.is_open:
            self._begin_reasoning()

    def feed(self, token_id: int) -> list[Event]:
        """Raises CheckError, after which the parser is spent. The end token is not fed."""
        if token_id in self._request.stop_token_ids and self._read == self._read_text:
            self.ending = "stop"
            return []
        text = self._vocabulary.token_bytes[token_id]
        self.num_reasoning_tokens += self._read == self._read_reasoning
        self._num_bytes += len(self._vocabulary.spell(token_id))
        self._buffer += self._spellings.get(token_id) or text
        self.is_holding = False
        read = None
        while read != self._read:
            read = self._read
            read()
        self._runaways.see_token(text)
        if self._runaways.has_run_away and self._grammar.matcher is not None:
            self.ending = self.ending or "length"
        return self._take_events()

    def finish(self, reason: FinishReason) -> list[Event]:
        """A call or a held answer that was cut off is dropped. Closing it would make half a path look valid."""
        schema = self._grammar.answer_schema
        if self._read == self._read_reasoning:
            self._emit(Reasoning, self._stream.push(self._take_text()) + self._stream.flush())
        elif self._read in (self._read_text, self._read_opening):
            text = self._stream.push(b"" if self._stream.has_stopped else self._take_text()) + self._stream.flush()
            self._emit(Text, text.rstrip() if self.num_calls else text)
        elif self._read == self._read_answer and schema is not None and reason == "stop":
            self._raise_for(schema.check(bytes(self._buffer)), None, 0)
            self._send(Text, self._buffer)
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
        stops = self._request.stop_strings if self._request.answer is None else ()
        self._stream = TextStream(stops, strips_start=follows_tag, holds_space=bool(self._openers))
        self._read = self._read_text

    def _read_text(self) -> None:
        if self._read_until(self._openers, Text):
            self._begin_json(self._read_call)
        elif self._stream.has_stopped:
            self.ending = "stop"

    def _read_gap(self) -> None:
        """In a turn without free text, what follows whitespace is a call or the answer."""
        self._buffer = self._buffer.lstrip()
        opener = self._format.opener.spelling
        if self._buffer.startswith(opener):
            del self._buffer[: len(opener)]
            self._begin_json(self._read_call)
        elif not opener.startswith(self._buffer):
            self._begin_json(self._read_answer)

    def _begin_json(self, read: Callable[[], None]) -> None:
        self._stream, self._keys, self._num_sent, self._read = TextStream(), KeyWatcher(), None, read

    def _read_answer(self) -> None:
        assert self._grammar.answer_schema is not None
        self.is_holding = self._must_hold(self._grammar.answer_schema, None, self._buffer, 0)
        if not self.is_holding:
            self._send(Text, self._buffer)

    def _read_call(self) -> None:
        call = self._format.read(self._buffer)
        if call is None:
            return
        schema, arguments = self._grammar.tool_schemas.get(call.name), self._buffer[call.arguments]
        if schema is None:
            raise GrammarError("the mask has let the model leave a call's arguments")
        if call.end is None:
            must_hold = self._must_hold(schema, call.name, arguments, call.arguments.start)
            self.is_holding = must_hold or not self._request.streams_arguments
        else:
            self._raise_for(schema.check(bytes(arguments)), call.name, call.arguments.start)
            self._runaways.see_call(call.name, bytes(arguments))
        if self.is_holding or self._runaways.has_run_away:
            return
        if self._num_sent is None:
            self._events.append(CallStart(call.name))
        self._send(CallArguments, arguments)
        if call.end is not None:
            del self._buffer[: call.end]
            self.num_calls += 1
            self._begin_body(follows_tag=True)

    def _must_hold(self, schema: Schema, tool_name: str | None, text: bytearray, start: int) -> bool:
        """Whether unfinished JSON, from this place in the buffer, could yet be taken back."""
        is_held = schema in self._grammar.held_schemas
        if schema.has_free_keys:
            self._raise_for(self._keys.read(text), tool_name, start)
        return is_held or self._keys.is_at_key

    def _raise_for(self, violation: Violation | None, tool_name: str | None, start: int) -> None:
        if violation is not None:
            num_later_bytes = len(self._buffer) - start - self._buffer.count(b"\xff", start)
            raise CheckError(tool_name, violation, self._num_bytes - num_later_bytes)

    def _send(self, kind: type[Text | CallArguments], text: bytearray) -> None:
        """Send what is new of this JSON text."""
        self._emit(kind, self._stream.push(bytes(text[self._num_sent :])))
        self._num_sent = len(text)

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
