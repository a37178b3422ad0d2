"""Starts and stops the engine's process, which runs `engine_main.py`.

It shares a socket pair with each front, so there is no port or name that another program could reach. At the start it
exchanges pickles with the first: the settings; None once the model is accepted; the tokenizer; and `EngineFacts` once
the weights are loaded. A refusal is a ValueError in place of an answer. After that, `decoding.engine.messages` applies.
"""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from huggingface_hub import constants as hub_constants

from server.config.settings import ServiceSettings

if TYPE_CHECKING:
    from decoding.model.load import ModelLoader
    from decoding.vocabulary import Vocabulary


class EngineFacts(NamedTuple):
    max_num_seqs: int
    pool_tokens: int  # that the KV cache holds
    device_name: str


class EngineLink(NamedTuple):
    """Stands for the `EngineProcess` in the fronts other than the first, which has already loaded it."""

    socket: socket.socket
    pid: int
    facts: EngineFacts
    front_index: int

    def wait_until_accepted(self) -> None:
        pass

    def load(self, num_tokens: int, build_vocabulary: "Callable[[], Vocabulary]") -> EngineFacts:
        return self.facts


def start_module(module: str, descriptors: list[int]) -> "subprocess.Popen[bytes]":
    """Its arguments are the descriptors that it inherits. Its standard input closes however this process ends."""
    is_offline = hub_constants.HF_HUB_OFFLINE
    # Not multiprocessing.Process: its child imports the main module again, which under Ray is Ray's worker.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, descriptors)],
        bufsize=0,
        stdin=subprocess.PIPE,
        pass_fds=descriptors,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": str(int(is_offline))},
    )


class EngineProcess:
    """The process ends with the `with` block, and with this process."""

    front_index = 0
    facts: EngineFacts  # once loaded

    def __init__(self, settings: ServiceSettings, loader_class: "type[ModelLoader] | None", log_level: str) -> None:
        ours, theirs = zip(*(socket.socketpair() for _ in range(settings.num_fronts)), strict=True)
        self.socket, *self.other_sockets = ours
        self.is_stopped = False
        self._cause_of_kill = ""
        self._process = start_module(f"{__package__}.engine_main", [end.fileno() for end in theirs])
        for end in theirs:
            end.close()
        self.pid = self._process.pid
        self._connection = Connection(os.dup(self.socket.fileno()))
        self._connection.send((settings, loader_class, log_level))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self.wait()

    def wait_until_accepted(self) -> None:
        """Raises a ValueError if the model cannot run here."""
        self._receive()

    def load(self, num_tokens: int, build_vocabulary: "Callable[[], Vocabulary]") -> EngineFacts:
        with self._connection:
            self._connection.send((num_tokens, build_vocabulary))
            self.facts = self._receive()
        return self.facts

    def stop(self) -> None:
        """It keeps nothing that would need saving."""
        self.is_stopped = True
        self._process.kill()

    def kill(self, cause: str) -> None:
        """For a fault elsewhere that must end the server, as the engine's own death does."""
        self._cause_of_kill = cause
        self._process.kill()

    def wait(self) -> str:
        """Returns how the process has ended, as a clause."""
        if (status := self._process.wait()) == -signal.SIGKILL:
            return self._cause_of_kill or "the engine's process was killed, as happens when memory runs out"
        return f"the engine's process has ended with status {status}"

    def _receive(self) -> Any:
        try:
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise ValueError(self.wait()) from None
        if isinstance(answer, ValueError):
            raise answer
        return answer
