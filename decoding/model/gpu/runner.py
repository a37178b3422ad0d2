"""A step on the GPU, as the host sees it. `start.py` builds a runner for a model."""

from typing import TYPE_CHECKING

from decoding.batch import Batch, Picks
from decoding.model.gpu.host.sampler_inputs import SamplerBuffers
from decoding.model.gpu.host.shapes import PAGE_SIZE
from decoding.model.gpu.host.step_inputs import StepInputs

if TYPE_CHECKING:  # the host's share of the work needs no Triton
    from decoding.model.gpu.device_work import DeviceWork


class GpuRunner:
    page_size = PAGE_SIZE
    max_states = None

    def __init__(
        self, inputs: StepInputs, sampler_buffers: SamplerBuffers, work: "DeviceWork | None", num_pages: int
    ) -> None:
        """Without `work`, only the host's share is done, to time it. Every pick is then token 0."""
        self._inputs = inputs
        self._sampler_buffers = sampler_buffers
        self.work = work
        self.num_pages = num_pages

    def run(self, batch: Batch) -> Picks:
        shape = self._inputs.write(batch)
        if self.work is None:
            self._sampler_buffers.write(batch)
            return self._sampler_buffers.read(batch)
        try:
            self.work.start_forward(shape)
            self._sampler_buffers.write(batch)
            self._sampler_buffers.add_spare_masks(batch, self.work.is_busy)
            self.work.start_sampling(self._sampler_buffers)
        finally:
            # Also after a failure: the next step must not write to pinned memory that is still being copied.
            self.work.wait()
        return self._sampler_buffers.read(batch)
