"""Turns a reply's token ids into events, one token at a time, so that steps of any size give the same events."""

from collections.abc import Callable
from string import whitespace
from typing import NamedTuple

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


class StreamedValue(NamedTuple):
    """Arguments or an answer, of which a part has been sent."""

    start: int  # in the reply
    head: bytes  # the text before the arguments, if this were a turn's first call; empty for an answer


class TurnParser:
    """A state machine. Each `_read` method takes what it can from the buffer, and may hand over to another."""

    _patterns: FormPatterns  # of the call being read
    _tool_name: str | None  # None in an answer
    _reader: Reader
    _value: StreamedValue
    _arguments: bytes  # as checked JSON, while the call's tail is read
    _tail_fixed_bytes: int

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
        self._head = b""  # of the call whose arguments are in the buffer
        self._is_answer_closed = False
        # SentencePiece opens a message with a space that is no part of it. Text that goes on from a prompt keeps it.
        opens_message = bool(request.messages) and not request.continues_last_message
        self._drops_space = vocabulary.drops_leading_space and opens_message and request.answer is None
        self._events: list[Event] = []
        self._stream = TextStream()
        self._runaways = RunawayWatcher()
        self._num_sent: int | None = None  # bytes of the current call or answer; None before a call's start is sent
        self._read: Callable[[], None] = self._read_opening
        self.is_finished = False
        self.num_calls = 0
        self.num_reasoning_tokens = 0
        self.last_value: tuple[str | None, bytes] = (None, b"")  # the tool and JSON of the last checked call or answer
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
    def is_in_answer(self) -> bool:
        return self._read == self._read_answer

    @property
    def may_begin_answer(self) -> bool:
        return self._read == self._read_gap and self._grammar.answer_schema is not None

    @property
    def is_in_string(self) -> bool:
        is_in_value = self._read in (self._read_call, self._read_answer)
        return is_in_value and isinstance(self._reader, JsonReader) and self._reader.is_in_string

    @property
    def open_text(self) -> bytes | None:
        """The call or the answer that is being written, from its start. None in text, and once a value is whole."""
        if self._read == self._read_call:
            return self._head + self._buffer
        is_open = self._read in (self._read_gap, self._read_head, self._read_list)
        return bytes(self._buffer) if is_open or (self.is_in_answer and not self._is_answer_closed) else None

    @property
    def num_fixed_bytes(self) -> int:
        """How much of the reply can no longer be taken back, as `Vocabulary.spell` writes it."""
        if self._read in (self._read_call, self._read_answer) and self._num_sent is not None:
            return self._offset(self._num_sent)
        if self._read == self._read_tail:
            return self._tail_fixed_bytes
        return self._num_bytes - len((self.open_text or b"").replace(b"\xff", b""))

    @property
    def tool_name(self) -> str | None:
        return self._tool_name if self._read in (self._read_call, self._read_tail) else None

    @property
    def streamed_value(self) -> StreamedValue | None:
        is_in_value = self._read in (self._read_call, self._read_tail, self._read_answer)
        return self._value if is_in_value and self._num_sent is not None else None

    def spelling(self, token_id: int) -> bytes:
        return self._spellings.get(token_id) or self._vocabulary.spell(token_id)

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
        schema, self.is_finished = self._grammar.answer_schema, True
        if self._read == self._read_reasoning:
            self._emit(Reasoning, self._stream.push(self._take_text()) + self._stream.flush())
        elif self._read in (self._read_text, self._read_opening):
            text = self._stream.push(b"" if self._stream.has_stopped else self._take_text()) + self._stream.flush()
            self._emit(Text, text.rstrip() if self.num_calls else text)
        elif schema is not None and reason == "stop" and not (self._is_answer_closed or self.num_calls):
            if not self.is_in_answer:  # it has looked like the start of a call that has no marker
                self._begin_value(None, JsonReader(schema), self._read_answer)
            self._close_answer()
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
        if at > 0 and (schema := self._grammar.answer_schema) is not None:
            self._begin_value(None, JsonReader(schema, schema not in self._grammar.held_schemas), self._read_answer)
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
        self._head = bytes(self._buffer[:num_head_bytes])
        del self._buffer[:num_head_bytes]
        schema, syntax = self._grammar.tool_schemas[name], self._patterns.form.syntax
        is_streamed = self._request.streams_arguments and syntax.is_json and schema not in self._grammar.held_schemas
        self._begin_value(name, JsonReader(schema, True) if is_streamed else syntax.reader(schema), self._read_call)

    def _begin_value(self, tool_name: str | None, reader: Reader, read: Callable[[], None]) -> None:
        self._tool_name, self._reader, self._read = tool_name, reader, read
        self._stream, self._num_sent = TextStream(), None
        head = "" if tool_name is None else self._patterns.form.head(tool_name)
        self._value = StreamedValue(self._offset(0), self._calls.marked(head))

    def _read_answer(self) -> None:
        assert isinstance(self._reader, JsonReader)
        length = self._reader.read(self._buffer)
        self._raise_for(length)
        if length is not None:
            self._close_answer()
        elif self._reader.num_sendable_bytes and self._grammar.answer_schema not in self._grammar.held_schemas:
            self._send(Text, self._buffer, self._reader.num_sendable_bytes)

    def _close_answer(self) -> None:
        self._raise_for(self._reader.finish(text := bytes(self._buffer)))
        self._is_answer_closed, self.last_value = True, (None, text)
        self._send(Text, text)

    def _read_call(self) -> None:
        length = self._reader.read(self._buffer)
        self._raise_for(length)
        if isinstance(length, int):
            arguments = self._reader.finish(bytes(self._buffer[:length]))
            self._raise_for(arguments)
            assert isinstance(arguments, bytes)
            self._tail_fixed_bytes = self.num_fixed_bytes
            del self._buffer[:length]
            self._arguments, self._read = arguments, self._read_tail
        # Only text takes long to write. A call without any goes out whole, so that a conflict can still withdraw it.
        elif isinstance(self._reader, JsonReader) and self._reader.has_free_text:
            self._send_call(self._buffer, self._reader.num_sendable_bytes)

    def _read_tail(self) -> None:
        found = self._patterns.tail.match(self._buffer)
        if found:
            self._runaways.see_call(self._tool_name or "", self._arguments)
        if not found or self._runaways.has_run_away:
            return
        self._send_call(self._arguments)
        self.num_calls += 1
        self.last_value = self._tool_name, self._arguments
        if self._patterns.form.closers:
            del self._buffer[: found.end()]
            self._read = self._read_list
        else:
            self._end_calls(found.end())

    def _send_call(self, arguments: bytes | bytearray, stop: int | None = None) -> None:
        if self._num_sent is None:
            self._events.append(CallStart(self._tool_name or ""))
        self._send(CallArguments, arguments, stop)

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
            raise CheckError(self._tool_name, result, self._offset(0))

    def _offset(self, index: int) -> int:
        """Of a byte of the buffer, in the whole reply."""
        return self._num_bytes - (len(self._buffer) - index - self._buffer.count(b"\xff", index))

    def _send(self, kind: type[Text | CallArguments], text: bytes | bytearray, stop: int | None = None) -> None:
        """Send what is new of this JSON text, up to `stop`."""
        self._emit(kind, self._stream.push(bytes(text[self._num_sent : stop])))
        self._num_sent = len(text) if stop is None else stop

    def _end_text(self, kind: type[Text | Reasoning], num_bytes: int) -> None:
        self._emit(kind, (self._stream.push(self._take_text(num_bytes)) + self._stream.flush()).rstrip())

    def _take_text(self, num_bytes: int | None = None) -> bytes:
        """A marker token that means nothing at this place reads as its name."""
        text = bytes(self._buffer[:num_bytes])
        del self._buffer[:num_bytes]
        return text.replace(b"\xff", b"")

    def _emit(self, kind: type[Text | Reasoning | CallArguments], text: str) -> None:
        if text and self._drops_space:
            text, self._drops_space = text.removeprefix(" "), False
        if text:
            self._events.append(kind(text))

    def _take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events
