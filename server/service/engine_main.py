"""The engine's process. `engine_process.py` starts it, and lists the messages of the start.

One thread both loads the model and steps it: a second team of OpenMP threads would slow every operation.
"""

import gc
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from server.config.logs import set_up_logging
from server.service.engine_process import EngineFacts
from server.service.interpreter import tune_interpreter

if TYPE_CHECKING:
    from decoding.engine.engine import Engine


def main() -> None:
    # A terminal or systemd signals all of a server's processes. The front drains its requests, and then ends this one.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_the_front, name="lifeline", daemon=True).start()
    fronts = [socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:]]
    with Connection(os.dup(fronts[0].fileno())) as connection:
        try:
            engine = _load(connection)
        except (OSError, ValueError) as error:
            connection.send(ValueError(str(error)))
            return
    from decoding.engine.worker import Worker

    Worker(engine, *fronts).run()


def _exit_with_the_front() -> None:
    """Standard input is a pipe that only the first front holds, so it closes however that ends."""
    os.read(0, 1)
    os._exit(0)


def _load(connection: Connection) -> "Engine":
    gc.disable()  # collections would only slow the imports
    settings, loader_class, log_level = connection.recv()
    set_up_logging(log_level)
    from decoding.engine.engine import Engine, EngineSettings
    from decoding.model.load import ModelLoader

    gc.freeze()
    gc.enable()
    loader = (loader_class or ModelLoader)(settings.model)
    connection.send(None)
    num_tokens, build_vocabulary = connection.recv()
    with ThreadPoolExecutor(1) as pool:
        vocabulary = pool.submit(build_vocabulary)
        runner, max_num_seqs, max_step_tokens, device_name = loader.load_runner(num_tokens)
    engine_settings = EngineSettings(max_num_seqs, max_step_tokens, settings.uses_drafts, settings.caches_prefixes)
    engine = Engine(runner, vocabulary.result(), engine_settings)
    connection.send(EngineFacts(max_num_seqs, engine.max_length, device_name))
    del build_vocabulary
    tune_interpreter()
    return engine


if __name__ == "__main__":
    main()
