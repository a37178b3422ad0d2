import copy

import pytest
import torch

from decoding.engine.engine import EngineSettings
from decoding.model.gpu.layers import prepare_for_gpu
from decoding.model.gpu.start import GpuSettings, start_runner
from decoding.model.layers.attention_hook import ATTENTION_NAME
from tests.models import steady_engine

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
# The interpreter's matrix product mishandles bf16.
HALF_TYPES = [torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)]
# What makes a "granitemoehybrid" model like the default one.
GRANITE_4 = {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 64,
    "position_embedding_type": "rope",
    "mamba_n_heads": 4,
    "residual_multiplier": 0.5,
    "logits_scaling": 2,
}


def on_device(reference, device=DEVICE):
    model = copy.deepcopy(reference).requires_grad_(False)
    model.set_attn_implementation(ATTENTION_NAME)
    prepare_for_gpu(model, device)
    return model


def gpu_runner(model, num_tokens, max_step_tokens=64, **settings):
    return start_runner(model, num_tokens, GpuSettings(1024, max_step_tokens, **{"pool_bytes": 2**19} | settings))


def gpu_engine(model, vocabulary, max_step_tokens=64, **settings):
    """The engine and its runner, whose pool is full of NaN, as unwritten memory may be."""
    runner = gpu_runner(model, vocabulary.num_tokens, max_step_tokens, **settings)
    for pool in runner.work.pools:
        pool.fill_(float("nan"))
    return steady_engine(runner, vocabulary, EngineSettings(max_step_tokens=max_step_tokens)), runner


class Only:
    """A filter that allows the given tokens."""

    def __init__(self, token_ids, num_tokens):
        self._token_ids = set(token_ids)
        self._mask = sum(1 << token_id for token_id in self._token_ids).to_bytes(-(-num_tokens // 8), "little")

    def allows(self, token_id):
        return token_id in self._token_ids

    def mask(self):
        return self._mask
