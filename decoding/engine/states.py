"""The prefix cache's snapshots of recurrent state.

A recurrent state cannot be cut back as KV pages can, so such a model reuses a prefix only where it has a snapshot.
"""

import copy
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

State = dict[str, Any]


class StateSnapshots:
    """Keyed by the prefix that a state has read. The least recently used one is evicted first."""

    def __init__(self, max_snapshots: int) -> None:
        self._max_snapshots = max_snapshots
        self._states: OrderedDict[Hashable, State] = OrderedDict()

    def __contains__(self, prefix: Hashable) -> bool:
        return prefix in self._states

    def save(self, prefix: Hashable, state: State) -> None:
        if (snapshot := _copy(state)) is not None:
            self._states[prefix] = snapshot
        if len(self._states) > self._max_snapshots:
            self._states.popitem(last=False)

    def restore(self, prefix: Hashable) -> State | None:
        """A copy of the snapshot. If there is no memory for one, all snapshots are dropped and this returns None."""
        self._states.move_to_end(prefix)
        if (state := _copy(self._states[prefix])) is None:
            self.clear()
        return state

    def clear(self) -> None:
        self._states.clear()


def _copy(state: State) -> State | None:
    """None if memory has run out, which may cost a snapshot but must not end the engine."""
    try:
        return copy.deepcopy(state)
    except (MemoryError, RuntimeError):  # PyTorch's allocators raise the second
        return None
