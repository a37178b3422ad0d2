"""What a turn has sent. That stays sent, and a retry does not send it again."""

import json
from typing import Any

from chat_templates.events import CallArguments, CallStart, Event, Reasoning, Text, joined
from chat_templates.request import Call, Message


class Transcript:
    def __init__(self) -> None:
        self._events: list[Event] = []  # of the current attempt
        self._calls: list[tuple[str, Any]] = []  # of earlier attempts
        self._text = ""  # of earlier attempts
        self._held_text: str | None = None  # while a retry's text repeats the earlier text
        self.num_calls = 0
        self.has_new_text = False  # in the current attempt

    def record(self, events: list[Event]) -> list[Event]:
        """Returns the events that are no repeats. A retry releases each call whole."""
        self._events += events
        passed: list[Event] = []
        for event in joined(events) if self._calls else events:
            if isinstance(event, Text) and self._held_text is not None:
                passed += self._unrepeated(event.text)
            elif self._calls and isinstance(event, CallArguments) and passed and isinstance(passed[-1], CallStart):
                is_repeat = self.has_sent(passed[-1].name, json.loads(event.text))
                passed = passed[:-1] if is_repeat else [*passed, event]
            else:
                passed.append(event)
        for event in passed:
            self.num_calls += isinstance(event, CallStart)
            self.has_new_text |= isinstance(event, Text)
        return passed

    def has_sent(self, tool_name: str | None, arguments: Any) -> bool:
        return (tool_name, arguments) in self._calls

    def new_paragraph(self, text: str) -> Text:
        return Text("\n\n" * bool(self._text or self.has_new_text) + text)

    def end_attempt(self, calls: list[Call], is_answer: bool) -> Message:
        """Returns the attempt as a message, with the calls that it has finished."""
        text, reasoning = ("".join(e.text for e in self._events if isinstance(e, kind)) for kind in (Text, Reasoning))
        self._calls += [(call.name, json.loads(call.arguments)) for call in calls]
        if not is_answer:  # its retry goes on from the part that was sent
            self._text += text
            self._held_text = "" if self._text else None
        self._events, self.has_new_text = [], False
        return Message("assistant", text, reasoning, tuple(calls))

    def _unrepeated(self, text: str) -> list[Event]:
        held = self._held_text = (self._held_text or "") + text
        if self._text.startswith(held):
            return []
        self._held_text = None
        return [Text(held.removeprefix(self._text)) if held.startswith(self._text) else self.new_paragraph(held)]
