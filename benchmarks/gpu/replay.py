"""Makes a model with random weights write given replies, while every step does all of its real work."""

import time
from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from benchmarks.workloads.catalogs import Exchange
from chat_templates.grammar.turn import GrammarCompiler
from chat_templates.prompt.template import ChatTemplate
from decoding.batch import Batch, Pick, Picks, Runner, StepResult
from decoding.constraints.constraint import Constraint
from decoding.constraints.llguidance_engine.writer import GuidanceWriter
from decoding.engine.engine import Engine
from decoding.job import Job
from decoding.sampling import Sampling
from decoding.vocabulary import Vocabulary


class Recording(NamedTuple):
    job: Job  # its seed is the recording's index
    reply_ids: list[int]
    matcher: Constraint


def record(exchanges: list[Exchange], tokenizer: Any, vocabulary: Vocabulary, max_length: int) -> list[Recording]:
    """Prompts and grammars are the server's own."""
    template = ChatTemplate(tokenizer, vocabulary, max_length)
    compiler = GrammarCompiler(template.calls, partial(GuidanceWriter, vocabulary))
    recordings = []
    for index, (request, name, arguments) in enumerate(exchanges):
        prompt = template.render(request)
        grammar = compiler.compile(request, prompt.thinking)
        assert grammar.matcher is not None
        reply = template.calls.format.forms[0].write([(name, arguments)])
        reply_ids = _tokenize(reply, grammar.matcher.copy(), vocabulary)
        job = Job(prompt.token_ids, 2 * len(reply_ids), Sampling(0, seed=index), grammar.spec, grammar.draft_key)
        recordings.append(Recording(job, reply_ids, grammar.matcher))
    return recordings


def _tokenize(reply: str, matcher: Constraint, vocabulary: Vocabulary) -> list[int]:
    """Sampled tokens follow the tokenizer's split, and jump-forward tokens the grammar's."""
    token_ids = matcher.jump_forward()
    while rest := reply.encode()[sum(len(vocabulary.spell(token_id)) for token_id in token_ids) :].decode():
        for name in vocabulary.control_ids:
            rest = rest.replace(name, vocabulary.alias(name))
        picked = vocabulary.encode(rest)[:1]
        matcher.consume(picked)
        token_ids += picked + matcher.jump_forward()
    return [*token_ids, min(vocabulary.end_ids)]


class ReplayRunner:
    """Runs every step in full, and then swaps each pick for the recorded token."""

    def __init__(self, runner: Runner, recordings: list[Recording]) -> None:
        self._runner = runner
        self._recordings = recordings
        self.page_size, self.num_pages, self.max_states = runner.page_size, runner.num_pages, runner.max_states
        self.max_steps_in_flight = runner.max_steps_in_flight
        self._in_flight: deque[Batch] = deque()

    def submit(self, batch: Batch) -> None:
        self._runner.submit(batch)
        self._in_flight.append(batch)

    def collect(self) -> StepResult:
        picks, device_s = self._runner.collect()
        return StepResult(_ReplayedPicks(picks, self._in_flight.popleft(), self._recordings), device_s)


class _ReplayedPicks:
    def __init__(self, picks: Picks, batch: Batch, recordings: list[Recording]) -> None:
        self._picks, self._batch, self._recordings = picks, batch, recordings

    def __getitem__(self, index: int) -> Pick:
        point = self._batch.sample_points[index]
        recorded_id = self._recordings[point.sampling.seed].reply_ids[point.reply_index]
        return Pick(recorded_id, self._picks[index].logprobs)


class _Unforced:
    """Masks as usual, but never jumps forward."""

    def __init__(self, inner: Constraint) -> None:
        self._inner = inner
        self.allows, self.mask, self.consume = inner.allows, inner.mask, inner.consume

    def copy(self) -> "_Unforced":
        return _Unforced(self._inner.copy())

    def jump_forward(self) -> list[int]:
        return []

    @property
    def is_finished(self) -> bool:
        return self._inner.is_finished


def without_forcing(recording: Recording) -> Recording:
    return recording._replace(job=replace(recording.job, constraint=None), matcher=_Unforced(recording.matcher))


class Throughput(NamedTuple):
    tokens_per_s: float
    tokens_per_step: float


def replay(engine: Engine, recordings: list[Recording], num_clients: int) -> Throughput:
    """Each client sends its next request when its last one ends. The time includes the prompts."""
    waiting = list(enumerate(recordings))[::-1]
    replies: dict[int, list[int]] = {}
    first_step, started = engine.counts.steps, time.perf_counter()
    while waiting or replies:
        while waiting and len(replies) < num_clients:
            job_id, recording = waiting.pop()
            replies[job_id] = []
            engine.add(job_id, recording.job, recording.matcher)
        for output in engine.step():
            if output.error is not None:
                raise output.error.as_exception()
            replies[output.job_id] += output.token_ids
            if output.finish_reason and replies.pop(output.job_id) != recordings[output.job_id].reply_ids:
                raise RuntimeError("the engine's reply differs from the recording")
    seconds = time.perf_counter() - started
    num_tokens = sum(len(recording.reply_ids) for recording in recordings)
    return Throughput(num_tokens / seconds, num_tokens / (engine.counts.steps - first_step))
