"""Starts and stops the engine's process, which runs `engine_main.py`.

The two share a socket pair, so there is no port or name that another program could reach. At the start they exchange
pickles: the settings; None once the model is accepted; the tokenizer; and `EngineFacts` once the weights are loaded.
A refusal is a ValueError in place of an answer. After that, `decoding.engine.messages` applies.
"""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from server.config.settings import ServiceSettings

if TYPE_CHECKING:
    from decoding.model.load import ModelLoader
    from decoding.vocabulary import Vocabulary


class EngineFacts(NamedTuple):
    max_num_seqs: int
    pool_tokens: int  # that the KV cache holds
    device_name: str


class EngineProcess:
    """The process ends with the `with` block, and with this process."""

    def __init__(
        self, settings: ServiceSettings, loader_class: "type[ModelLoader] | None", log_level: str, is_offline: bool
    ) -> None:
        self.socket, theirs = socket.socketpair()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": str(int(is_offline))}
        with theirs:
            # Not multiprocessing.Process: its child imports the main module again, which under Ray is Ray's worker.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.engine_main", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=environment,
            )
        self.pid = self._process.pid
        self._connection = Connection(os.dup(self.socket.fileno()))
        self._connection.send((settings, loader_class, log_level))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.wait()

    def wait_until_accepted(self) -> None:
        """Raises a ValueError if the model cannot run here."""
        self._receive()

    def load(self, num_tokens: int, build_vocabulary: "Callable[[], Vocabulary]") -> EngineFacts:
        with self._connection:
            self._connection.send((num_tokens, build_vocabulary))
            return self._receive()

    def kill(self) -> None:
        """It keeps nothing that would need saving."""
        self._process.kill()

    def wait(self) -> str:
        """Returns how the process has ended, as a clause."""
        if (status := self._process.wait()) == -signal.SIGKILL:
            return "the engine's process was killed, as happens when memory runs out"
        return f"the engine's process has ended with status {status}"

    def _receive(self) -> Any:
        try:
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise ValueError(self.wait()) from None
        if isinstance(answer, ValueError):
            raise answer
        return answer
