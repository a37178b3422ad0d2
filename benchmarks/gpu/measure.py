"""The timings. All are by the host's clock, around whole steps."""

import gc
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu.replay import Recording, ReplayRunner, Throughput, record, replay, without_forcing
from benchmarks.gpu.shape import LLAMA_8B_SHAPE
from benchmarks.gpu.tokenizer import train_tokenizer, vocabulary_of
from benchmarks.workloads.catalogs import exchanges
from decoding.batch import Batch, Runner, SamplePoint, Segment
from decoding.engine.engine import Engine, EngineSettings
from decoding.model.gpu.layers import prepare_for_gpu
from decoding.model.gpu.start import GpuSettings, start_runner
from decoding.model.layers.attention_hook import ATTENTION_NAME
from decoding.sampling import Sampling
from decoding.vocabulary import Vocabulary

_MAX_LENGTH = 8192


@dataclass(frozen=True)
class Scale:
    name: str
    model: dict[str, Any]
    dtype: torch.dtype
    context_tokens: int  # also the most tokens in a step
    num_repeats: int
    num_catalogs: int
    tools_per_catalog: int
    num_clients: int
    num_warm_requests: int
    num_single_requests: int
    num_parallel_requests: int
    pool_bytes: int | None


LLAMA_8B = Scale(
    "Llama-3.1-8B's shape",
    LLAMA_8B_SHAPE,
    torch.bfloat16,
    context_tokens=2048,
    num_repeats=100,
    num_catalogs=4,
    tools_per_catalog=8,
    num_clients=64,
    num_warm_requests=64,
    num_single_requests=100,
    num_parallel_requests=1024,
    pool_bytes=None,
)
TINY = Scale(
    "a tiny model",
    {
        "vocab_size": 2000,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    },
    torch.float16,
    context_tokens=64,
    num_repeats=1,
    num_catalogs=1,
    tools_per_catalog=1,
    num_clients=2,
    num_warm_requests=0,
    num_single_requests=1,
    num_parallel_requests=2,
    pool_bytes=2**18,
)


class Row(NamedTuple):
    name: str
    measured: str
    target: str = ""  # for Llama-3.1-8B's shape on an H100


def measure(scale: Scale, device: torch.device) -> Iterator[Row]:
    tokenizer = train_tokenizer(scale.model["vocab_size"])
    vocabulary = vocabulary_of(tokenizer)
    num_requests = scale.num_warm_requests + max(scale.num_single_requests, scale.num_parallel_requests)
    made = exchanges(num_requests, scale.num_catalogs, scale.tools_per_catalog)
    recordings = record(made, tokenizer, vocabulary, _MAX_LENGTH)
    prompt_tokens = statistics.mean(len(recording.job.prompt_ids) for recording in recordings)
    reply_tokens = statistics.mean(len(recording.reply_ids) for recording in recordings)
    yield Row("tokens in the vocabulary", f"{vocabulary.num_tokens:,}")
    yield Row("tokens in a prompt and in a replayed reply, mean", f"{prompt_tokens:.0f} and {reply_tokens:.0f}")

    config = AutoConfig.for_model("llama", max_position_embeddings=_MAX_LENGTH, **scale.model)
    model, started = random_model(config, scale.dtype, device), time.perf_counter()
    settings = GpuSettings(_MAX_LENGTH, scale.context_tokens, scale.num_clients, pool_bytes=scale.pool_bytes)
    runner = start_runner(model, vocabulary.num_tokens, settings)
    num_graphs = len(runner.work.graphs.by_shape)
    yield Row("start-up", f"{time.perf_counter() - started:.1f} s, {num_graphs} CUDA graphs")
    gc.freeze()  # as the server does

    context = scale.context_tokens
    # Prefill goes first, as it fills the KV cache that the decode steps read.
    prefill_s = _step_seconds(runner, vocabulary, 0, context, 1, scale.num_repeats)
    for num_tokens, target in ((1, "≤ 6.3 ms"), (16, "≤ 6.8 ms")):
        seconds = _step_seconds(runner, vocabulary, context, num_tokens, num_tokens, scale.num_repeats)
        yield Row(f"{num_tokens}-token step at a context of {context}", f"{seconds * 1000:.2f} ms", target)
    yield Row(f"prefill of {context} tokens", f"{context / prefill_s:,.0f} tokens/s", "≥ 32,000 tokens/s")

    alone = _replay(runner, vocabulary, scale, recordings, 1, scale.num_single_requests)
    yield Row("replayed tool calls, 1 client", _describe(alone), "≥ 500 output tokens/s")
    load = (scale.num_clients, scale.num_parallel_requests)
    fast = _replay(runner, vocabulary, scale, recordings, *load)
    plain = _replay(runner, vocabulary, scale, [without_forcing(r) for r in recordings], *load, uses_drafts=False)
    name = f"replayed tool calls, {scale.num_clients} clients"
    yield Row(name, _describe(fast))
    yield Row(f"{name}, without jump-forward and speculative decoding", _describe(plain))
    yield Row(f"{name}, ratio of the two", f"{fast.tokens_per_s / plain.tokens_per_s:.2f}×", "≥ 2×")


def random_model(config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, attn_implementation=ATTENTION_NAME, dtype=dtype)
    prepare_for_gpu(model.eval().requires_grad_(False), device)
    return model


def _step_seconds(
    runner: Runner, vocabulary: Vocabulary, start: int, num_tokens: int, num_points: int, num_repeats: int
) -> float:
    """The median, from the batch to its picks."""
    token_ids = random.Random(0).choices(range(vocabulary.num_tokens), k=num_tokens)
    sample_points = [SamplePoint(num_tokens - 1 - index, Sampling(0), 0) for index in range(num_points)]
    batch = Batch([Segment(token_ids, start, range((start + num_tokens) // runner.page_size + 1))], sample_points)
    times = []
    for _ in range(num_repeats):
        started = time.perf_counter()
        runner.submit(batch)
        picks = runner.collect().picks
        for index in range(num_points):
            picks[index]  # raises if the logits are not numbers
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _replay(
    runner: Runner,
    vocabulary: Vocabulary,
    scale: Scale,
    recordings: list[Recording],
    num_clients: int,
    num_requests: int,
    uses_drafts: bool = True,
) -> Throughput:
    """On a new engine, after other requests have filled the prefix cache and the drafter's n-gram tables."""
    settings = EngineSettings(scale.num_clients, scale.context_tokens, uses_drafts=uses_drafts)
    engine = Engine(ReplayRunner(runner, recordings), vocabulary, settings)
    if warm := recordings[: scale.num_warm_requests]:
        replay(engine, warm, num_clients)
    return replay(engine, recordings[len(warm) :][:num_requests], num_clients)


def _describe(throughput: Throughput) -> str:
    return f"{throughput.tokens_per_s:,.0f} output tokens/s, {throughput.tokens_per_step:.1f} a step"
