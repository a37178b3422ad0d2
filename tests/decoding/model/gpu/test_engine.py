"""The whole engine on the GPU runner gives the CPU runner's tokens."""

import random
from dataclasses import replace

import pytest

from decoding.job import Job
from decoding.model.gpu import start
from decoding.model.gpu.layers import FusedLayer
from decoding.sampling import Sampling
from tests.decoding.model.gpu.support import GRANITE_4, HAS_GPU, gpu_engine, needs_gpu, on_device
from tests.models import assert_same_outputs, generate, lark, make_engine, prepared, run_jobs, tiny_model

GRAMMAR = r"""
start: "[" entry (", " entry){1,2} "]"
entry: "{\"" ("ochre" | "slate") "\": " /[12]/ "}"
"""
GREEDY = Sampling(temperature=0)
# Each with whether its layers are fused, and whether CUDA graphs can hold it (None: that depends on versions).
ARCHITECTURES = {
    "llama": ({"attention_bias": True, "mlp_bias": True}, False, True),
    "qwen3": ({"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}, True, True),
    "granitemoehybrid": (GRANITE_4, True, True),
    "gemma2": ({"sliding_window": 9, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4}, False, True),
    "mixtral": ({"num_local_experts": 3}, False, None),
    "mistral": ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, True, False),
}


@pytest.fixture(autouse=True)
def _skip_interpreted_checks(monkeypatch):
    """They take seconds in the interpreter, and have tests of their own."""
    if not HAS_GPU:
        monkeypatch.setattr(start, "check_attention", lambda *_: None)
        monkeypatch.setattr(start, "check_sampler", lambda *_: None)


@pytest.fixture(scope="module")
def reference(small_vocabulary):
    return tiny_model(small_vocabulary.num_tokens + 12)  # with padded logits, as real models have


@pytest.mark.parametrize("uses_graphs", [True, pytest.param(False, marks=needs_gpu)])
def test_a_mixed_load_gives_the_cpu_paths_tokens(reference, small_vocabulary, uses_graphs):
    rng = random.Random(1)
    constraint = lark(GRAMMAR)
    catalog = rng.choices(range(400), k=135)
    few_tokens = dict.fromkeys(range(300, 302), 30.0)  # repetitive, so that drafts hit without a grammar too
    jobs = [
        Job(
            catalog + rng.choices(range(400), k=extra), max_tokens, replace(sampling, seed=extra), grammar, min_tokens=2
        )
        for extra, max_tokens, sampling, grammar in [
            (1, 40, GREEDY, constraint),
            (12, 40, Sampling(temperature=1.5), constraint),
            (5, 12, Sampling(num_top_logprobs=2), constraint),
            (3, 12, replace(GREEDY, logit_bias=few_tokens, frequency_penalty=0.02, repetition_penalty=1.01), None),
            (7, 6, Sampling(temperature=0.8, top_p=0.9, top_k=40, min_p=0.01), None),
        ]
    ]
    # Too few pages for all at once.
    engine, _ = gpu_engine(on_device(reference), small_vocabulary, pool_bytes=14 * 16 * 256, uses_graphs=uses_graphs)

    results = run_jobs(engine, jobs)

    assert_same_outputs(results, run_jobs(make_engine(prepared(reference), small_vocabulary), jobs))
    assert engine.counts.drafted_tokens and engine.scheduler.num_preemptions and results[1].num_cached_tokens


@needs_gpu
@pytest.mark.parametrize("uses_graphs", [True, False])
def test_graphs_are_captured_unless_switched_off(reference, small_vocabulary, uses_graphs):
    _, runner = gpu_engine(on_device(reference), small_vocabulary, uses_graphs=uses_graphs)
    assert bool(runner.work.graphs.by_shape) == uses_graphs


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_greedy_output_equals_transformers(model_type, small_vocabulary):
    options, is_fused, has_graphs = ARCHITECTURES[model_type]
    reference = tiny_model(small_vocabulary.num_tokens, model_type, tie_word_embeddings=False, **options)
    model, prompts = on_device(reference), [list(range(20, 41)), [7]]
    engine, runner = gpu_engine(model, small_vocabulary, max_step_tokens=32)

    results = run_jobs(engine, [Job(prompt, 3, GREEDY, ignore_end=True) for prompt in prompts])

    assert [r.token_ids for r in results] == [generate(reference, prompt, 3, use_cache=False) for prompt in prompts]
    assert any(isinstance(module, FusedLayer) for module in model.modules()) == is_fused
    if HAS_GPU and has_graphs is not None:
        assert bool(runner.work.graphs.by_shape) == has_graphs


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_one_jobs_nan_reaches_no_other_job(reference, small_vocabulary):
    model = on_device(reference)
    model.get_input_embeddings().weight[13] = float("nan")
    engine, _ = gpu_engine(model, small_vocabulary)
    opening = list(range(20, 36))  # a page that the poisoned job computes, in one tile with its NaN

    poisoned, sharing = run_jobs(engine, [Job([*opening, 13, 5], 2, GREEDY), Job([*opening, 5], 2, GREEDY)])
    engine.pool.clear_cache()
    (after,) = run_jobs(engine, [Job([*opening, 5], 2, GREEDY)])

    assert poisoned.error.kind == "SamplingError"
    assert sharing.num_cached_tokens == 16
    assert sharing.token_ids == after.token_ids == generate(reference, [*opening, 5], 2)
