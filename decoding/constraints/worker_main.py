"""The worker process. The kernel enforces its caps, as native code cannot be interrupted from Python.

It ends when its standard input closes or a cap is reached, so it does not outlive a server that is killed.
"""

import resource
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from decoding.constraints.constraint import GrammarLimitError

# Half of a server thread's stack, so that what passes here has room to spare there.
_STACK_BYTES = 4 * 2**20


class Caps(NamedTuple):
    cpu_s: float
    memory_bytes: int
    stall_s: float = 0  # the longest that the job may hold the GIL; 0 is no cap


def _run(caps: Caps, job: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, BaseException | None]:
    resource.setrlimit(resource.RLIMIT_DATA, (caps.memory_bytes, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    # Both timers count processor time, so a busy machine does not set them off. Their signals kill the process.
    signal.setitimer(signal.ITIMER_PROF, caps.cpu_s)
    signal.setitimer(signal.ITIMER_VIRTUAL, caps.stall_s)
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(job, *arguments)
        while not wait([future], 0.01).done:
            signal.setitimer(signal.ITIMER_VIRTUAL, caps.stall_s)  # reached only while the job lets go of the GIL
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.setitimer(signal.ITIMER_PROF, 0)
    match future.exception():
        case None:
            return future.result(), None
        case RecursionError():
            return None, GrammarLimitError("its rules or groups nest too deeply")
        case MemoryError():
            raise SystemExit(1)
        case Exception() as error:
            return None, error
        case panic:  # from Rust; it cannot be pickled
            return None, GrammarLimitError(f"the mask engine fails on it: {str(panic)[:200]}")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    connection = Connection(0)
    while True:
        connection.send(_run(*connection.recv()))
