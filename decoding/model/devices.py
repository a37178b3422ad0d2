"""Picks the device and the number of threads, and tells whether the device still works."""

import os

import torch

from decoding.batch import DeviceLostError
from decoding.model import cgroups


def choose_device(name: str) -> torch.device:
    """`name` is "auto", "cuda" or "cpu"."""
    if name != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    # `device_count` asks NVML, which also lists a card that this build of CUDA cannot use.
    if name != "cpu" and torch.cuda.device_count():
        raise ValueError(
            f"PyTorch sees a GPU but cannot use it, most often as its driver is too old for CUDA {torch.version.cuda}; "
            "update the driver, or use --device cpu"
        )
    if name == "cuda":
        raise ValueError("PyTorch finds no CUDA device; use --device cpu")
    return torch.device("cpu")


def limit_threads() -> None:
    """PyTorch starts a thread for each core of the machine, and under a CPU quota all are throttled in mid-step."""
    if not os.environ.get("OMP_NUM_THREADS") and (num_cores := cgroups.cpu_limit()) is not None:
        torch.set_num_threads(min(torch.get_num_threads(), max(int(num_cores), 1)))


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        try:
            torch.cuda.current_stream(device).synchronize()
        except RuntimeError as error:  # after a kernel's fault, the CUDA context is unusable
            raise DeviceLostError(str(error)) from error
