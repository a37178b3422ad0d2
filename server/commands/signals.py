"""Stops the process while the model loads."""

import os
import signal
import socket
import threading
from collections.abc import Callable
from types import FrameType

_EXIT_STATUSES = {signal.SIGTERM: 0, signal.SIGINT: 130}


def exit_at_once_on_signals() -> None:
    """Until `handle_signals` is called.

    A Python handler runs only between two bytecodes of the main thread, and one native call there can be a whole
    download. So another thread waits on the descriptor to which the interpreter writes each signal as it arrives.
    """
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def watch() -> None:
        with reader:
            while received := reader.recv(1):
                if received[0] in _EXIT_STATUSES:
                    os._exit(_EXIT_STATUSES[signal.Signals(received[0])])

    handle_signals(lambda *_: None)  # PID 1 gets only the signals that it has a handler for
    signal.set_wakeup_fd(writer.detach())
    threading.Thread(target=watch, name="signals", daemon=True).start()


def handle_signals(handler: Callable[[int, FrameType | None], None]) -> None:
    for number in _EXIT_STATUSES:
        signal.signal(number, handler)
    if (descriptor := signal.set_wakeup_fd(-1)) != -1:
        os.close(descriptor)  # ends the watching thread
