import random
from dataclasses import replace

import pytest
import torch

from decoding.job import Job
from decoding.model.eager import runner
from decoding.model.eager.sampler import HostPicks
from decoding.sampling import Sampling
from tests.models import assert_same_outputs, generate, lark, make_engine, prepared, run_jobs, tiny_model

GRAMMAR = r"""
start: "[" entry (", " entry){2,5} "]"
entry: "{\"colour\": \"" ("ochre" | "slate") "\", \"size\": " /[12]/ ", \"note\": \"" /[ab]{0,2}/ "\"}"
"""
GREEDY = Sampling(temperature=0)
PLAIN = {"uses_drafts": False, "caches_prefixes": False, "max_num_seqs": 1, "max_step_tokens": 4096}


@pytest.fixture(scope="module")
def reference(vocabulary):
    return tiny_model(vocabulary.num_tokens)


@pytest.fixture(scope="module")
def model(reference):
    return prepared(reference)


@pytest.fixture(scope="module")
def constraint():
    return lark(GRAMMAR)


@pytest.fixture(scope="module")
def jobs(constraint):
    rng = random.Random(1)
    shared = rng.choices(range(5000), k=120)
    few_tokens = dict.fromkeys(range(300, 303), 30.0)  # repetitive, so that drafts hit without a grammar too
    samplings = [
        GREEDY,
        Sampling(temperature=0, logit_bias=few_tokens, frequency_penalty=0.2, repetition_penalty=1.01),
        Sampling(temperature=1.5),
        Sampling(temperature=0.8, top_p=0.9, top_k=40, min_p=0.01, logit_bias=few_tokens),
        Sampling(temperature=1, num_top_logprobs=2),
    ]
    return [
        Job(
            shared[: rng.randrange(120)] + rng.choices(range(5000), k=rng.randrange(1, 20)),
            rng.choice([23, 90]) if grammar else 30,
            replace(sampling, seed=rng.randrange(99)),
            grammar,
            reports_overrules=reports_overrules,
            frame_texts=(b'"size":',),
        )
        for sampling in samplings
        for grammar, reports_overrules in ((None, False), (constraint, False), (constraint, True))
    ]


@pytest.fixture(scope="module")
def plain_results(model, vocabulary, jobs):
    return run_jobs(make_engine(model, vocabulary, **PLAIN), jobs)


@pytest.mark.parametrize(
    ("settings", "evidence"),
    [
        ({"uses_drafts": True}, lambda engine, _: engine.counts.drafted_tokens > 100),
        ({"caches_prefixes": True}, lambda _, results: sum(r.num_cached_tokens for r in results) > 200),
        ({"max_num_seqs": 64}, lambda engine, _: engine.counts.steps < 50),
        ({"max_step_tokens": 5}, lambda engine, _: engine.counts.steps > engine.counts.computed_tokens / 5),
        ({"max_num_seqs": 64, "pool_bytes": 256 * 260}, lambda engine, _: engine.scheduler.num_preemptions > 0),
        (
            {
                "uses_drafts": True,
                "caches_prefixes": True,
                "max_num_seqs": 64,
                "max_step_tokens": 40,
                "pool_bytes": 256 * 260,
            },
            lambda engine, _: engine.scheduler.num_preemptions and engine.counts.drafted_tokens,
        ),
    ],
    ids=["drafts", "prefix cache", "batching", "chunks", "preemption", "all"],
)
def test_no_optimisation_changes_the_output(model, vocabulary, jobs, plain_results, settings, evidence):
    engine = make_engine(model, vocabulary, **PLAIN | settings)

    results = run_jobs(engine, jobs)

    assert_same_outputs(results, plain_results)
    assert evidence(engine, results)
    assert engine.pool.num_available * engine.pool.page_size == engine.max_length


def test_picks_without_their_masks_change_no_output(model, vocabulary, jobs, plain_results, monkeypatch):
    num_refused = 0

    def picks_without_optional_masks(logits, sample_points):
        nonlocal num_refused
        picks = HostPicks(logits, [replace(c, allowed=None) if c.may_skip_mask else c for c in sample_points])
        num_refused += sum(not c.allowed.allows(picks[i].token_id) for i, c in enumerate(sample_points) if c.allowed)
        return picks

    monkeypatch.setattr(runner, "HostPicks", picks_without_optional_masks)
    results = run_jobs(make_engine(model, vocabulary), jobs)
    assert_same_outputs(results, plain_results)
    assert num_refused > 2  # after one, a reply gets all its masks


