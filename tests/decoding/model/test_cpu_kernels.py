"""The CPU kernels against transformers, and against themselves under any batching."""

import random

import pytest
import torch

from decoding.job import Job
from decoding.model.cpu import has_kernels
from decoding.sampling import Sampling
from tests.models import make_engine, prepared, run_jobs, tiny_model

pytestmark = pytest.mark.skipif(not has_kernels(), reason="needs AVX-512 BF16")

SCORED = Sampling(temperature=1, num_top_logprobs=5)
ARCHITECTURES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "num_attention_heads": 6, "hidden_size": 96},
    "mistral": {"sliding_window": 37, "num_key_value_heads": 4},
    "qwen3": {"head_dim": 96, "tie_word_embeddings": True},
    "granite": {"attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 2, "num_key_value_heads": 1},
    "granitemoehybrid": {
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 64,
        "position_embedding_type": None,
        "mamba_n_heads": 4,
        "attention_multiplier": 0.2,
    },
}


@pytest.fixture(autouse=True)
def three_threads():
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


def bf16_model(model_type):
    model = tiny_model(500, model_type, **{"head_dim": 32, "initializer_range": 0.15} | ARCHITECTURES[model_type])
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight)
        weight.data = weight.data.bfloat16()
    return model


def jobs():
    rng = random.Random(0)
    shared = rng.choices(range(500), k=150)
    return [Job(shared[:kept] + rng.choices(range(500), k=n), 20, SCORED) for kept, n in [(150, 41), (0, 1), (133, 9)]]


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_logprobs_equal_transformers_to_within_rounding(model_type, few_tokens):
    reference = bf16_model(model_type)
    engine = make_engine(prepared(reference), few_tokens, max_step_tokens=70)
    assert engine.pool.page_size == 16
    for job, result in zip(jobs(), run_jobs(engine, jobs()), strict=True):
        with torch.no_grad():
            logits = reference.float()(torch.tensor([job.prompt_ids + result.token_ids]), use_cache=False).logits
        expected = logits[0, len(job.prompt_ids) - 1 : -1].log_softmax(-1)[range(20), result.token_ids]
        assert [p.chosen for p in result.logprobs] == pytest.approx(expected.tolist(), abs=0.06)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_logprobs_are_the_same_to_the_bit_however_steps_are_made_up(model_type, few_tokens):
    model = prepared(bf16_model(model_type))
    alone = {"uses_drafts": False, "caches_prefixes": False, "max_num_seqs": 1}
    expected, *others = (
        [result.logprobs for result in run_jobs(make_engine(model, few_tokens, **settings), jobs() * 2)]
        for settings in (alone, {}, {"max_step_tokens": 7})
    )
    assert others == [expected] * 2


def test_nan_fails_its_own_job_and_does_not_linger_in_the_pages(few_tokens):
    model, job = prepared(bf16_model("llama")), Job([5, 6], 5, SCORED)
    model.get_input_embeddings().weight[13] = float("nan")
    engine = make_engine(model, few_tokens, caches_prefixes=False)
    poisoned, beside = run_jobs(engine, [Job([13] * 30 + [5], 5, SCORED), job])
    assert poisoned.error.kind == "SamplingError"
    assert run_jobs(engine, [job])[0].logprobs == beside.logprobs != []


@pytest.mark.parametrize("kind", ["trained", "half zero", "any bits"])
def test_compact_weights_keep_every_bit(kind):
    from decoding.model.cpu.linear_12bit import CompactLinear, TiedEmbedding

    torch.manual_seed(0)
    linear = torch.nn.Linear(352, 70, bias=False).requires_grad_(False)
    weight = (torch.randn(70, 352) * torch.randn(352).exp()).bfloat16()
    if kind == "half zero":
        weight[:, ::2] = 0
    elif kind == "any bits":  # nearly all are exceptions, and some are NaN
        weight = torch.randint(-(2**15), 2**15, weight.shape, dtype=torch.int16).view(torch.bfloat16)
    linear.weight.data = weight
    packed = CompactLinear(linear)
    assert TiedEmbedding(packed)(torch.arange(70)).view(torch.int32).equal(weight.float().view(torch.int32))
    for num_rows in (3, 8, 352) if kind != "any bits" else ():
        assert packed(torch.eye(352)[None, -num_rows:])[0].equal(weight.T[-num_rows:].float())


@pytest.mark.parametrize("num_rows", [1, 7, 19])
def test_int8_products_are_within_one_percent_despite_an_outlier(num_rows):
    from decoding.model.cpu.linear_int8 import Int8Linear

    torch.manual_seed(0)
    linear, x = torch.nn.Linear(192, 50).bfloat16().requires_grad_(False), torch.randn(1, num_rows, 192).bfloat16()
    x[..., 0], x[..., 1:64], linear.weight[:, 0] = 1000, 0, 0
    actual, expected = Int8Linear(linear)(x), linear.float()(x.float())
    assert 0 < (actual - expected).norm() < 0.01 * expected.norm()


def test_int8_is_refused_where_it_cannot_run():
    with pytest.raises(ValueError, match="dense bf16 model"):
        prepared(tiny_model(500), "int8")
