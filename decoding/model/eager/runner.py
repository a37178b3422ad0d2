"""Runs a step's batch through PyTorch's own operations: on the CPU, and for recurrent models also on a GPU."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from decoding.batch import Batch, Picks, Segment, StepResult
from decoding.model.devices import wait_for
from decoding.model.eager.attention import PagedAttention
from decoding.model.eager.sampler import HostPicks
from decoding.model.layers.attention_hook import forward
from decoding.model.layers.kv_cache import LayerShape, count_pages, probe_layers
from decoding.model.layers.recurrent import state_bytes


class EagerRunner:
    # Small, as the prefix cache reuses only whole pages, and on a CPU each recomputed token costs milliseconds.
    page_size = 4
    max_steps_in_flight = 1

    def __init__(self, model: Any, num_tokens: int, pool_bytes: int) -> None:
        """`num_tokens` is the tokenizer's length: logits past it are padding."""
        self.model = model
        self._num_tokens = num_tokens
        self._device = model.get_input_embeddings().weight.device
        layers = self.find_layers()
        self.max_states = None
        if num_state_bytes := state_bytes(model, layers[0].dtype):
            pool_bytes //= 2  # the other half is for recurrent states
            self.max_states = max(pool_bytes // num_state_bytes, 1)
        self.num_pages = count_pages(pool_bytes, layers, self.page_size)
        self.pools = {
            shape.layer.index: shape.new_pool(self.num_pages * self.page_size, self._device) for shape in layers
        }

    def find_layers(self) -> list[LayerShape]:
        return probe_layers(self.model)

    def new_step(self, segments: list[Segment]) -> Any:
        return PagedAttention(self.pools, self.page_size, segments)

    def submit(self, batch: Batch) -> None:
        self._batch = batch

    def collect(self) -> StepResult:
        """The host computes the step itself, so nothing is gained by starting it earlier."""
        started = time.perf_counter()
        return StepResult(self.run(self._batch), time.perf_counter() - started)

    def run(self, batch: Batch) -> Picks:
        # A chunk from the middle of a prompt needs no logits, but not every kernel takes zero rows.
        rows = [point.row for point in batch.sample_points] or [0]
        return HostPicks(self.compute_logits(batch.segments, rows).numpy(), batch.sample_points)

    def compute_logits(self, segments: list[Segment], rows: Sequence[int]) -> Tensor:
        """fp32 [rows, tokens], on the host. Rows are counted over all segments."""
        token_ids = [token_id for segment in segments for token_id in segment.token_ids]
        positions = [s.start + offset for s in segments for offset in range(len(s.token_ids))]
        try:
            step = self.new_step(segments)
            inputs = [torch.tensor(x, device=self._device) for x in (token_ids, positions, rows)]
            return forward(self.model, step, *inputs)[:, : self._num_tokens].float().cpu()
        except RuntimeError:
            wait_for(self._device)  # raises if no later step could run either
            raise
