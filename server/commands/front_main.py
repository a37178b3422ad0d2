"""A front process other than the first. `fronts.py` starts it, and lists what it inherits."""

import mmap
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import cast

from server.config.logs import set_up_logging
from server.errors import EngineDiedError
from server.http.open_requests import OpenRequests
from server.http.server import HttpServer, still_loading
from server.protocols.openai.responses_store import ResponseStore
from server.service.engine_process import EngineLink
from server.service.remote import Remote, answer_calls
from server.service.start import load_front


def main() -> None:
    # A terminal or systemd signals all of a server's processes. The first front passes on what it gets.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    listener, counts, engine_socket, *ends = map(int, sys.argv[1:])
    first, store, totals = (Connection(end) for end in ends)
    settings, index, engine_pid, facts = first.recv()
    http = HttpServer(still_loading, settings.api.limits.client_timeout, settings.shutdown_timeout_s)
    threading.Thread(target=_follow_the_first_front, args=[http], name="lifeline", daemon=True).start()
    service = load_front(settings.service, EngineLink(socket.socket(fileno=engine_socket), engine_pid, facts, index))
    set_up_logging(settings.log_level)  # only now, as the first front has logged the loading
    # Imported after `load_front`, which keeps torch out.
    from server.app import SharedState, create_app
    from server.service.metric_totals import FrontMetrics, MetricTotals

    open_requests = OpenRequests(mmap.mmap(counts, 0), index)
    shared = SharedState(cast(ResponseStore, Remote(store)), open_requests, cast(MetricTotals, Remote(totals)))
    http.app, http.fail_replies = create_app(service, settings.api, shared), service.engine.fail_jobs
    first.send(None)
    first.recv()
    answer_calls(first, FrontMetrics(service))
    with ThreadPoolExecutor(1, "http") as thread:  # on the main thread, uvicorn would handle signals itself
        thread.submit(http.run, [socket.socket(fileno=listener)]).result()


def _follow_the_first_front(http: HttpServer) -> None:
    """Standard input has a byte for each signal. It closes when the engine or any front has died."""
    while received := os.read(0, 1):
        http.handle_exit(received[0], None)
    if not http.started:
        os._exit(0)
    http.fail_replies(EngineDiedError())
    http.should_exit = True


if __name__ == "__main__":
    main()
