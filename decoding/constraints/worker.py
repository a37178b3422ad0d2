"""Runs work that a client's constraint could make crash, hang or eat memory, in a process that may die."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self, TypeVar

from decoding.constraints import worker_main
from decoding.constraints.constraint import GrammarLimitError, WorkersBusyError
from decoding.constraints.worker_main import Caps

Result = TypeVar("Result")

MAX_WAIT_S = 9  # for all of one request's jobs, their time in the queue included
MAX_JOBS = 3
MAX_JOBS_PER_SCOPE = 2  # so that one API key cannot take every slot

_running: Counter[str] = Counter()  # jobs, by cache scope
_waiting: set["Worker"] = set()
_slot_freed = threading.Condition()


class Worker:
    """One request's worker. Its process starts with the first job, and ends with the `with` block.

    Jobs are module-level functions. They, their arguments, results and exceptions are pickled.
    """

    def __init__(self, cache_scope: str = "") -> None:
        self._cache_scope = cache_scope
        self._deadline = time.monotonic() + MAX_WAIT_S
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def run(self, caps: Caps, job: Callable[..., Result], *arguments: Any) -> Result:
        """Raises what the job raises, and `GrammarLimitError` if the job kills the process."""
        with self.slot():
            process, connection = self._child or self._start()
            try:
                connection.send((caps, job, arguments))
                if not connection.poll(max(timeout_s := self._deadline - time.monotonic(), 0)):
                    self._stop()
                    if timeout_s < MAX_WAIT_S / 2:  # most of the time went on waiting, or on earlier jobs
                        raise _busy()
                    raise GrammarLimitError(f"it has not compiled within {MAX_WAIT_S} s")
                result, error = connection.recv()
            except (EOFError, OSError):
                status = process.wait()
                self._stop()
                raise GrammarLimitError(_cause_of_death(status, caps)) from None
        if error is not None:
            raise error
        return result

    @contextmanager
    def slot(self) -> Iterator[None]:
        """Waits for one of the few places for costly work. Also for such work in this process."""
        scope = self._cache_scope

        def has_room() -> bool:
            return _running.total() < MAX_JOBS and _running[scope] < MAX_JOBS_PER_SCOPE

        with _slot_freed:
            _waiting.add(self)
            _slot_freed.wait_for(lambda: has_room() or self not in _waiting, self._deadline - time.monotonic())
            is_admitted = has_room() and self in _waiting
            _waiting.discard(self)
            if not is_admitted:
                raise _busy()
            _running[scope] += 1
        try:
            yield
        finally:
            with _slot_freed:
                _running[scope] -= 1
                _slot_freed.notify_all()

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        # Not multiprocessing.Process: its child imports the server's main module, and with it torch.
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", worker_main.__name__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # a signal to the server's group must not look like a crash
            )
        self._child = process, ours
        return self._child

    def _stop(self) -> None:
        if self._child is not None:
            (process, connection), self._child = self._child, None
            connection.close()
            process.kill()
            process.wait()


def refuse_waiting_jobs() -> None:
    """For a server that is shutting down: it then waits only for the jobs that have begun."""
    with _slot_freed:
        _waiting.clear()
        _slot_freed.notify_all()


def run_on(worker: Worker | None, caps: Caps, job: Callable[..., Result], *arguments: Any) -> Result:
    with Worker() as spare:
        return (worker or spare).run(caps, job, *arguments)


def _busy() -> WorkersBusyError:
    return WorkersBusyError("The constraint is costly to compile, and no worker was free in time. Try again.")


def _cause_of_death(status: int, caps: Caps) -> str:
    match -status:
        case signal.SIGPROF:
            return f"compiling it takes more than {caps.cpu_s} s"
        case signal.SIGVTALRM:
            return f"compiling it would stall the server for more than {caps.stall_s} s"
        case signal.SIGSEGV | signal.SIGBUS:
            return "its rules or groups nest too deeply"
    return f"compiling it takes more than {caps.memory_bytes >> 20} MiB of memory"
