"""Counts open requests and their bodies' bytes, across all front processes."""

from mmap import mmap

BYTES_PER_FRONT = 16


class SharedCount:
    """Each front writes only its own slot, so there is no lock that a stalled front could hold."""

    def __init__(self, slots: memoryview, front_index: int) -> None:
        self._slots = slots
        self._front_index = front_index

    def add(self, amount: int) -> int:
        """Returns the total of all fronts. It is read after the write, so that two do not both take the last place."""
        self._slots[self._front_index] += amount
        return sum(self._slots)


class OpenRequests:
    def __init__(self, shared_memory: mmap | None = None, front_index: int = 0) -> None:
        slots = memoryview(shared_memory or bytearray(BYTES_PER_FRONT)).cast("q")
        self.count = SharedCount(slots[::2], front_index)
        self.body_bytes = SharedCount(slots[1::2], front_index)
