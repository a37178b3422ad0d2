"""Times what the host does in a GPU step, with the device's work left out. It needs no GPU.

    python -m benchmarks.host_time

The step is whole: scheduling, drafting, packing the buffers, the masks that it must wait for, and settling the picks.
"""

import argparse
import gc
import statistics
import time

import torch
from transformers import AutoTokenizer

from benchmarks.gpu.replay import Recording, ReplayRunner, record, replay
from benchmarks.workloads.catalogs import exchanges
from decoding.batch import Batch
from decoding.engine.drafts.step_cost import StepCost
from decoding.engine.engine import Engine, EngineSettings
from decoding.job import Output
from decoding.model.gpu.host.sampler_inputs import SamplerBuffers
from decoding.model.gpu.host.shapes import StepLimits
from decoding.model.gpu.host.step_inputs import StepInputs
from decoding.model.gpu.runner import GpuRunner
from decoding.vocabulary import Vocabulary
from server.config.flags import DEFAULT_MODEL

_MAX_LENGTH = 8192
_TARGETS_MS = {1: 0.7, 64: 8.0}


class _CardCost(StepCost):
    """Sizes drafts as an H100 would for Llama-3.1-8B: it adds 5 ms to a step, and a second for 32,000 tokens."""

    def record(self, num_tokens: int, seconds: float) -> None:
        super().record(num_tokens, seconds + 0.005 + num_tokens / 32_000)


class _TimedBuffers(SamplerBuffers):
    """On a GPU, the masks are built and written while the forward pass runs."""

    seconds = 0.0

    def write(self, batch: Batch) -> None:
        started = time.perf_counter()
        super().write(batch)
        self.seconds = time.perf_counter() - started


class _TimedEngine(Engine):
    def __init__(self, recordings: list[Recording], vocabulary: Vocabulary, num_clients: int) -> None:
        limits = StepLimits(vocabulary.num_tokens, _MAX_LENGTH)
        cpu = torch.device("cpu")
        self._sampler_buffers = _TimedBuffers(limits, cpu)
        runner = ReplayRunner(
            GpuRunner(StepInputs(limits, cpu), self._sampler_buffers, None, num_pages=20_000), recordings
        )
        super().__init__(runner, vocabulary, EngineSettings(num_clients, limits.max_step_tokens))
        self.cost = _CardCost()
        self.num_clients = num_clients
        self.full_steps: list[tuple[float, float, int]] = []  # seconds, those that the device would hide, reply tokens

    def step(self) -> list[Output]:
        is_full = len(self.scheduler.running) + len(self.scheduler.waiting) == self.num_clients
        started = time.perf_counter()
        outputs = super().step()
        if is_full:
            self.full_steps.append(
                (time.perf_counter() - started, self._sampler_buffers.seconds, sum(len(o.token_ids) for o in outputs))
            )
        return outputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", default=DEFAULT_MODEL, help="of a model with Hermes calls")
    parser.add_argument("--requests", type=int, default=1000, help="half of them warm the caches")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    vocabulary = Vocabulary(tokenizer.backend_tokenizer, [tokenizer.eos_token_id], len(tokenizer))
    recordings = record(exchanges(options.requests, 4, 8), tokenizer, vocabulary, _MAX_LENGTH)
    gc.freeze()  # as the server does
    print("| sequences | step | of that, masks | reply tokens in a step | target |\n|---|---|---|---|---|")
    for num_clients, target_ms in _TARGETS_MS.items():
        engine = _TimedEngine(recordings, vocabulary, num_clients)
        for half in (recordings[: len(recordings) // 2], recordings[len(recordings) // 2 :]):
            engine.full_steps.clear()
            replay(engine, half, num_clients)
        step, masks, num_tokens = map(statistics.median, zip(*engine.full_steps, strict=True))
        print(f"| {num_clients} | {step * 1e3:.2f} ms | {masks * 1e3:.2f} ms | {num_tokens:.0f} | {target_ms} ms |")


if __name__ == "__main__":
    main()
