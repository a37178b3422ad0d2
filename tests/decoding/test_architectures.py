import random

import pytest
import torch
from torch import nn

from decoding.job import Job
from decoding.model.linears import pack_linear
from decoding.model.modules import UnsupportedModelError
from decoding.sampling import Sampling
from tests.models import generate, make_engine, prepared, run_jobs, tiny_model

ARCHITECTURES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 130},
    "qwen2": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {},
    "granite": {"attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 2},
    # These run on transformers' own modules, through the attention interface.
    "gemma2": {"sliding_window": 20, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "phi3": {},
}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_batched_greedy_output_equals_transformers(model_type, vocabulary):
    reference = tiny_model(500, model_type, tie_word_embeddings=False, **ARCHITECTURES[model_type])
    rng = random.Random(0)
    shared = rng.choices(range(500), k=210)
    prompts = [shared[:length] + rng.choices(range(500), k=extra) for length, extra in [(210, 150), (0, 1), (203, 9)]]
    engine = make_engine(prepared(reference), vocabulary, max_step_tokens=100)

    results = run_jobs(engine, [Job(prompt, 20, Sampling(temperature=0)) for prompt in prompts])

    assert [result.token_ids for result in results] == [generate(reference, prompt, 20) for prompt in prompts]
    assert results[2].num_cached_tokens == 200


def test_recurrent_layers_are_refused():
    model = tiny_model(500, "lfm2", layer_types=["conv", "full_attention"])
    with pytest.raises(UnsupportedModelError, match="other than plain attention"):
        prepared(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("num_rows", [1, 7, 19])
@pytest.mark.parametrize("has_bias", [False, True])
def test_packed_linear_equals_plain_linear(dtype, num_rows, has_bias):
    torch.manual_seed(0)
    linear = nn.Linear(96, 50, bias=has_bias).to(dtype).requires_grad_(False)
    x = torch.randn(1, num_rows, 96).bfloat16().float()
    expected = nn.functional.linear(x, linear.weight.float(), linear.bias.float() if has_bias else None)
    tolerance = 1e-2 if dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close(pack_linear(linear)(x), expected, atol=tolerance, rtol=tolerance)


def test_weights_beyond_fp16_are_not_clipped():
    linear = nn.Linear(8, 8, bias=False).bfloat16().requires_grad_(False)
    linear.weight.fill_(2.0**17)
    assert pack_linear(linear)(torch.ones(1, 8)).tolist() == [[2.0**20] * 8]
