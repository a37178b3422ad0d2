import random

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForImageTextToText

from decoding.engine.engine import EngineSettings
from decoding.job import Job
from decoding.model.description import describe_model
from decoding.model.eager.linears import pack_linear
from decoding.model.load import ModelLoader
from decoding.model.parity import VERIFIED_TYPES
from decoding.model.settings import ModelSettings
from decoding.sampling import Sampling
from tests.models import cpu_runner, generate, lark, make_engine, prepared, run_jobs, steady_engine, tiny_model

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GREEDY = Sampling(temperature=0)
ARCHITECTURES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 130},
    "qwen2": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {"num_key_value_heads": 4},  # no grouped queries
    "granite": {"attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 2},
    # These run on transformers' own modules, through the attention interface.
    "gemma2": {"sliding_window": 20, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gemma3_text": {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {},
    "qwen3_moe": EXPERTS | {"use_sliding_window": True, "sliding_window": 20},
    # These two tell only their mask of the window.
    "qwen2_moe": EXPERTS | {"use_sliding_window": True, "sliding_window": 20, "shared_expert_intermediate_size": 16},
    "phimoe": {"num_local_experts": 4, "sliding_window": 20},
    "jetmoe": {"num_local_experts": 4, "kv_channels": 8},
}
RECURRENT = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_5_moe_text": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 16},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "num_local_experts": 4,
        "shared_intermediate_size": 32,
    },
}
MULTIMODAL = [
    ("gemma3", "gemma3_text", {"num_attention_heads": 2}),
    ("mistral3", "mistral", {"model_type": "pixtral", "num_attention_heads": 2}),
    ("qwen3_5", "qwen3_5_text", {"depth": 1, "num_heads": 2, "out_hidden_size": 32}),
    ("qwen3_5_moe", "qwen3_5_moe_text", {"depth": 1, "num_heads": 2, "out_hidden_size": 32}),
]


def test_every_type_that_skips_the_start_up_comparison_is_compared_here():
    assert set(VERIFIED_TYPES) <= {*ARCHITECTURES, *RECURRENT, *(model_type for model_type, _, _ in MULTIMODAL)}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_batched_greedy_output_equals_transformers(model_type, few_tokens, monkeypatch):
    monkeypatch.setattr("decoding.model.eager.attention._MAX_RUN_TOKENS", 150)
    reference = tiny_model(500, model_type, tie_word_embeddings=False, **ARCHITECTURES[model_type])
    rng = random.Random(0)
    shared = rng.choices(range(500), k=210)
    prompts = [shared[:length] + rng.choices(range(500), k=extra) for length, extra in [(210, 150), (0, 1), (203, 9)]]
    engine = make_engine(prepared(reference), few_tokens, max_step_tokens=100)

    results = run_jobs(engine, [Job(prompt, 20, GREEDY) for prompt in prompts])

    assert [result.token_ids for result in results] == [generate(reference, prompt, 20) for prompt in prompts]
    assert results[2].num_cached_tokens == 200


@pytest.mark.parametrize("model_type", RECURRENT)
def test_recurrent_models_equal_transformers_and_resume_from_snapshots(model_type, few_tokens):
    reference = tiny_model(500, model_type, tie_word_embeddings=False, **RECURRENT[model_type])
    rng = random.Random(0)
    catalog, turn = rng.choices(range(500), k=101), rng.choices(range(500), k=51)
    engine = make_engine(prepared(reference), few_tokens, max_step_tokens=40)

    def cached_tokens(*prompts):
        results = run_jobs(engine, [Job(prompt, 12, GREEDY) for prompt in prompts])
        assert [result.token_ids for result in results] == [generate(reference, prompt, 12) for prompt in prompts]
        return [result.num_cached_tokens for result in results]

    assert cached_tokens(catalog + turn, [7], catalog + turn[::-1]) == [0, 0, 0]
    assert cached_tokens(catalog + turn[:-3] + turn, catalog + turn[5:]) == [140, 100]


def test_recurrent_models_survive_preemption_and_take_forced_tokens(vocabulary):
    reference = tiny_model(vocabulary.num_tokens, "qwen3_5_text", **DELTA_NET)
    constraint = lark('start: /[a-z]{9}/ " is forced, word for word: " /[a-z ]{80}/')
    jobs = [Job([index + 1] * 9, 30, GREEDY, constraint) for index in range(3)]
    roomy, runner = (
        make_engine(prepared(reference), vocabulary),
        cpu_runner(prepared(reference), vocabulary.num_tokens, 2**23),
    )
    runner.num_pages = 15
    tight = steady_engine(runner, vocabulary, EngineSettings())
    expected = [run_jobs(roomy, [job])[0].token_ids for job in jobs]
    assert roomy.counts.steps < roomy.counts.reply_tokens
    assert [result.token_ids for result in run_jobs(tight, jobs)] == expected
    assert tight.scheduler.num_preemptions


def test_no_more_recurrent_sequences_run_than_there_is_memory_for(few_tokens):
    runner = cpu_runner(prepared(tiny_model(500, "qwen3_5_text", **DELTA_NET)), 500, 2**16)
    engine = steady_engine(runner, few_tokens, EngineSettings())
    for index in range(64):
        engine.add(index, Job([index], 3, GREEDY))
    engine.step()
    assert 1 < len(engine.scheduler.running) < runner.max_states < 64


@pytest.mark.parametrize(("model_type", "text_type", "vision"), MULTIMODAL)
def test_the_text_part_of_a_multimodal_checkpoint_loads(model_type, text_type, vision, tokenizer, few_tokens, tmp_path):
    text = tiny_model(500, text_type, **RECURRENT.get(text_type, {})).config.to_dict()
    vision = vision | {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    reference = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    reference.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    settings = ModelSettings(str(tmp_path), "cpu")
    model = ModelLoader(settings).load_model()
    assert describe_model(settings).num_tokens == 500
    (result,) = run_jobs(make_engine(model, few_tokens), [Job([5, 6, 7, 8], 8, GREEDY)])
    assert result.token_ids == generate(reference, [5, 6, 7, 8], 8)
    assert not any("vis" in name for name, _ in model.named_parameters())


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("lfm2", {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}, "'conv' layers"),
        ("gpt_oss", {"num_hidden_layers": 2}, "attention sinks"),
        ("t5", {}, "not a decoder-only"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ("llama", {"hidden_size": 2**20, "num_hidden_layers": 2}, "weights take .* GiB"),
    ],
)
def test_what_cannot_run_is_refused_before_its_weights_are_read(model_type, settings, cause, tmp_path):
    AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=cause):
        ModelLoader(ModelSettings(str(tmp_path), "cpu"))


def test_experts_keep_their_type(few_tokens):
    model = prepared(tiny_model(500, "qwen3_moe", **EXPERTS).bfloat16())
    assert model.model.layers[0].mlp.experts.down_proj.dtype == torch.bfloat16
    assert len(run_jobs(make_engine(model, few_tokens), [Job([1, 2, 3], 4, GREEDY)])[0].token_ids) == 4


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
