"""Tiny models with random weights, and a way to run jobs on an engine."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from decoding.constraints.spec import ConstraintSpec
from decoding.engine.engine import Engine, EngineSettings
from decoding.job import Output
from decoding.model.layers.attention_hook import ATTENTION_NAME
from decoding.model.load import prepare_model, start_runner
from decoding.model.settings import ModelSettings

GRANITE = "ibm-granite/granite-4.0-350m"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tiny_model(vocab_size, model_type="llama", **overrides):
    """transformers' own model, in fp32. The weights are large enough for attention to matter."""
    shape = {
        "vocab_size": vocab_size,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 16384,
        "initializer_range": 0.3,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **shape | overrides)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()


def prepared(reference, cpu_mode="kernels"):
    model = copy.deepcopy(reference)
    model.set_attn_implementation(ATTENTION_NAME)
    prepare_model(model, torch.device("cpu"), cpu_mode)
    return model


def cpu_runner(model, num_tokens, pool_bytes):
    return start_runner(model, num_tokens, ModelSettings("tiny", kv_cache_bytes=pool_bytes)).runner


def lark(grammar):
    return ConstraintSpec.of("llguidance", grammar.encode())


def make_engine(model, vocabulary, pool_bytes=2**23, **settings):
    return steady_engine(cpu_runner(model, vocabulary.num_tokens, pool_bytes), vocabulary, EngineSettings(**settings))


def steady_engine(*arguments):
    """Its drafts do not depend on how long its steps take, and its steps overlap if the runner lets them."""
    engine = Engine(*arguments)
    engine.cost.fixed_in_tokens, engine.cost.record = 128, lambda *_: None
    engine.overlap.host_share = lambda _: 2.0
    return engine


def run_jobs(engine, jobs):
    """Each job's outputs, added up to one."""
    for job_id, job in enumerate(jobs):
        engine.add(job_id, job)
    outputs = [[] for _ in jobs]
    while engine.has_work:
        for output in engine.step():
            outputs[output.job_id].append(output)
    return [joined(job_id, each) for job_id, each in enumerate(outputs)]


def joined(job_id, outputs):
    whole = Output(job_id)
    for new in outputs:
        assert whole.finish_reason is None and whole.error is None
        whole = Output(
            job_id,
            whole.token_ids + new.token_ids,
            whole.logprobs + new.logprobs,
            new.num_cached_tokens,
            new.finish_reason,
            new.error,
            wanted_ids=whole.wanted_ids | {len(whole.token_ids) + at: i for at, i in new.wanted_ids.items()},
        )
    return whole


def assert_same_outputs(results, plain_results):
    for result, plain in zip(results, plain_results, strict=True):
        assert (result.token_ids, result.finish_reason, result.error) == (plain.token_ids, plain.finish_reason, None)
        assert result.wanted_ids == plain.wanted_ids
        assert [p.chosen for p in result.logprobs] == pytest.approx([p.chosen for p in plain.logprobs], abs=1e-3)


def generate(reference, prompt_ids, max_tokens, **options):
    output = reference.generate(torch.tensor([prompt_ids]), max_new_tokens=max_tokens, do_sample=False, **options)
    return output[0, len(prompt_ids) :].tolist()
