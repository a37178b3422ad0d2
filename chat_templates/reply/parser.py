"""Turns a reply's token ids into events, one token at a time, so that steps of any size give the same events."""

from collections.abc import Callable
from string import whitespace

from chat_templates.events import CallArguments, CallStart, Event, Reasoning, Text
from chat_templates.formats.arguments.as_json import JsonReader
from chat_templates.formats.arguments.syntax import Reader
from chat_templates.formats.bound import BoundFormat, FormPatterns
from chat_templates.formats.markers import Thinking
from chat_templates.grammar.turn import TurnGrammar
from chat_templates.reply.call_finder import CallFinder
from chat_templates.reply.check_error import CheckError
from chat_templates.reply.runaways import RunawayWatcher
from chat_templates.reply.text_stream import TextStream, open_ending
from chat_templates.request import PatternAnswer, TurnRequest
from decoding.constraints.constraint import GrammarError
from decoding.constraints.schema import Violation
from decoding.job import FinishReason
from decoding.vocabulary import Vocabulary


class TurnParser:
    """A state machine. Each `_read` method takes what it can from the buffer, and may hand over to another."""

    _patterns: FormPatterns  # of the call being read
    _tool_name: str | None  # None in an answer
    _reader: Reader
    _arguments: bytes  # as checked JSON, while the call's tail is read

    def __init__(
        self,
        request: TurnRequest,
        grammar: TurnGrammar,
        thinking: Thinking | None,
        calls: BoundFormat,
        vocabulary: Vocabulary,
    ) -> None:
        self._request = request
        self._grammar = grammar
        self._thinking = thinking
        self._calls = calls
        self._vocabulary = vocabulary
        self._finder = CallFinder(calls, grammar.tool_schemas) if grammar.tool_schemas else None
        markers = [*([thinking.opener, thinking.closer] if thinking else []), *(calls.markers if self._finder else [])]
        self._spellings = {m.token_id: m.spelling for m in markers if m.token_id is not None}
        self._buffer = bytearray()
        self._num_bytes = 0  # of the whole reply
        self._events: list[Event] = []
        self._stream = TextStream()
        self._runaways = RunawayWatcher()
        self._num_sent: int | None = None  # bytes of the current call or answer; None before a call's start is sent
        self._read: Callable[[], None] = self._read_opening
        self.num_calls = 0
        self.num_reasoning_tokens = 0
        self.is_holding = False  # nothing of the last token has been sent, so it can still be taken back
        self.ending: FinishReason | None = None  # set where the turn ends before the model does
        if thinking is None:
            self._begin_body(gap="")
        elif thinking.is_open:
            self._begin_reasoning()

    @property
    def can_close_reasoning(self) -> bool:
        return self._read == self._read_reasoning and not self._stream.is_within_character

    @property
    def is_in_call(self) -> bool:
        return self._read in (self._read_head, self._read_call, self._read_tail)

    @property
    def stop_string(self) -> str | None:
        return self._stream.stop_string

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
        # An answer may open just like a call that has no marker.
        elif self._read in (self._read_answer, self._read_head) and schema is not None and reason == "stop":
            self._tool_name = None
            self._raise_for(schema.check(bytes(self._buffer)))
            self._send(Text, self._buffer)
        return self._take_events()

    def _read_opening(self) -> None:
        assert self._thinking is not None
        opener = self._thinking.opener.spelling
        if self._buffer.startswith(opener):
            del self._buffer[: len(opener)]
            self._begin_reasoning()
        elif not opener.startswith(self._buffer):
            self._begin_body(gap="")

    def _begin_reasoning(self) -> None:
        self._stream, self._read = TextStream(strips_start=whitespace, holds_space=True), self._read_reasoning

    def _read_reasoning(self) -> None:
        assert self._thinking is not None
        closer = self._thinking.closer.spelling
        if (at := self._buffer.find(closer)) < 0:
            self._emit(Reasoning, self._stream.push(self._take_text(open_ending(bytes(self._buffer), [closer]))))
        else:
            self._end_text(Reasoning, at)
            del self._buffer[: len(closer)]
            self._read = self._read_after_reasoning

    def _read_after_reasoning(self) -> None:
        assert self._thinking is not None
        if not isinstance(self._request.answer, PatternAnswer):
            self._begin_body(gap=whitespace)
        elif len(self._buffer) >= len(self._thinking.gap):
            del self._buffer[: len(self._thinking.gap)]
            self._begin_body(gap="")

    def _begin_body(self, gap: str) -> None:
        """`gap` holds the characters that mean nothing before the next text."""
        if self._grammar.answer_schema is not None or self._request.tool_choice.mode == "required":
            self._read = self._read_gap
            return
        stops = self._request.stop_strings if self._request.answer is None else ()
        self._stream = TextStream(stops, strips_start=gap, holds_space=self._finder is not None)
        self._read = self._read_text

    def _read_text(self) -> None:
        at, is_call = self._find_call()
        if is_call:
            self._end_text(Text, at)
        else:
            self._emit(Text, self._stream.push(self._take_text(at)))
        if self._stream.has_stopped:
            self._buffer.clear()
            self.ending = "stop"
        elif is_call:
            self._read = self._read_head

    def _read_gap(self) -> None:
        """In a turn without free text, what follows whitespace is a call or the answer."""
        self._buffer = self._buffer.lstrip((whitespace + self._calls.format.joiners).encode())
        at, is_call = self._find_call()
        self.is_holding = bool(self._buffer)
        if at > 0 and (schema := self._grammar.answer_schema) is not None:
            self._begin_value(None, JsonReader(schema), self._read_answer)
        elif is_call:
            self._read = self._read_head

    def _find_call(self) -> tuple[int, bool]:
        return self._finder.find(self._buffer) if self._finder else (len(self._buffer), False)

    def _read_head(self) -> None:
        for patterns in self._calls.patterns:
            if found := patterns.first_head.match(self._buffer):
                self._patterns = patterns
                return self._begin_call(found[1].decode(), found.end())
            if found := patterns.no_calls.match(self._buffer):
                return self._end_calls(found.end())
        return None

    def _begin_call(self, name: str, num_head_bytes: int) -> None:
        if name not in self._grammar.tool_schemas:
            raise GrammarError("the mask has let the model leave a call's arguments")
        del self._buffer[:num_head_bytes]
        self._begin_value(name, self._patterns.form.syntax.reader(self._grammar.tool_schemas[name]), self._read_call)

    def _begin_value(self, tool_name: str | None, reader: Reader, read: Callable[[], None]) -> None:
        self._tool_name, self._reader, self._read = tool_name, reader, read
        self._stream, self._num_sent = TextStream(), None

    def _read_answer(self) -> None:
        self._raise_for(self._reader.read(self._buffer))
        self.is_holding = self._grammar.answer_schema in self._grammar.held_schemas or not self._reader.is_sendable
        if not self.is_holding:
            self._send(Text, self._buffer)

    def _read_call(self) -> None:
        length = self._reader.read(self._buffer)
        self._raise_for(length)
        if isinstance(length, int):
            arguments = self._reader.finish(bytes(self._buffer[:length]))
            self._raise_for(arguments)
            assert isinstance(arguments, bytes)
            del self._buffer[:length]
            self._arguments, self._read = arguments, self._read_tail
            return
        is_held = self._grammar.tool_schemas[self._tool_name or ""] in self._grammar.held_schemas
        self.is_holding = is_held or not (self._request.streams_arguments and self._reader.is_sendable)
        if not self.is_holding:
            self._send_call(self._buffer)

    def _read_tail(self) -> None:
        found = self._patterns.tail.match(self._buffer)
        if found:
            self._runaways.see_call(self._tool_name or "", self._arguments)
        self.is_holding = not found
        if not found or self._runaways.has_run_away:
            return
        self._send_call(self._arguments)
        self.num_calls += 1
        if self._patterns.form.closers:
            del self._buffer[: found.end()]
            self._read = self._read_list
        else:
            self._end_calls(found.end())

    def _send_call(self, arguments: bytes | bytearray) -> None:
        if self._num_sent is None:
            self._events.append(CallStart(self._tool_name or ""))
        self._send(CallArguments, arguments)

    def _read_list(self) -> None:
        if found := self._patterns.next_head.match(self._buffer):
            self._begin_call(found[1].decode(), found.end())
        elif found := self._patterns.end.match(self._buffer):
            self._end_calls(found.end())

    def _end_calls(self, num_bytes: int) -> None:
        del self._buffer[:num_bytes]
        self._begin_body(gap=whitespace + self._calls.format.joiners)

    def _raise_for(self, result: object) -> None:
        """A violation's span counts from the buffer's start."""
        if isinstance(result, Violation):
            num_buffered_bytes = len(self._buffer) - self._buffer.count(b"\xff")
            raise CheckError(self._tool_name, result, self._num_bytes - num_buffered_bytes)

    def _send(self, kind: type[Text | CallArguments], text: bytes | bytearray) -> None:
        """Send what is new of this JSON text."""
        self._emit(kind, self._stream.push(bytes(text[self._num_sent :])))
        self._num_sent = len(text)

    def _end_text(self, kind: type[Text | Reasoning], num_bytes: int) -> None:
        self._emit(kind, (self._stream.push(self._take_text(num_bytes)) + self._stream.flush()).rstrip())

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