def test_logprobs_are_the_models_own_for_forced_tokens_too(model, reference, vocabulary, constraint):
    job = Job([5, 6, 7], 200, Sampling(temperature=0.7, num_top_logprobs=3), constraint)
    with_logprobs, without = run_jobs(make_engine(model, vocabulary), [job, replace(job, sampling=Sampling(0.7))])
    with torch.no_grad():
        expected = reference(torch.tensor([job.prompt_ids + without.token_ids])).logits[0, 2:-1].log_softmax(-1)

    assert with_logprobs.token_ids == without.token_ids
    for row, token_id, logprobs in zip(expected, without.token_ids, with_logprobs.logprobs, strict=True):
        assert logprobs.chosen == pytest.approx(row[token_id].item(), abs=1e-3)
        assert [top_id for top_id, _ in logprobs.top] == row.topk(3).indices.tolist()


def test_overrules_are_reported_for_forced_tokens_too_but_not_within_frames(model, reference, vocabulary, constraint):
    job = Job([5, 6, 7], 200, GREEDY, constraint, reports_overrules=True, frame_texts=(b'"colour":',))
    watched, plain = run_jobs(make_engine(model, vocabulary), [job, replace(job, reports_overrules=False)])
    with torch.no_grad():
        top_ids = reference(torch.tensor([job.prompt_ids + plain.token_ids])).logits[0, 2:-1].argmax(-1).tolist()

    assert watched.token_ids == plain.token_ids and not plain.wanted_ids
    assert all(top_ids[index] == wanted_id for index, wanted_id in watched.wanted_ids.items())
    overruled = {vocabulary.spell(plain.token_ids[index]) for index in watched.wanted_ids}
    assert {b"size", b"note"} <= overruled and b"colour" not in overruled


def test_given_tokens_open_the_reply_with_their_logprobs(model, vocabulary, constraint):
    given = vocabulary.encode('[{"colour": "sl')
    job = Job([5, 6, 7], 200, replace(GREEDY, num_top_logprobs=0), constraint, forced_ids=given)
    (result,) = run_jobs(make_engine(model, vocabulary), [job])
    assert result.token_ids[: len(given)] == given and len(result.logprobs) == len(result.token_ids)


def test_repetition_penalty_equals_transformers(model, reference, vocabulary):
    prompt = [5, 6, 7]
    bias = dict.fromkeys([5, 6, 8, 9], 20.0)
    (result,) = run_jobs(
        make_engine(model, vocabulary), [Job(prompt, 20, replace(GREEDY, logit_bias=bias, repetition_penalty=2))]
    )
    sequence_bias = [[[token_id], value] for token_id, value in bias.items()]
    assert result.token_ids == generate(reference, prompt, 20, repetition_penalty=2.0, sequence_bias=sequence_bias)


def test_forced_tokens_take_no_steps(model, vocabulary):
    engine = make_engine(model, vocabulary)
    (result,) = run_jobs(engine, [Job([5], 50, GREEDY, lark('start: "Only this."'))])
    assert result.token_ids == [*vocabulary.encode("Only this."), *vocabulary.end_ids]
    assert (result.finish_reason, engine.counts.steps) == ("stop", 0)


def test_min_tokens_and_ignore_end(model, vocabulary):
    eager_to_end = Job([5], 9, replace(GREEDY, logit_bias=dict.fromkeys(vocabulary.end_ids, 100)))
    jobs = [eager_to_end, replace(eager_to_end, min_tokens=4), replace(eager_to_end, ignore_end=True)]
    results = run_jobs(make_engine(model, vocabulary), jobs)
    assert [(len(r.token_ids), r.finish_reason) for r in results] == [(1, "stop"), (5, "stop"), (9, "length")]


def test_requests_that_arrive_together_compute_their_prompt_once(model, vocabulary):
    engine = make_engine(model, vocabulary)
    run_jobs(engine, [Job(list(range(601)), 1, Sampling(seed=seed)) for seed in range(8)])
    assert engine.counts.computed_tokens == 601 + 7


