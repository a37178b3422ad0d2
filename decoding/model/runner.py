"""Runs a step's batch through the model on the CPU."""

from pathlib import Path
from typing import Any

import psutil
import torch

from decoding.model.attention import PagedAttention
from decoding.model.batch import Batch, Picks
from decoding.model.modules import forward, probe_layers
from decoding.model.sampler import HostPicks

_MAX_DEFAULT_POOL_BYTES = 8 * 2**30


class EagerRunner:
    # Only whole pages are reused, and on a CPU each token computed again costs milliseconds.
    page_size = 4
    # Long enough to keep the cores busy, short enough that streams do not stall behind a prompt.
    default_step_tokens = 256

    def __init__(self, model: Any, num_tokens: int, pool_bytes: int | None = None) -> None:
        """`num_tokens` is the tokenizer's length: logits past it are padding."""
        self._model = model
        self._num_tokens = num_tokens
        layers = probe_layers(model)
        page_bytes = self.page_size * sum(layer.token_bytes for layer in layers)
        self.num_pages = (pool_bytes or _default_pool_bytes()) // page_bytes
        self._pools = [layer.new_pool(self.num_pages * self.page_size, torch.device("cpu")) for layer in layers]

    def run(self, batch: Batch) -> Picks:
        segments = batch.segments
        token_ids = [token_id for segment in segments for token_id in segment.token_ids]
        positions = [s.start + offset for s in segments for offset in range(len(s.token_ids))]
        # A chunk from the middle of a prompt needs no logits, but not every kernel takes zero rows.
        rows = [choice.row for choice in batch.choices] or [0]
        step = PagedAttention(self._pools, self.page_size, segments)
        logits = forward(self._model, step, torch.tensor(token_ids), torch.tensor(positions), torch.tensor(rows))
        return HostPicks(logits[:, : self._num_tokens].float().numpy(), batch.choices)


def _default_pool_bytes() -> int:
    available = psutil.virtual_memory().available
    container_limit = Path("/sys/fs/cgroup/memory.max")
    if container_limit.exists() and (limit := container_limit.read_text().strip()).isdigit():
        available = min(available, int(limit) - psutil.Process().memory_info().rss)
    return min(available // 2, _MAX_DEFAULT_POOL_BYTES)
