"""Which model to load, and how. Plain data, so the flag parser can import it without torch."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

# "kernels": our Numba kernels, if they suit the model and the processor. "int8": those, on 8-bit weights.
# "plain": only PyTorch's operations.
CpuMode = Literal["kernels", "int8", "plain"]


class _Defaults(NamedTuple):
    max_num_seqs: int
    max_step_tokens: int  # also the size of a prefill chunk


# Enough to keep the cores busy, yet streams do not stall behind a prompt.
_CPU_DEFAULTS = _Defaults(64, 256)
# By the least GiB of a card. Activations and logits grow with a step, and a small card needs that memory for its KV
# cache. A step has room for 8 tokens or more of each sequence, so that speculative decoding goes on under full load.
_GPU_DEFAULTS = {120: _Defaults(512, 4096), 60: _Defaults(256, 2048), 20: _Defaults(128, 2048), 0: _Defaults(64, 512)}
MAX_DEFAULT_NUM_SEQS = max(defaults.max_num_seqs for defaults in _GPU_DEFAULTS.values())


@dataclass(frozen=True)
class ModelSettings:
    name: str  # on the hub, or a folder
    device: str = "auto"
    dtype: str = "auto"
    cpu_mode: CpuMode = "kernels"
    trusts_remote_code: bool = False
    # Each None is chosen from the model and the device.
    max_length: int | None = None  # of prompt and reply
    max_num_seqs: int | None = None
    max_step_tokens: int | None = None
    kv_cache_bytes: int | None = None
    gpu_memory_utilization: float = 0.9

    def step_limits(self, card_bytes: int | None) -> tuple[int, int]:
        """The most sequences and the most tokens in a step, on a GPU with that much memory or else on the CPU."""
        defaults = _CPU_DEFAULTS
        if card_bytes is not None:
            defaults = next(row for gibibytes, row in _GPU_DEFAULTS.items() if card_bytes >= gibibytes * 2**30)
        max_num_seqs = self.max_num_seqs or defaults.max_num_seqs
        return max_num_seqs, self.max_step_tokens or max(defaults.max_step_tokens, max_num_seqs)