def test_a_stream_gets_a_token_in_every_step_of_a_long_prefill(model, vocabulary):
    engine = make_engine(model, vocabulary, max_step_tokens=32)
    engine.add(0, Job([5], 100, GREEDY))
    engine.add(1, Job(list(range(1000)), 1, GREEDY))
    assert [[output.job_id for output in engine.step()] for _ in range(20)] == [[0]] * 20


def test_deep_in_a_prompt_steps_shrink_for_the_streams_beside_it(model, vocabulary):
    engine = make_engine(model, vocabulary, uses_drafts=False)
    engine.add(0, Job([5], 200, GREEDY))
    engine.add(1, Job(list(range(9000)), 1, GREEDY))
    while engine.counts.computed_tokens < 8300:
        before = engine.counts.computed_tokens
        engine.step()
    assert engine.counts.computed_tokens - before < 135


def test_a_short_request_does_not_wait_for_a_long_prompt(model, vocabulary):
    engine = make_engine(model, vocabulary, max_step_tokens=32)
    engine.add(0, Job(list(range(1000)), 1, GREEDY))
    engine.step()
    engine.add(1, Job([5, 6], 1, GREEDY))
    assert [output.job_id for output in engine.step()] == [1]


def test_cancelling_returns_the_pages(model, vocabulary):
    engine = make_engine(model, vocabulary, max_num_seqs=1)
    num_pages = engine.pool.num_available
    for job_id in range(2):
        engine.add(job_id, Job([5, 6], 100, GREEDY))
    engine.step()
    assert engine.pool.num_available < num_pages
    for job_id in (0, 1, 1):
        engine.cancel(job_id)
    assert (engine.has_work, engine.pool.num_available) == (False, num_pages)


def test_a_job_that_cannot_run_fails_alone(model, vocabulary):
    jobs = [Job([10**7], 5, GREEDY), Job([], 5, GREEDY), Job([5], 10**7, GREEDY), Job([5], 5, GREEDY)]
    results = run_jobs(make_engine(model, vocabulary), jobs)
    assert [result.error and result.error.kind for result in results] == ["ValueError"] * 3 + [None]


def test_one_jobs_nan_does_not_reach_the_others(reference, vocabulary):
    model = prepared(reference)
    model.get_input_embeddings().weight[13] = float("nan")
    engine = make_engine(model, vocabulary)
    poisoned, beside = run_jobs(engine, [Job([13] * 9, 5, GREEDY), Job([5, 6], 5, GREEDY)])
    engine.pool.clear_cache()
    (after,) = run_jobs(engine, [Job([5, 6], 5, GREEDY)])
    assert poisoned.error.kind == "SamplingError"
    assert beside.token_ids == after.token_ids == generate(reference, [5, 6], 5)


def test_a_failed_step_leaves_nothing_in_the_cache(model, reference, vocabulary):
    engine = make_engine(model, vocabulary)
    prompt = list(range(40))

    def run_out_of_memory(*_):
        raise MemoryError

    with model.register_forward_pre_hook(run_out_of_memory):
        (failed,) = run_jobs(engine, [Job(prompt, 5, GREEDY)])
    (again,) = run_jobs(engine, [Job(prompt, 5, GREEDY)])
    assert failed.error.kind == "MemoryError"
    assert (again.num_cached_tokens, again.token_ids) == (0, generate(reference, prompt, 5))


def test_a_job_that_breaks_its_step_fails_alone(model, reference, vocabulary):
    engine = make_engine(model, vocabulary)
    prompts = [list(range(100, 140)), [*range(100, 130), 13], [5, 6]]

    def run_out_of_memory(_, inputs):
        if 13 in inputs[0]:
            raise MemoryError

    with model.get_input_embeddings().register_forward_pre_hook(run_out_of_memory):
        first, failed, last = run_jobs(engine, [Job(prompt, 5, GREEDY) for prompt in prompts])
    assert failed.error.kind == "MemoryError"
    assert [first.token_ids, last.token_ids] == [generate(reference, prompt, 5) for prompt in prompts[::2]]


def test_scopes_share_neither_prefixes_nor_drafts(model, vocabulary):
    engine = make_engine(model, vocabulary)

    def run(scope):
        before = engine.counts.accepted_tokens
        (result,) = run_jobs(engine, [Job(list(range(41)), 30, GREEDY, cache_scope=scope)])
        return result.num_cached_tokens, engine.counts.accepted_tokens > before + 5

    assert [run(scope) for scope in "aaab"][2:] == [(40, True), (0, False)]
