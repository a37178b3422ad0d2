"""Picks the device, and tells whether it still works."""

import torch

from decoding.batch import DeviceLostError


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


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        try:
            torch.cuda.current_stream(device).synchronize()
        except RuntimeError as error:  # after a kernel's fault, the CUDA context is unusable
            raise DeviceLostError(str(error)) from error
