"""The first front's side of `--api-server-count`: starts, watches and stops the others, which run `front_main.py`.

Each inherits the listening socket, its socket to the engine, the memory that counts open requests, and three socket
pairs: to the store and to the metrics' totals, which the first front holds, and one on which it is asked for its own
metrics. That last one first carries the start: the settings; None once it has loaded; and None once all have.
"""

import mmap
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import cast

from server.app import SharedState
from server.config.settings import ServeSettings
from server.errors import StartError
from server.http.open_requests import BYTES_PER_FRONT, OpenRequests
from server.protocols.openai.responses_store import ResponseStore
from server.service.engine_process import EngineProcess, start_module
from server.service.metric_totals import FrontMetrics, MetricTotals
from server.service.remote import Remote, answer_calls
from server.service.turns import TurnService

# After the shutdown timeout, for a front to deliver its errors and exit.
_EXIT_S = 10


class OtherFronts:
    def __init__(self, settings: ServeSettings, engine: EngineProcess) -> None:
        self._settings = settings
        self._engine = engine
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []

    def load(self, listener: socket.socket, service: TurnService) -> SharedState:
        """Returns once all have loaded. They take no connection before `serve`."""
        engine, store = self._engine, ResponseStore(self._settings.api.limits.max_stored_bytes)
        metrics = [FrontMetrics(service)]
        totals = MetricTotals(metrics)
        with tempfile.TemporaryFile() as counts:  # it has no name
            counts.truncate(BYTES_PER_FRONT * self._settings.service.num_fronts)
            open_requests = OpenRequests(mmap.mmap(counts.fileno(), 0))
            for index, engine_socket in enumerate(engine.other_sockets, 1):
                (connection, *served), theirs = zip(Pipe(), Pipe(), Pipe(), strict=True)
                descriptors = [file.fileno() for file in (listener, counts, engine_socket, *theirs)]
                self._processes.append(start_module(f"{__package__}.front_main", descriptors))
                for file in (engine_socket, *theirs):
                    file.close()
                connection.send((self._settings, index, engine.pid, engine.facts))
                self._connections.append(connection)
                metrics.append(cast(FrontMetrics, Remote(connection)))
                for end, target in zip(served, (store, totals), strict=True):
                    answer_calls(end, target)
        for connection, process in zip(self._connections, self._processes, strict=True):
            try:
                connection.recv()
            except (EOFError, ConnectionError):
                raise StartError(f"a front's process has ended with status {process.wait()} while loading") from None
        return SharedState(store, open_requests, totals)

    def serve(self) -> None:
        for connection, process in zip(self._connections, self._processes, strict=True):
            threading.Thread(target=self._watch, args=[process], name="front", daemon=True).start()
            with suppress(ConnectionError):  # the watcher reports it
                connection.send(None)

    def pass_on(self, signal_number: int) -> None:
        for process in self._processes:
            assert process.stdin is not None
            with suppress(OSError, ValueError):  # it has ended, or has been told to by `fail`
                process.stdin.write(bytes([signal_number]))

    def fail(self) -> None:
        """They end their open requests with errors, and exit. The same happens if this process is killed."""
        for process in self._processes:
            assert process.stdin is not None
            process.stdin.close()

    def wait(self) -> None:
        deadline = time.monotonic() + self._settings.shutdown_timeout_s + _EXIT_S
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())
            process.kill()

    def _watch(self, process: "subprocess.Popen[bytes]") -> None:
        if status := process.wait():
            self._engine.kill(f"it was ended because a front's process has ended with status {status}")
