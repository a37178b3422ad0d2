"""Builds the GPU runner for a model: checks the kernels, measures memory, and captures the graphs."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from decoding.model.gpu.device_work import DeviceWork
from decoding.model.gpu.host.sampler_inputs import SamplerBuffers
from decoding.model.gpu.host.shapes import PAGE_SIZE, StepLimits
from decoding.model.gpu.host.step_inputs import StepInputs
from decoding.model.gpu.kernels.attention import tile_tokens
from decoding.model.gpu.memory import MIN_POOL_TOKENS, GpuError, MemoryUse
from decoding.model.gpu.runner import GpuRunner
from decoding.model.gpu.self_check import check_attention, check_sampler
from decoding.model.layers.kv_cache import LayerShape, count_pages, probe_layers, token_bytes
from decoding.model.memory import gibibytes, weight_bytes

logger = logging.getLogger(__name__)

# Two programs of the attention kernel fit on a multiprocessor.
_PROGRAMS_PER_PROCESSOR = 2
_INTERPRETED_PROCESSORS = 4


@dataclass(frozen=True)
class GpuSettings:
    max_length: int  # of a sequence
    max_step_tokens: int
    max_num_seqs: int = 64
    memory_utilization: float = 0.9  # this process's share of the card's memory
    pool_bytes: int | None = None  # takes the place of `memory_utilization`
    min_pool_tokens: int = MIN_POOL_TOKENS
    uses_graphs: bool = True


def start_runner(model: Any, num_tokens: int, settings: GpuSettings) -> GpuRunner:
    """For a model that `prepare_for_gpu` has readied. On the CPU, it needs `pool_bytes` and Triton's interpreter."""
    try:
        return _start(model, num_tokens, settings)
    except torch.OutOfMemoryError:
        raise GpuError(
            f"the model does not fit on the GPU: its weights take {gibibytes(weight_bytes(model))} of "
            f"{gibibytes(torch.cuda.mem_get_info()[1])}, and memory ran out for steps of {settings.max_step_tokens} "
            "tokens. Lower --max-num-batched-tokens or --gpu-memory-utilization, or use a smaller model."
        ) from None


def limits_for(layers: list[LayerShape], num_tokens: int, settings: GpuSettings, device: torch.device) -> StepLimits:
    is_cuda = device.type == "cuda"
    processors = torch.cuda.get_device_properties(device).multi_processor_count if is_cuda else _INTERPRETED_PROCESSORS
    return StepLimits(
        num_tokens,
        settings.max_length,
        settings.max_step_tokens,
        settings.max_num_seqs,
        tile_tokens=min(tile_tokens(layer.num_heads // layer.num_kv_heads) for layer in layers),
        num_wanted_tiles=-(-processors * _PROGRAMS_PER_PROCESSOR // min(layer.num_kv_heads for layer in layers)),
    )


def _start(model: Any, num_tokens: int, settings: GpuSettings) -> GpuRunner:
    device = model.get_input_embeddings().weight.device
    free_before = _free_bytes(device)
    layers = probe_layers(model)
    limits = limits_for(layers, num_tokens, settings, device)
    inputs = StepInputs(limits, device)
    sampler_buffers = [SamplerBuffers(limits, device) for _ in range(GpuRunner.max_steps_in_flight)]
    work = DeviceWork(model, layers, limits, inputs, settings.uses_graphs)
    check_attention(layers, limits, device)
    check_sampler(work.sampler, sampler_buffers[0])
    pool_bytes = settings.pool_bytes or 0
    if device.type == "cuda":
        # A profiling run with a pool of one page measures what steps and graphs take, driver memory included.
        work.set_pool(1)
        free, total = torch.cuda.mem_get_info(device)
        use = MemoryUse(total, free, weight_bytes(model), max(free_before - free, 0))
        min_tokens = -(-settings.min_pool_tokens // PAGE_SIZE) * PAGE_SIZE
        pool_bytes = use.pool_bytes(settings.memory_utilization, settings.pool_bytes, min_tokens, token_bytes(layers))
        sizes = map(gibibytes, (use.weights, use.steps, pool_bytes))
        logger.info("GPU memory: %s of weights, %s for steps, %s for the KV pool", *sizes)
    num_pages = count_pages(pool_bytes, layers, PAGE_SIZE)
    work.set_pool(num_pages)
    return GpuRunner(inputs, sampler_buffers, work, num_pages)


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
