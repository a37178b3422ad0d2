"""Whether a model fits in the host's memory, and how much the KV pool takes there."""

import psutil
from torch import nn

from decoding.model import cgroups

_MAX_DEFAULT_POOL_BYTES = 8 * 2**30


def available_bytes() -> int:
    """Of the machine, or of the container if that has less."""
    of_machine, of_container = psutil.virtual_memory().available, cgroups.free_memory_bytes()
    return of_machine if of_container is None else min(of_machine, of_container)


def check_host(num_weight_bytes: int, asked_pool_bytes: int | None = None) -> None:
    """Call this before the weights are loaded."""
    if num_weight_bytes > (available := available_bytes()):
        raise ValueError(
            f"its weights take {gibibytes(num_weight_bytes)}, and {gibibytes(available)} of memory are free; "
            "use a smaller model, or --dtype bfloat16"
        )
    if (asked_pool_bytes or 0) > (rest := available - num_weight_bytes):
        raise ValueError(f"only {gibibytes(rest)} of memory are free beside the weights; lower --kv-cache-memory-bytes")


def host_pool_bytes(asked_bytes: int | None) -> int:
    """What was asked for, or else a share of the memory that is free now."""
    return asked_bytes or min(available_bytes() // 2, _MAX_DEFAULT_POOL_BYTES)


def weight_bytes(model: nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def gibibytes(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.2f} GiB"
