"""Tells the model of a conflict, as a careful client would, and keeps its next try from repeating the last."""

import json
from dataclasses import replace
from typing import Any

from chat_templates.events import CallArguments, CallStart, Conflict, Event, Reasoning, Text
from chat_templates.formats.arguments.as_json import write_json
from chat_templates.reply.check_error import ConflictError
from chat_templates.reply.conflicts.steering import MISSING, value_at
from chat_templates.request import Call, Message, TurnRequest

_PENDING_RESULT = "Accepted. The result comes later, so do not make this call again."
_HINT = "{} again only if a valid value means the same."
# Where the model cannot answer in text, this is its way out: the same conflict again ends the turn with an error.
_FORCED_HINT = _HINT + " If none does, repeat it unchanged."


def describe(conflict: Conflict) -> str:
    return f"{conflict.path.removeprefix('/') or conflict.tool or 'answer'}: {conflict.message}"


def is_bent(conflict: Conflict, value: Any, may_decline: bool) -> bool:
    """Whether a retry has left out or cut short what the model wanted or, with no way to decline, changed a number."""
    written, wanted = delivered_value(conflict, value), conflict.wanted
    if written is MISSING:
        return conflict.keyword not in ("json", "duplicate key")
    if isinstance(written, list) and isinstance(wanted, list):
        return len(written) < len(wanted) and any(item not in written for item in wanted)
    if not may_decline and all(type(item) in (int, float) for item in (written, wanted)):
        return written != wanted
    is_text_or_number = all(type(item) in (str, int, float) for item in (written, wanted))
    return is_text_or_number and written != wanted and str(wanted).startswith(str(written))


def delivered_value(conflict: Conflict, value: Any) -> Any:
    steps = conflict.path.split("/")[1:]
    return value_at(value, tuple(step.replace("~1", "/").replace("~0", "~") for step in steps))


class Transcript:
    """What a turn has sent. That stays sent, and a later attempt does not send it again."""

    def __init__(self) -> None:
        self._events: list[Event] = []  # of the current attempt
        self._calls: list[tuple[str, Any]] = []  # of earlier attempts
        self._text = ""  # of earlier attempts
        self._held_text: str | None = None  # while a retry's text follows the earlier text
        self.num_calls = 0
        self.has_new_text = False

    def passing(self, events: list[Event]) -> list[Event]:
        """The events that are no repeats. A retry's calls come whole: a start, and then all arguments."""
        self._events += events
        passed: list[Event] = []
        for event in events:
            if isinstance(event, Text) and self._held_text is not None:
                passed += self._unrepeated(event.text)
            elif self._calls and isinstance(event, CallArguments) and passed and isinstance(passed[-1], CallStart):
                is_repeat = self.has_sent(passed[-1].name, json.loads(event.text))
                passed = passed[:-1] if is_repeat else [*passed, event]
            else:
                passed.append(event)
        self.num_calls += sum(isinstance(event, CallStart) for event in passed)
        self.has_new_text |= any(isinstance(event, Text) for event in passed)
        return passed

    def has_sent(self, tool_name: str | None, arguments: Any) -> bool:
        return (tool_name, arguments) in self._calls

    def separated(self, text: str) -> Text:
        return Text("\n\n" * bool(self._text or self.has_new_text) + text)

    def told(self, request: TurnRequest, error: ConflictError, is_open: bool, may_decline: bool) -> TurnRequest:
        """The request, with the attempt and its error added. `is_open` says that part of the value has gone out."""
        conflict, messages = error.conflict, list(request.messages)
        text, reasoning = ("".join(e.text for e in self._events if isinstance(e, kind)) for kind in (Text, Reasoning))
        hint = _HINT if may_decline else _FORCED_HINT
        if conflict.tool is None:
            note = f"That answer is not valid. {describe(conflict)}. {hint.format('Answer')}"
            added = [Message("assistant", error.own_text, reasoning), Message("user", note)]
        else:
            # As JSON: small models repeat a note in prose to the user, word for word.
            note = write_json({"error": f"The call was not run. {describe(conflict)}.", "hint": hint.format("Call")})
            sent = self._sent_calls()[: -1 if is_open else None]
            ids = (f"retry{len(messages) + index:04}" for index in range(len(sent) + 1))
            calls = tuple(Call(next(ids), *call) for call in [*sent, (conflict.tool, error.own_text)])
            opening = messages.pop().content if request.continues_last_message else ""
            added = [Message("assistant", opening + text, reasoning, calls)]
            added += [Message("tool", note if c is calls[-1] else _PENDING_RESULT, call_id=c.id) for c in calls]
            self._calls += [(name, json.loads(arguments)) for name, arguments in sent]
            self._text += text
            self._held_text = "" if self._text else None
        self._events, self.has_new_text = [], False
        return replace(request, messages=(*messages, *added), adds_generation_prompt=True, continues_last_message=False)

    def _sent_calls(self) -> list[tuple[str, str]]:
        calls: list[tuple[str, str]] = []
        for event in self._events:
            if isinstance(event, CallStart):
                calls.append((event.name, ""))
            elif isinstance(event, CallArguments) and calls:
                calls[-1] = calls[-1][0], calls[-1][1] + event.text
        return calls

    def _unrepeated(self, text: str) -> list[Event]:
        held = self._held_text = (self._held_text or "") + text
        if self._text.startswith(held):
            return []
        self._held_text = None
        return [Text(held.removeprefix(self._text)) if held.startswith(self._text) else self.separated(held)]
