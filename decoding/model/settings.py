"""Which model to load, and how. Plain data, so the flag parser can import it without torch."""

from dataclasses import dataclass
from typing import Literal

# "kernels": our Numba kernels, if they suit the model and the processor. "int8": those, on 8-bit weights.
# "plain": only PyTorch's operations.
CpuMode = Literal["kernels", "int8", "plain"]


@dataclass(frozen=True)
class ModelSettings:
    name: str  # on the hub, or a folder
    device: str = "auto"
    dtype: str = "auto"
    cpu_mode: CpuMode = "kernels"
    trusts_remote_code: bool = False
    # Each None is chosen from the model and the device.
    max_length: int | None = None  # of prompt and reply
    max_num_seqs: int = 64
    max_step_tokens: int | None = None
    kv_cache_bytes: int | None = None
    gpu_memory_utilization: float = 0.9
