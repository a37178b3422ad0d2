"""A step on the GPU, as the host sees it. `start.py` builds a runner for a model."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from decoding.batch import Batch, StepResult
from decoding.model.gpu.host.sampler_inputs import SamplerBuffers
from decoding.model.gpu.host.shapes import PAGE_SIZE
from decoding.model.gpu.host.step_inputs import StepInputs

if TYPE_CHECKING:  # the host's share of the work needs no Triton
    from decoding.model.gpu.device_work import DeviceWork


class GpuRunner:
    page_size = PAGE_SIZE
    max_states = None
    max_steps_in_flight = 2

    def __init__(
        self, inputs: StepInputs, sampler_buffers: list[SamplerBuffers], work: "DeviceWork", num_pages: int
    ) -> None:
        """There are sampler buffers for each step in flight."""
        self._inputs = inputs
        self._sampler_buffers = deque(sampler_buffers)  # the newest step's come first
        self.work = work
        self.num_pages = num_pages
        self._in_flight: deque[tuple[Batch, SamplerBuffers]] = deque()

    def submit(self, batch: Batch) -> None:
        with self._drained_on_failure():
            has_pending_picks = any(segment.pending_pick is not None for segment in batch.segments)
            shape = self._inputs.write(batch)
            self.work.start_forward(shape, self._sampler_buffers[0] if has_pending_picks else None)
            self._sampler_buffers.rotate()
            buffers = self._sampler_buffers[0]
            buffers.write(batch)
            self.work.start_sampling(buffers)
            self._in_flight.append((batch, buffers))

    def collect(self) -> StepResult:
        with self._drained_on_failure():
            batch, buffers = self._in_flight.popleft()
            device_s = self.work.wait_for_step()
            return StepResult(buffers.read(batch), device_s)

    @contextlib.contextmanager
    def _drained_on_failure(self) -> Iterator[None]:
        """The next step must not write to pinned memory that is still being copied."""
        try:
            yield
        except Exception:
            self._in_flight.clear()
            self.work.wait()  # raises if the device is lost
            raise
