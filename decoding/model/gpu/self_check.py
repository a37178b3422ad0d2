"""Compares the kernels with their twins at start-up, in the model's own shapes and type.

A wrong kernel gives fluent nonsense, not an error, and Triton compiles anew for each card.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from decoding.batch import Batch, SamplePoint, Segment
from decoding.model.eager.attention import PagedAttention
from decoding.model.eager.sampler import HostPicks
from decoding.model.gpu.host.sampler_inputs import SamplerBuffers
from decoding.model.gpu.host.shapes import PAGE_SIZE, StepLimits
from decoding.model.gpu.host.step_inputs import StepInputs
from decoding.model.gpu.kernels.attention import TritonAttention
from decoding.model.gpu.kernels.sampler import DeviceSampler
from decoding.model.gpu.memory import GpuError
from decoding.model.layers.kv_cache import LayerShape
from decoding.sampling import Sampling, SamplingError

# Of a head's output against fp32, relative to its length.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}

# Two sequences that share an opening, a prompt across a page's end, and a long context that gets split.
_SEGMENTS = [
    Segment([0] * 3, 150, [*range(9), 20]),
    Segment([0] * 19, 0, [12, 10]),
    Segment([0], 159, [*range(9), 11]),
    Segment([0] * 2, 270, range(38, 21, -1)),
]
_SAMPLINGS = [
    Sampling(temperature=0, logit_bias={1: 2.0}, repetition_penalty=1.5, num_top_logprobs=2),
    Sampling(temperature=1.5, seed=1),
    Sampling(temperature=0.9, top_k=30, top_p=0.8, min_p=0.01, frequency_penalty=0.5, seed=2),
]


def check_attention(layers: list[LayerShape], limits: StepLimits, device: torch.device) -> None:
    # A window is cut short, so that these few keys reach past it.
    kinds = {s._replace(layer=replace(s.layer, index=0, window=s.layer.window and 100)) for s in layers}
    for kind in kinds:
        error = attention_error(kind, _SEGMENTS, replace(limits, max_step_tokens=32, max_num_seqs=4), device)
        if not error <= TOLERANCES[kind.dtype]:
            raise _mismatch(f"attention is off by {error:.2g} for heads of {kind.head_dim} in {kind.dtype}")


def attention_error(shape: LayerShape, segments: list[Segment], limits: StepLimits, device: torch.device) -> float:
    """The worst relative error of any head in any row, on random numbers. Unwritten slots hold NaN."""
    generator = torch.Generator().manual_seed(0)

    def noise(*sizes: int, spread: float = 1.0) -> Tensor:
        return (torch.randn(*sizes, shape.head_dim, generator=generator) * spread).to(shape.dtype)

    def slots(segment: Segment, positions: range) -> set[int]:
        return {segment.page_ids[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in positions}

    num_slots = (max(max(segment.page_ids) for segment in segments) + 1) * PAGE_SIZE
    old_slots = set().union(*(slots(s, range(s.start)) for s in segments))
    old_slots -= set().union(*(slots(s, range(s.start, s.start + len(s.token_ids))) for s in segments))
    pool = noise(2, shape.num_kv_heads, num_slots)
    pool[:, :, sorted(set(range(num_slots)) - old_slots)] = math.nan

    num_rows = sum(len(segment.token_ids) for segment in segments)
    inputs = StepInputs(replace(limits, max_length=num_slots), device)
    step_shape = inputs.write(Batch(segments, [SamplePoint(row, Sampling(), 0) for row in range(num_rows)]))
    inputs.upload()
    step = inputs.on_device(step_shape)
    # Scores spread by about 2, whatever the layer's scale.
    query = noise(step_shape.num_rows, shape.num_heads, spread=2 / shape.layer.scale / shape.head_dim**0.5)
    key_value = noise(step_shape.num_rows, 2, shape.num_kv_heads)
    attention = TritonAttention([pool.to(device, copy=True)], step, step_shape.max_parts)
    output = attention.attend(shape.layer, query.to(device), key_value.to(device)).float().cpu()

    rows = step.logit_rows[:num_rows].cpu()  # where each row of the batch went
    twin = PagedAttention({0: pool.float()}, PAGE_SIZE, segments)
    expected = twin.attend(shape.layer, query[rows].float(), key_value[rows].float())
    errors = (output[rows] - expected).norm(dim=-1) / expected.norm(dim=-1)
    return math.inf if output[num_rows:].any() else errors.max().item()


class _EveryOtherToken:
    def __init__(self, num_tokens: int) -> None:
        self._num_tokens = num_tokens

    def allows(self, token_id: int) -> bool:
        return token_id % 2 == 1

    def mask(self) -> bytes:
        return b"\xaa" * -(-self._num_tokens // 8)


def check_sampler(sampler: DeviceSampler, buffers: SamplerBuffers) -> None:
    """This also compiles the sampler, ahead of the first request."""
    num_tokens = sampler.logits.shape[1]
    logits = np.random.default_rng(0).normal(0, 3, (1, num_tokens))
    sampler.logits[:1].copy_(torch.from_numpy(logits))
    for sampling in _SAMPLINGS:
        point = SamplePoint(
            0,
            sampling,
            2,
            _EveryOtherToken(num_tokens),
            context_ids=[int(logits.argmax()), 1, 1],
            reports_overrule=True,
        )
        batch = Batch([Segment([0], 0, [0])], [point])
        buffers.write(batch)
        sampler.start(buffers)
        # This copy waits for the stream, and so for the picks.
        expected = HostPicks(sampler.logits[:1].float().cpu().numpy(), [point])[0]
        try:
            pick = buffers.read(batch)[0]
        except SamplingError as error:
            raise _mismatch(f"the sampler reports that {error}") from None
        logprobs = [0.0 if p.logprobs is None else p.logprobs.chosen for p in (pick, expected)]
        if (pick.token_id, pick.wanted_id) != (expected.token_id, expected.wanted_id) or not math.isclose(
            *logprobs, abs_tol=1e-3
        ):
            raise _mismatch(f"the sampler gives {pick} in place of {expected}")


def _mismatch(what: str) -> GpuError:
    return GpuError(
        f"a GPU kernel disagrees with its reference: {what}. Try another --dtype or version of Triton, or --device cpu."
    )
