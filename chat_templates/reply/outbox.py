"""Events on their way to the client."""

from collections import deque

from chat_templates.events import CallArguments, CallStart, Event, Reasoning, Text


class Outbox:
    """When a reply goes back, its kept tokens are parsed again. What they have sent before is not sent twice."""

    def __init__(self, num_sent: int = 0) -> None:
        self._num_sent = self._num_to_skip = num_sent  # characters, and one for each call's start
        self._events: list[Event] = []
        self._reports: deque[tuple[int, list[Event]]] = deque()  # each with the number of tokens up to its own

    def add(self, events: list[Event]) -> None:
        for event in events:
            num_skipped = min(size := _size(event), self._num_to_skip)
            self._num_to_skip -= num_skipped
            if not num_skipped:
                self._events.append(event)
            elif num_skipped < size and isinstance(event, Text | Reasoning | CallArguments):
                self._events.append(type(event)(event.text[num_skipped:]))

    def add_reports(self, num_tokens: int, reports: list[Event]) -> None:
        if reports:
            self._reports.append((num_tokens, reports))

    def go_back(self, num_tokens: int) -> None:
        self._events, self._num_to_skip = [], self._num_sent
        while self._reports and self._reports[-1][0] > num_tokens:
            self._reports.pop()

    def take(self, num_fixed_tokens: int) -> list[Event]:
        """All events, behind the reports on the tokens that can no longer be taken back."""
        reports: list[Event] = []
        while self._reports and self._reports[0][0] <= num_fixed_tokens:
            reports += self._reports.popleft()[1]
        events, self._events = self._events, []
        self._num_sent += sum(map(_size, events))
        return reports + events


def _size(event: Event) -> int:
    return len(event.text) if isinstance(event, Text | Reasoning | CallArguments) else isinstance(event, CallStart)
