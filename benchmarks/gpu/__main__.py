"""Runs the GPU tests, and then prints a table of timings beside their targets."""

import argparse
import os
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import torch

_TESTS = "tests/decoding/model/gpu"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a tiny model, which needs no GPU; its times mean nothing")
    parser.add_argument("--no-tests", action="store_true", help="only the timings")
    options = parser.parse_args(arguments)
    has_gpu = torch.cuda.is_available()
    if not has_gpu:
        if not options.tiny:
            parser.error("PyTorch finds no CUDA device; --tiny runs without one")
        os.environ["TRITON_INTERPRET"] = "1"
    started = time.perf_counter()
    # The timings follow a failed test too, as time on a GPU is often short.
    status = 0 if options.no_tests else _run_tests()

    from benchmarks.gpu.measure import LLAMA_8B, TINY, measure  # imports Triton, which reads the switch above

    scale = TINY if options.tiny else LLAMA_8B
    hardware = torch.cuda.get_device_name() if has_gpu else "the CPU, with interpreted kernels"
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    print(f"\nRandom weights in {scale.name}, {scale.dtype}, on {hardware}; {versions}.")
    print("Replayed: each step does all its work, and then scripted replies take the place of the model's picks.\n")
    print("| | measured | target for Llama-3.1-8B on an H100 |\n|---|---|---|")
    for row in measure(scale, torch.device("cuda" if has_gpu else "cpu")):
        print(f"| {' | '.join(row)} |", flush=True)
    verdict = "were not run" if options.no_tests else "FAILED" if status else "passed"
    print(f"\nThe GPU tests {verdict}. In all: {time.perf_counter() - started:.0f} s.")
    return status


def _run_tests() -> int:
    """Without the project's main conftest, so that neither the server's packages nor a download is needed."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--confcutdir={_TESTS}", _TESTS]
    # Tiny reference models gain nothing from threads.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
