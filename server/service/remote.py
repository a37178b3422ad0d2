"""Calls methods of an object in another front process. multiprocessing's managers would need a port or a name."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from server.errors import EngineDiedError


class Remote:
    """Stands for the object that `answer_calls` has at the connection's other end. Calls block."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            with self._lock:
                self._connection.send((method, arguments))
                answer = self._connection.recv()
        except (EOFError, OSError):
            raise EngineDiedError("a front's process has ended, which ends the engine too") from None
        if isinstance(answer, Exception):
            raise answer
        return answer


def answer_calls(connection: Connection, target: object) -> None:
    """On a new thread, until the other end closes."""

    def run() -> None:
        with suppress(EOFError, OSError):
            while True:
                method, arguments = connection.recv()
                try:
                    answer = getattr(target, method)(*arguments)
                except Exception as error:
                    answer = error
                connection.send(answer)

    threading.Thread(target=run, name="calls", daemon=True).start()
