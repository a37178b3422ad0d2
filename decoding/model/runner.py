"""Runs a step's batch through the model, with all tokens packed as one row."""

from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from decoding.model.attention import AttentionLayer, PagedAttention
from decoding.model.batch import Batch, Picks
from decoding.model.modules import StepAttention, UnsupportedModelError
from decoding.model.sampler import HostPicks

_MAX_DEFAULT_CPU_POOL_BYTES = 8 * 2**30


class EagerRunner:
    # Only whole pages are reused, and on a CPU each token computed again costs milliseconds.
    page_size = 4

    def __init__(self, model: Any, num_tokens: int, pool_bytes: int | None = None) -> None:
        """`num_tokens` is the tokenizer's length: logits past it are padding."""
        self._model = model
        self._num_tokens = num_tokens
        self._device = model.get_input_embeddings().weight.device
        # Long enough to keep the device busy, short enough that streams do not stall behind a prompt.
        self.default_step_tokens = 256 if self._device.type == "cpu" else 2048
        probe = _Probe()
        self._forward(probe, [0], [0], [0])
        if sorted(probe.key_values) != list(range(model.config.get_text_config().num_hidden_layers)):
            raise UnsupportedModelError(f"{type(model).__name__} does not use transformers' attention interface")
        samples = [probe.key_values[index] for index in sorted(probe.key_values)]
        page_bytes = self.page_size * sum(sample.nbytes for sample in samples)
        self.num_pages = (pool_bytes or _default_pool_bytes(self._device)) // page_bytes
        num_slots = self.num_pages * self.page_size
        # Left unwritten, so that the system backs only the pages that come into use.
        self._pools = [s.new_empty(2, s.shape[2], num_slots, s.shape[3]) for s in samples]

    def run(self, batch: Batch) -> Picks:
        segments = batch.segments
        token_ids = [token_id for segment in segments for token_id in segment.token_ids]
        positions = [s.start + offset for s in segments for offset in range(len(s.token_ids))]
        # A chunk from the middle of a prompt needs no logits, but not every kernel takes zero rows.
        rows = [choice.row for choice in batch.choices] or [0]
        logits = self._forward(PagedAttention(self._pools, self.page_size, segments), token_ids, positions, rows)
        return HostPicks(logits[:, : self._num_tokens].float().cpu().numpy(), batch.choices)

    @torch.inference_mode()
    def _forward(self, step: StepAttention, token_ids: list[int], positions: list[int], rows: list[int]) -> Tensor:
        return self._model(
            input_ids=torch.tensor([token_ids], device=self._device),
            position_ids=torch.tensor([positions], device=self._device),
            logits_to_keep=torch.tensor(rows, device=self._device),
            use_cache=False,
            step=step,
        ).logits[0]


class _Probe:
    """Stands in for attention once, to see what each layer stores for a token."""

    def __init__(self) -> None:
        self.key_values: dict[int, Tensor] = {}

    def attend(self, layer: AttentionLayer, query: Tensor, key_value: Tensor) -> Tensor:
        self.key_values[layer.index] = key_value
        return query.new_zeros(query.shape)


def _default_pool_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] * 3 // 4
    available = psutil.virtual_memory().available
    container_limit = Path("/sys/fs/cgroup/memory.max")
    if container_limit.exists() and (limit := container_limit.read_text().strip()).isdigit():
        available = min(available, int(limit) - psutil.Process().memory_info().rss)
    return min(available // 2, _MAX_DEFAULT_CPU_POOL_BYTES)
