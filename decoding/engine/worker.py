"""The engine's thread. Only plain data crosses to it and back."""

import queue
import time
from collections.abc import Callable

from decoding.engine.engine import Engine
from decoding.job import Job, Output

# Between two steps. A job whose grammar opens with a long forced run is slow to take in.
_MAX_INTAKE_S = 0.05


class Worker:
    """`submit`, `cancel` and `stop` may be called from any thread; `run` steps the engine on the caller's."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._inbox: queue.SimpleQueue[tuple[int, Job | None] | None] = queue.SimpleQueue()

    def submit(self, job_id: int, job: Job) -> None:
        self._inbox.put((job_id, job))

    def cancel(self, job_id: int) -> None:
        self._inbox.put((job_id, None))

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self, deliver: Callable[[list[Output]], None]) -> None:
        """Step until stopped, handing over each step's outputs at once."""
        while True:
            deadline = time.perf_counter() + _MAX_INTAKE_S
            while not (self.engine.has_work and (self._inbox.empty() or time.perf_counter() > deadline)):
                is_idle, message = not self.engine.has_work, self._inbox.get()
                deadline = time.perf_counter() + _MAX_INTAKE_S if is_idle else deadline
                if message is None:
                    return
                job_id, job = message
                if job is None:
                    self.engine.cancel(job_id)
                else:
                    self.engine.add(job_id, job)
            if outputs := self.engine.step():
                deliver(outputs)
