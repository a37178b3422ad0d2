"""The runner that the benchmark gives the server: the real `GpuRunner`, on a GPU or on a timer, with scripted picks."""

import time
from typing import Any

import torch

from benchmarks.serving.counters import DeviceCounters
from benchmarks.serving.script import ScriptedModel, ScriptedPicks
from decoding.batch import Batch, Picks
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

    def start_forward(self, shape: StepShape) -> None:
        self._idle_at = max(self._idle_at, time.perf_counter()) + step_seconds(self.num_rows)

    def start_sampling(self, sampler_buffers: SamplerBuffers) -> None:
        """The formula's time includes it."""

    def is_busy(self) -> bool:
        return time.perf_counter() < self._idle_at

    def wait(self) -> None:
        time.sleep(max(self._idle_at - time.perf_counter(), 0))

    def last_step_seconds(self) -> float:
        return step_seconds(self.num_rows)


class TimedWork:
    """Wraps `DeviceWork` in CUDA events. The gap in which sampling waits for the host's masks does not count."""

    def __init__(self, work: Any) -> None:
        self.num_rows = 0
        self._work = work
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
        self.is_busy, self.wait = work.is_busy, work.wait

    def start_forward(self, shape: StepShape) -> None:
        self._events[0].record()
        self._work.start_forward(shape)
        self._events[1].record()

    def start_sampling(self, sampler_buffers: SamplerBuffers) -> None:
        self._events[2].record()
        self._work.start_sampling(sampler_buffers)
        self._events[3].record()

    def last_step_seconds(self) -> float:
        return sum(self._events[at].elapsed_time(self._events[at + 1]) for at in (0, 2)) / 1000


class ScriptedRunner:
    def __init__(self, runner: GpuRunner, model: ScriptedModel, counters: DeviceCounters) -> None:
        self._runner, self._model, self._counters = runner, model, counters
        self._work: Any = runner.work
        self.page_size, self.num_pages, self.max_states = runner.page_size, runner.num_pages, runner.max_states

    def run(self, batch: Batch) -> Picks:
        num_rows = self._work.num_rows = sum(len(segment.token_ids) for segment in batch.segments)
        picks = self._runner.run(batch)
        self._counters.add_step(self._work.last_step_seconds(), num_rows)
        return ScriptedPicks(picks, batch, self._model.forward(batch), self._model)
