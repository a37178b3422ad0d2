"""Starts and stops `tooljig serve` with the scripted runner. Run as a module, it is that server."""

import contextlib
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil


@contextlib.contextmanager
def running_server(folder: Path, uses_gpu: bool, flags: list[str]) -> Iterator[tuple[int, psutil.Process]]:
    """Yields its port and its process. The folder holds the checkpoint and the scripts."""
    command = [sys.executable, "-m", __name__, str(folder), "gpu" if uses_gpu else "timer", *flags]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            ports = (found[1] for line in process.stdout if (found := re.search(r"http://127\.0\.0\.1:(\d+)/v1", line)))
            if (port := next(ports, None)) is None:
                sys.exit("The server did not start.")
            yield int(port), psutil.Process(process.pid)
        finally:
            process.terminate()


def cpu_seconds(server: psutil.Process) -> float:
    """Of the server and all its child processes, living or ended."""
    total = 0.0
    for process in (server, *server.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def _serve(folder: str, device: str, *flags: str) -> None:
    from benchmarks.serving.loaders import ReplayLoader, SimulatedLoader
    from server.commands.serve import serve
    from server.config.flags import parse_options

    loader_class = ReplayLoader if device == "gpu" else SimulatedLoader
    serve(parse_options([folder, "--port", "0", "--log-level", "warning", *flags]), loader_class)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
