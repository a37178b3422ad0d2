"""Finds the tools that an agent keeps calling to no effect, for `max_repeated_calls`."""

import itertools
import json
from collections import Counter

from chat_templates.request import Message, decode_arguments


def stuck_tools(messages: tuple[Message, ...], max_repeats: int) -> set[str]:
    """The tools that the history's last rounds called `max_repeats` times with equal arguments and results."""
    results: dict[str, str] = {}
    streaks: Counter[tuple[str, str, str | None]] | None = None  # calls that occur in every round so far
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
