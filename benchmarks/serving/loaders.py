"""The benchmark's one way into the server: loaders that take the place of `ModelLoader`.

They find the scripts and the counters in the checkpoint's folder, so only the class crosses to the engine's process.
"""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from benchmarks.serving.counters import DeviceCounters
from benchmarks.serving.runner import ScriptedRunner, SimulatedWork
from benchmarks.serving.script import ScriptedModel, Scripts
from decoding.model.gpu.host.sampler_inputs import SamplerBuffers
from decoding.model.gpu.host.shapes import StepLimits
from decoding.model.gpu.host.step_inputs import StepInputs
from decoding.model.gpu.runner import GpuRunner
from decoding.model.load import LoadedRunner, ModelLoader
from decoding.model.settings import ModelSettings

_H100_BYTES = 80 * 10**9
# About what it has room for beside Llama-3.1-8B's weights.
_H100_PAGES = 26_000


class SimulatedLoader(ModelLoader):
    def __init__(self, settings: ModelSettings) -> None:
        """Skips the checks of the device and its memory."""
        self._settings = settings

    def load_runner(self, num_tokens: int) -> LoadedRunner:
        max_num_seqs, max_step_tokens = self._settings.step_limits(_H100_BYTES)
        max_length = AutoConfig.from_pretrained(self._settings.name).max_position_embeddings
        limits, cpu = StepLimits(num_tokens, max_length, max_step_tokens, max_num_seqs), torch.device("cpu")
        work: Any = SimulatedWork()
        sampler_buffers = [SamplerBuffers(limits, cpu) for _ in range(GpuRunner.max_steps_in_flight)]
        runner = GpuRunner(StepInputs(limits, cpu), sampler_buffers, work, _H100_PAGES)
        return LoadedRunner(_scripted(runner, self._settings), max_num_seqs, max_step_tokens, "a simulated H100")


class ReplayLoader(ModelLoader):
    """The real runner on a GPU, with random weights."""

    def load_model(self) -> Any:
        from benchmarks.gpu.measure import random_model  # needs Triton, which only PyTorch's CUDA builds bring

        return random_model(AutoConfig.from_pretrained(self._settings.name), torch.bfloat16, torch.device("cuda"))

    def load_runner(self, num_tokens: int) -> LoadedRunner:
        loaded = super().load_runner(num_tokens)
        runner: Any = loaded.runner
        return loaded._replace(runner=_scripted(runner, self._settings))


def _scripted(runner: GpuRunner, settings: ModelSettings) -> ScriptedRunner:
    folder = Path(settings.name)
    model = ScriptedModel(Scripts.load(folder), runner.num_pages, runner.page_size)
    return ScriptedRunner(runner, model, DeviceCounters(folder))
