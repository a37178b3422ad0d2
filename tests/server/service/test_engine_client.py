"""The client and the engine's loop over a real socket, with a runner that needs no model."""

import asyncio
import random
import socket
import threading
from contextlib import aclosing
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest

from benchmarks.gpu.tokenizer import train_tokenizer, vocabulary_of
from decoding.constraints.constraint import GrammarError
from decoding.engine.engine import EngineSettings
from decoding.engine.messages import Cancel, MessageReader, encode
from decoding.engine.worker import Worker
from decoding.job import Job
from decoding.sampling import Sampling
from server.service.engine_client import EngineClient
from tests.decoding.engine.toy_runner import NUM_TOKENS, POISON, ToyRunner
from tests.models import assert_same_outputs, joined, lark, run_jobs, steady_engine

GREEDY = Sampling(temperature=0)


@pytest.fixture(scope="module")
def small_vocabulary():
    return vocabulary_of(train_tokenizer(NUM_TOKENS))


@pytest.fixture
def new_engine(small_vocabulary):
    return lambda: steady_engine(ToyRunner(999, 2), small_vocabulary, EngineSettings())


@pytest.fixture
def client(new_engine):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        thread = threading.Thread(target=Worker(new_engine(), theirs).run)
        thread.start()
        yield EngineClient(SimpleNamespace(socket=ours), 64)
        ours.shutdown(socket.SHUT_RDWR)
        thread.join()


async def generate(client, job):
    return joined(0, [output async for output in client.generate(job)])


def test_jobs_give_over_the_socket_what_they_give_in_the_engine(client, new_engine, small_vocabulary):
    letters = Job([5, 6], 9, GREEDY, lark('start: /[a-z]{2}/ ("x" | "y")'), reports_overrules=True)
    jobs = [
        Job([5, 6], 9, Sampling(seed=-(10**30), top_k=10**30, logit_bias={70: 2}, num_top_logprobs=2)),
        letters,
        replace(letters, reply_ids=small_vocabulary.encode("zz"), bans=frozenset([b"x"])),
        replace(letters, reply_ids=small_vocabulary.encode("zz"), bans=frozenset([b"y"])),
    ]

    async def run():
        return [await asyncio.gather(*(generate(client, job) for job in jobs)) for _ in ("compiling", "compiled")]

    for results in asyncio.run(run()):
        assert_same_outputs(results, run_jobs(new_engine(), jobs))
        assert [small_vocabulary.spell(result.token_ids[0]) for result in results[2:]] == [b"y", b"x"]


def test_a_large_constraint_crosses_once(client, monkeypatch):
    job = Job([5], 9, GREEDY, lark("// padding\n" * 10_000 + "start: /[a-z]{3}/"))
    sizes = []
    monkeypatch.setattr("server.service.engine_client.encode", lambda m: sizes.append(len(encode(m))) or encode(m))

    async def run():
        return [(await generate(client, job)).finish_reason for _ in range(3)]

    assert asyncio.run(run()) == ["stop"] * 3
    assert [size > 100_000 for size in sizes] == [False, True, False, False]


def test_a_job_that_fails_or_is_dropped_harms_no_other(client):
    async def run():
        for job, kind in [
            (Job([5], 9, GREEDY, lark("start: missing")), GrammarError),
            (Job([POISON], 9, GREEDY), MemoryError),
            (Job([5], "nine", GREEDY), RuntimeError),
        ]:
            with pytest.raises(kind):
                await generate(client, job)
        async with aclosing(client.generate(Job([5], 3000, GREEDY, ignore_end=True))) as outputs:
            await anext(outputs)
        return await generate(client, Job([5], 9, GREEDY, ignore_end=True))

    assert len(asyncio.run(run()).token_ids) == 9
    assert (client.stats.num_running, client.stats.kv_cache_usage) == (0, 0)


def test_messages_are_read_however_the_stream_is_cut():
    rng, reader = random.Random(0), MessageReader(msgspec.msgpack.Decoder(Cancel))
    messages = [Cancel(rng.getrandbits(rng.randrange(1, 60))) for _ in range(200)]
    stream, read = b"".join(map(encode, messages)), []
    while stream:
        size = rng.randrange(1, 40)
        read, stream = read + reader.feed(stream[:size]), stream[size:]
    assert read == messages
