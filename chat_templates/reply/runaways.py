"""Notices a model that is stuck: within one turn, and over the turns of an agent's loop."""

import itertools
import json
from collections import Counter

from chat_templates.prompt.messages import decode_arguments
from chat_templates.request import Message

MAX_RUN_BYTES = 1024
MAX_EQUAL_CALLS = 12


class RunawayWatcher:
    """The grammar bounds whitespace and digits between JSON values, but not in strings or free text."""

    def __init__(self) -> None:
        self._num_spaces = 0
        self._num_digits = 0
        self._calls: Counter[tuple[str, bytes]] = Counter()
        self.has_run_away = False

    def see_token(self, text: bytes) -> None:
        self._num_spaces = self._num_spaces + len(text) if text.isspace() else 0
        self._num_digits = self._num_digits + len(text) if text.isdigit() else 0
        self.has_run_away |= max(self._num_spaces, self._num_digits) > MAX_RUN_BYTES

    def see_call(self, name: str, arguments: bytes) -> None:
        self._calls[name, arguments] += 1
        self.has_run_away |= self._calls[name, arguments] > MAX_EQUAL_CALLS


def stuck_tools(messages: tuple[Message, ...], max_repeats: int) -> set[str]:
    """The tools of which the history ends in this many equal calls with equal results."""
    results: dict[str, str] = {}
    streaks: Counter[tuple[str, str, str | None]] | None = None  # of the calls that every round since has had
    stuck: set[str] = set()
    for message in itertools.takewhile(lambda m: m.role == "tool" or m.calls, reversed(messages)):
        if message.role == "tool":
            results[message.call_id] = message.content
            continue
        made = Counter(
            (call.name, json.dumps(decode_arguments(call.arguments), sort_keys=True), results.get(call.id))
            for call in message.calls
        )
        streaks = made if streaks is None else Counter({key: streaks[key] + made[key] for key in streaks if made[key]})
        stuck |= {name for (name, _, _), count in streaks.items() if count >= max_repeats}
        results = {}
    return stuck
