"""The part of a step that runs on the GPU. It is queued on one stream, and waited for once."""

from typing import Any

import torch
from torch import Tensor

from decoding.model.devices import wait_for
from decoding.model.gpu.graphs import Graphs
from decoding.model.gpu.host.sampler_inputs import SamplerBuffers
from decoding.model.gpu.host.shapes import PAGE_SIZE, StepLimits, StepShape
from decoding.model.gpu.host.step_inputs import StepInputs
from decoding.model.gpu.kernels.attention import TritonAttention
from decoding.model.gpu.kernels.sampler import DeviceSampler
from decoding.model.layers.attention_hook import forward
from decoding.model.layers.kv_cache import LayerShape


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

    def start_forward(self, shape: StepShape) -> None:
        self._inputs.upload()
        if (graph := self.graphs.by_shape.get(shape)) is not None:
            graph.replay()
        else:
            self._forward(shape)

    def start_sampling(self, sampler_buffers: SamplerBuffers) -> None:
        self.sampler.start(sampler_buffers)

    def is_busy(self) -> bool:
        """Whether queued work is still running. Does not block."""
        return self._device.type == "cuda" and not torch.cuda.current_stream(self._device).query()

    def wait(self) -> None:
        wait_for(self._device)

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
