"""Scheduling, on a runner that needs no model."""

import random

import pytest

from benchmarks.gpu.tokenizer import train_tokenizer, vocabulary_of
from decoding.engine.engine import EngineSettings
from decoding.engine.overlap import Overlap
from decoding.job import Job
from decoding.sampling import Sampling
from tests.decoding.engine.toy_runner import NUM_TOKENS, POISON, ToyRunner
from tests.models import assert_same_outputs, joined, lark, run_jobs, steady_engine

GREEDY = Sampling(temperature=0)
SAMPLINGS = [
    GREEDY,
    GREEDY,
    Sampling(0.5),
    Sampling(0.7, top_p=0.8),
    Sampling(0, num_top_logprobs=1),
    Sampling(0, presence_penalty=0.5),
]
GRAMMARS = ['start: (/[a-z]{1,14}/ ", and then ")~2..4', "start: /[^!]{30}/"]


@pytest.fixture(scope="module")
def small_vocabulary():
    return vocabulary_of(train_tokenizer(NUM_TOKENS))


@pytest.fixture
def toy(small_vocabulary):
    def make(num_pages=999, max_steps_in_flight=1, **settings):
        runner = ToyRunner(num_pages, max_steps_in_flight)
        return steady_engine(runner, small_vocabulary, EngineSettings(**settings)), runner

    return make


def text_job(first, length, max_tokens=1):
    return Job(list(range(first, first + length)), max_tokens, GREEDY)


def sizes(runner):
    return [[len(segment.token_ids) for segment in segments] for segments in runner.steps]


def test_a_long_prompt_is_prefilled_in_chunks(toy):
    engine, runner = toy(max_step_tokens=16)
    run_jobs(engine, [text_job(100, 40)])
    assert sizes(runner) == [[16], [16], [8]]


def test_jobs_past_max_num_seqs_are_admitted_in_order(toy):
    engine, runner = toy(max_num_seqs=2, uses_drafts=False)
    run_jobs(engine, [text_job(100, 3, 1), text_job(200, 4, 3), text_job(300, 5, 1), text_job(400, 6, 1)])
    assert sizes(runner) == [[3, 4], [1, 5], [1, 6]]


def test_the_newest_sequence_is_preempted_and_then_recomputed(toy):
    engine, runner = toy(num_pages=6, uses_drafts=False, caches_prefixes=False)
    jobs = [text_job(100, 4, 12), text_job(200, 4, 12)]
    results = run_jobs(engine, jobs)
    assert_same_outputs(results, run_jobs(toy()[0], jobs))
    prefills = [segment.token_ids[0] for segments in runner.steps for segment in segments if segment.start == 0]
    assert prefills == [100, 200, 200] and engine.scheduler.num_preemptions == 1


@pytest.mark.parametrize("max_steps_in_flight", [1, 2])
def test_after_a_failed_step_only_its_cause_fails(toy, max_steps_in_flight):
    engine, _ = toy(max_steps_in_flight=max_steps_in_flight)
    jobs = [text_job(100, 9, 5), Job([100, POISON], 5, GREEDY), text_job(100, 7, 5), text_job(300, 7, 5)]
    results = run_jobs(engine, jobs)
    assert results.pop(1).error.kind == "MemoryError"
    assert_same_outputs(results, run_jobs(toy()[0], [jobs[0], *jobs[2:]]))
    assert engine.pool.num_available == engine.pool.num_pages


def test_chained_sequences_get_a_token_from_every_overlapping_step(toy):
    engine, runner = toy(max_steps_in_flight=2)
    run_jobs(engine, [text_job(first, 5, 30) for first in (100, 200, 300, 400)])
    assert len(runner.steps) == 31 and runner.num_overlaps == 30


def test_sequences_with_drafts_form_two_batches_that_take_turns(toy):
    engine, runner = toy(max_steps_in_flight=2)
    run_jobs(engine, [Job([101 + 2 * i, 65], 200, Sampling(0, presence_penalty=0.01)) for i in range(6)])
    assert list(map(len, runner.steps[:8])) == [3] * 8 and runner.num_overlaps >= 7


def test_a_lone_sequence_keeps_its_drafts_and_is_not_chained(toy):
    (overlapping, runner), (plain, plain_runner) = toy(max_steps_in_flight=2), toy()
    for engine in (overlapping, plain):
        run_jobs(engine, [text_job(101, 5, 60)])
    assert sizes(runner) == sizes(plain_runner) and plain.counts.accepted_tokens


def test_two_batches_pay_only_if_the_host_takes_longer_than_a_step():
    overlap = Overlap()
    for _ in range(50):
        overlap.record(10, host_s=0.002, device_s=0.006)
    assert [overlap.batch_size(n) for n in (1, 8, 28, 32, 64)] == [1, 8, 28, 16, 32]
    assert [overlap.pays(n, num_left_out=0) for n in (1, 2, 8)] == [False, False, True]


@pytest.mark.parametrize("seed", range(12))
def test_no_schedule_changes_a_reply_or_keeps_a_page(toy, seed):
    rng = random.Random(seed)
    constraints = [None, None, *map(lark, GRAMMARS)]
    prefixes = [rng.choices(range(100, 400), k=30) for _ in range(3)]
    jobs = [
        Job(
            rng.choice(prefixes)[: rng.randrange(30)] + rng.choices(range(100, 400), k=rng.randrange(1, 6)),
            rng.randrange(1, 50),
            rng.choice(SAMPLINGS),
            rng.choice(constraints),
            reports_overrules=rng.random() < 0.5,
        )
        for _ in range(24)
    ]
    alone = run_jobs(toy(max_num_seqs=1, uses_drafts=False, caches_prefixes=False)[0], jobs)
    engine, runner = toy(
        rng.choice([24, 60, 999]), 2, max_num_seqs=rng.choice([3, 64]), max_step_tokens=rng.choice([9, 40, 256])
    )
    waiting, cancelled, outputs = list(enumerate(jobs)), set(), [[] for _ in jobs]
    while waiting or engine.has_work:
        while waiting and rng.random() < 0.4:
            engine.add(*waiting.pop())
        if rng.random() < 0.03:
            cancelled.add(job_id := rng.randrange(len(jobs)))
            engine.cancel(job_id)
        for output in engine.step():
            outputs[output.job_id].append(output)

    for job_id, expected in enumerate(alone):
        if job_id not in cancelled:
            assert_same_outputs([joined(job_id, outputs[job_id])], [expected])
    assert engine.pool.num_available == engine.pool.num_pages and runner.num_overlaps
    assert max(map(sum, sizes(runner))) <= engine.settings.max_step_tokens
