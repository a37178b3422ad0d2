"""What the device has done so far, in a file that the engine's process and the clients' process both map."""

import mmap
import struct
from pathlib import Path
from typing import NamedTuple

_LAYOUT = struct.Struct("dqq")


class Totals(NamedTuple):
    busy_s: float
    num_steps: int
    num_rows: int


class DeviceCounters:
    def __init__(self, folder: Path) -> None:
        with (folder / "counters").open("a+b") as file:
            file.truncate(_LAYOUT.size)
            self._memory = mmap.mmap(file.fileno(), _LAYOUT.size)

    def read(self) -> Totals:
        return Totals(*_LAYOUT.unpack(self._memory))

    def add_step(self, seconds: float, num_rows: int) -> None:
        totals = self.read()
        self._memory[:] = _LAYOUT.pack(totals.busy_s + seconds, totals.num_steps + 1, totals.num_rows + num_rows)
