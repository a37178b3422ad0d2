"""The part of a step that runs on the GPU. All steps are queued on one stream, and each is waited for once."""

import time
from collections import deque
from typing import Any

import torch
from torch import Tensor

from decoding.model.devices import wait_for
from decoding.model.gpu.graphs import Graphs
from decoding.model.gpu.host.sampler_inputs import RESULT_WORDS, SamplerBuffers
from decoding.model.gpu.host.shapes import PAGE_SIZE, StepLimits, StepShape
from decoding.model.gpu.host.step_inputs import StepInputs
from decoding.model.gpu.kernels.attention import TritonAttention
from decoding.model.gpu.kernels.sampler import DeviceSampler
from decoding.model.layers.attention_hook import forward
from decoding.model.layers.kv_cache import LayerShape


class _HostEvent:
    """For Triton's interpreter, which has done all work by the time that it returns."""

    def record(self) -> None:
        self.time_ms = time.perf_counter() * 1000

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "_HostEvent") -> float:
        return end.time_ms - self.time_ms


class DeviceWork:
    def __init__(
        self, model: Any, layers: list[LayerShape], limits: StepLimits, inputs: StepInputs, uses_graphs: bool
    ) -> None:
        weight = model.get_input_embeddings().weight
        self._device: torch.device = weight.device
        self._model = model
        self._layers = layers
        self._shapes = limits.all_shapes()
        self._inputs = inputs
        self._uses_graphs = uses_graphs
        self.sampler = DeviceSampler(limits, weight.dtype, self._device)
        self.graphs = Graphs()
        self.pools: list[Tensor] = []
        # Four for each step in flight: before and after its forward pass, and before and after its sampling.
        self._events: deque[Any] = deque()

    def set_pool(self, num_pages: int) -> None:
        """Make a new, empty pool. On a GPU, all memory that steps need is taken when this returns."""
        # Graphs hold the old pool's address, so they must be captured again.
        self.graphs.by_shape.clear()
        self.pools = []
        is_cuda = self._device.type == "cuda"
        if is_cuda:
            torch.cuda.empty_cache()
        self.pools = [layer.new_pool(num_pages * PAGE_SIZE, self._device) for layer in self._layers]
        if not is_cuda:
            return
        if self._uses_graphs:
            self.graphs.capture(self._shapes, self._upload_padding, self._forward)
        # The first run of each shape loads its kernels, or uploads its graph.
        for shape in self._shapes:
            self._inputs.write_padding(shape)
            self.start_forward(shape)
            self.wait()

    def start_forward(self, shape: StepShape, previous: SamplerBuffers | None = None) -> None:
        """`previous` has the results of the step before, if this one has pending picks."""
        self._record_event()
        self._inputs.upload()
        if previous is not None:
            step = self._inputs.on_device(shape)
            picks = previous.results.on_device[::RESULT_WORDS].index_select(0, (step.pending_picks - 1).clamp_(min=0))
            # A failed pick is a negative code. Its job ends, but its row must still hold a token id.
            step.token_ids.copy_(torch.where(step.pending_picks > 0, picks.clamp_(min=0), step.token_ids))
        if (graph := self.graphs.by_shape.get(shape)) is not None:
            graph.replay()
        else:
            self._forward(shape)
        self._record_event()

    def start_sampling(self, sampler_buffers: SamplerBuffers) -> None:
        self._record_event()
        self.sampler.start(sampler_buffers)
        self._record_event()

    def wait_for_step(self) -> float:
        """Wait for the oldest step, but not for the one behind it. Returns the seconds that the device spent on it."""
        events = [self._events.popleft() for _ in range(4)]
        events[3].synchronize()
        return (events[0].elapsed_time(events[1]) + events[2].elapsed_time(events[3])) / 1000

    def wait(self) -> None:
        """Wait for all that is queued, and forget the steps in flight."""
        self._events.clear()
        wait_for(self._device)

    def _record_event(self) -> None:
        event = torch.cuda.Event(enable_timing=True) if self._device.type == "cuda" else _HostEvent()
        event.record()
        self._events.append(event)

    def _upload_padding(self, shape: StepShape) -> None:
        self._inputs.write_padding(shape)
        self._inputs.upload()

    def _forward(self, shape: StepShape) -> None:
        """Depends on nothing but the shape and the contents of static buffers."""
        step = self._inputs.on_device(shape)
        attention = TritonAttention(self.pools, step, shape.max_parts)
        logits = forward(self._model, attention, step.token_ids.long(), step.positions.long(), step.logit_rows.long())
        kept = self.sampler.logits
        kept[: shape.num_logit_rows].copy_(logits[:, : kept.shape[1]])
