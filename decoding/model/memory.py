"""Whether a model fits in the host's memory, and how much the KV pool takes there."""

from pathlib import Path

import psutil
from torch import nn

_MAX_DEFAULT_POOL_BYTES = 8 * 2**30


def available_bytes() -> int:
    """Of the machine, or of the container if that has less."""
    available = psutil.virtual_memory().available
    container_limit = Path("/sys/fs/cgroup/memory.max")
    if container_limit.exists() and (limit := container_limit.read_text().strip()).isdigit():
        available = min(available, int(limit) - psutil.Process().memory_info().rss)
    return available


def check_host(num_weight_bytes: int, asked_pool_bytes: int | None) -> None:
    """For a model that will run on the CPU, before its weights are loaded."""
    if num_weight_bytes > (available := available_bytes()):
        raise ValueError(
            f"its weights take {gibibytes(num_weight_bytes)}, and {gibibytes(available)} of memory are free; "
            "use a smaller model, or --dtype bfloat16"
        )
    if (asked_pool_bytes or 0) > (rest := available - num_weight_bytes):
        raise ValueError(f"only {gibibytes(rest)} of memory are free beside the weights; lower --kv-cache-memory-bytes")


def host_pool_bytes(asked_bytes: int | None) -> int:
    """Call this once the weights are loaded."""
    return asked_bytes or min(available_bytes() // 2, _MAX_DEFAULT_POOL_BYTES)


def weight_bytes(model: nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def gibibytes(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.2f} GiB"
