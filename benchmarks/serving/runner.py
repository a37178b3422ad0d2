"""The runner that the benchmark gives the server: the real `GpuRunner`, on a GPU or on a timer, with scripted picks."""

import time
from collections import deque

from benchmarks.serving.counters import DeviceCounters
from benchmarks.serving.script import ScriptedModel, ScriptedPicks
from decoding.batch import Batch, StepResult
from decoding.model.gpu.host.sampler_inputs import SamplerBuffers
from decoding.model.gpu.host.shapes import StepShape
from decoding.model.gpu.runner import GpuRunner


def step_seconds(num_rows: int) -> float:
    """Llama-3.1-8B on an H100: bound by memory in short steps, and by arithmetic in long ones."""
    return max(6 + 0.004 * num_rows, num_rows / 36) / 1000


class SimulatedWork:
    """Takes the place of `DeviceWork`. Like a CUDA stream, it starts a step when the one before it has ended."""

    def __init__(self) -> None:
        self.num_rows = 0  # of the next step, without padding
        self._idle_at = 0.0
        self._steps: deque[tuple[float, float]] = deque()  # in flight: when each ends, and how long it takes

    def start_forward(self, shape: StepShape, previous: SamplerBuffers | None) -> None:
        seconds = step_seconds(self.num_rows)
        self._idle_at = max(self._idle_at, time.perf_counter()) + seconds
        self._steps.append((self._idle_at, seconds))

    def start_sampling(self, sampler_buffers: SamplerBuffers) -> None:
        """The formula's time includes it."""

    def wait_for_step(self) -> float:
        end, seconds = self._steps.popleft()
        time.sleep(max(end - time.perf_counter(), 0))
        return seconds

    def wait(self) -> None:
        while self._steps:
            self.wait_for_step()


class ScriptedRunner:
    def __init__(self, runner: GpuRunner, model: ScriptedModel, counters: DeviceCounters) -> None:
        self._runner, self._model, self._counters = runner, model, counters
        self.page_size, self.num_pages, self.max_states = runner.page_size, runner.num_pages, runner.max_states
        self.max_steps_in_flight = runner.max_steps_in_flight
        self._in_flight: deque[tuple[Batch, list[int], int]] = deque()  # with the scripts' offsets, and the rows

    def submit(self, batch: Batch) -> None:
        num_rows = sum(len(segment.token_ids) for segment in batch.segments)
        work: object = self._runner.work
        if isinstance(work, SimulatedWork):
            work.num_rows = num_rows
        self._runner.submit(batch)
        for segment in batch.segments:
            if (index := segment.pending_pick) is not None:
                previous, offsets, _ = self._in_flight[-1]
                seed = previous.sample_points[index].sampling.seed
                segment.token_ids = [self._model.next_token(seed, offsets[index])]
        self._in_flight.append((batch, self._model.forward(batch), num_rows))

    def collect(self) -> StepResult:
        picks, device_s = self._runner.collect()
        batch, offsets, num_rows = self._in_flight.popleft()
        self._counters.add_step(device_s, num_rows)
        return StepResult(ScriptedPicks(picks, batch, offsets, self._model), device_s)
