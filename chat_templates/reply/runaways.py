"""Notices a model that is stuck within one turn."""

from collections import Counter

MAX_RUN_BYTES = 1024
MAX_EQUAL_CALLS = 12


class RunawayWatcher:
    """The grammar bounds whitespace between JSON values, but neither digits nor what is in strings and text."""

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
