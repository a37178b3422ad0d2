"""Whether a model fits on the card, and how much is left for the KV pool."""

from dataclasses import dataclass
from typing import Any

import torch

from decoding.model.layers.kv_cache import least_token_bytes, probe_layers, token_bytes
from decoding.model.memory import gibibytes, weight_bytes

# Always left free: the driver and the sampler's growing buffer still allocate after start-up.
_MARGIN_BYTES = 384 * 2**20
_MIN_CAPABILITY = (8, 0)
# Allowed for the steps of a recurrent model. They have no fixed shapes that a profiling run could measure.
_EAGER_STEP_BYTES = 2**30
MIN_POOL_TOKENS = 1024


class GpuError(ValueError):
    """This model cannot be served on this GPU with these settings."""


def check_card(model: Any, device: torch.device) -> None:
    """Call before the weights are downloaded, so that the user reads sizes instead of an allocator's traceback."""
    if (capability := torch.cuda.get_device_capability(device)) < _MIN_CAPABILITY:
        raise GpuError(
            f"{torch.cuda.get_device_name(device)} has compute capability {capability[0]}.{capability[1]}, "
            "but the kernels need 8.0 or later. Use --device cpu."
        )
    free, total = torch.cuda.mem_get_info(device)
    needed = weight_bytes(model)
    if needed + _MARGIN_BYTES > free:
        halving = "--dtype bfloat16, " if model.dtype == torch.float32 else ""
        raise GpuError(
            f"the model does not fit on the GPU: its weights take {gibibytes(needed)}, and {gibibytes(free)} of "
            f"{gibibytes(total)} are free. Use {halving}a smaller model, a GPU with more free memory, or --device cpu."
        )


@dataclass(frozen=True)
class MemoryUse:
    """Measured with everything in place but the pool, in bytes."""

    total: int
    free: int
    weights: int
    steps: int  # buffers, activations and graphs

    def pool_bytes(self, utilization: float, asked_bytes: int | None, min_tokens: int, bytes_per_token: int) -> int:
        """What was asked for, or else the rest of this process's share of the card."""
        available = max(self.free - _MARGIN_BYTES, 0)
        share = max(int(utilization * self.total) - self.weights - self.steps, 0)
        room = available if asked_bytes else min(available, share)
        if (asked_bytes or min_tokens * bytes_per_token) <= room:
            return asked_bytes or room
        if asked_bytes:
            wanted, remedy = f"the KV pool was to take {gibibytes(asked_bytes)}", "Lower --kv-cache-memory-bytes"
        else:
            wanted = f"a KV pool of {min_tokens} tokens takes {gibibytes(min_tokens * bytes_per_token)}"
            first = f"Raise --gpu-memory-utilization (now {utilization})" if share < available else "Free GPU memory"
            remedy = f"{first}, lower --max-model-len"
        raise GpuError(
            f"the model does not fit on the GPU: of {gibibytes(self.total)}, the weights take "
            f"{gibibytes(self.weights)} and the steps {gibibytes(self.steps)}. That leaves {gibibytes(room)}, but "
            f"{wanted}. {remedy} or --max-num-batched-tokens, or use a smaller model."
        )


def check_pool(outline: Any, utilization: float, asked_bytes: int | None, min_tokens: int) -> None:
    """Before the download, so it refuses only a pool that could not fit even if steps took no memory."""
    free, total = torch.cuda.mem_get_info()
    use = MemoryUse(total, free - weight_bytes(outline), weight_bytes(outline), steps=0)
    use.pool_bytes(utilization, asked_bytes, min_tokens, least_token_bytes(outline))


def eager_pool_bytes(model: Any, utilization: float, asked_bytes: int | None) -> int:
    """For a recurrent model that is already on the card. Its states take half of this."""
    free, total = torch.cuda.mem_get_info()
    use = MemoryUse(total, free - _EAGER_STEP_BYTES, weight_bytes(model), _EAGER_STEP_BYTES)
    return use.pool_bytes(utilization, asked_bytes, MIN_POOL_TOKENS, 2 * token_bytes(probe_layers(model)))
