"""One request in, one stream of turn events out. Every protocol is a translation of this."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from prometheus_client import ProcessCollector

from chat_templates.events import Event, TokenScore, TurnEnd
from chat_templates.reply.attempt import Setup
from chat_templates.reply.turn import Turn
from decoding.job import Job
from server.errors import LimitError, ReplyTimeoutError
from server.service.engine_client import EngineClient
from server.service.metrics import Metrics
from server.service.prepare import PreparedTurn, Preparer


class TurnService:
    def __init__(self, engine: EngineClient, preparer: Preparer) -> None:
        self.engine = engine
        self.preparer = preparer
        self.metrics = Metrics(lambda: engine.stats)
        ProcessCollector("tooljig_engine", lambda: engine.process.pid, registry=self.metrics.registry)
        # One request's choices take a quarter of the engine's slots at most, so that a large `n` blocks nobody.
        self._max_choices_at_once = max(engine.max_num_seqs // 4, 1)

    async def run(self, turn: PreparedTurn) -> AsyncGenerator[tuple[int, list[Event]]]:
        """Each step's events with their choice's index. Closing the generator cancels what is left."""
        queue: asyncio.Queue[tuple[int, list[Event]] | Exception] = asyncio.Queue()
        slots, started = asyncio.Semaphore(self._max_choices_at_once), time.perf_counter()
        timeout_s, room = self.preparer.limits.request_timeout, self.preparer.limits.max_reply_tokens

        async def pump(index: int, job: Job) -> None:
            nonlocal room
            try:
                async with asyncio.timeout(timeout_s), slots, aclosing(self._run_choice(turn, job, started)) as steps:
                    async for events in steps:
                        # This bounds the memory of a whole reply, and of a stream whose reader lags.
                        room -= len(events) + sum(len(e.top) for e in events if isinstance(e, TokenScore))
                        if room < 0 and len(turn.jobs) > 1:  # a single reply has it in its own limit
                            raise LimitError(
                                "The reply is too large (--max-reply-tokens); lower 'n' or 'top_logprobs'."
                            )
                        queue.put_nowait((index, events))
            except TimeoutError:
                message = f"The reply took longer than {timeout_s} s (--request-timeout)."
                queue.put_nowait(ReplyTimeoutError(message))
            except Exception as error:
                queue.put_nowait(error)

        tasks = [asyncio.create_task(pump(index, job)) for index, job in enumerate(turn.jobs)]
        try:
            num_open = len(tasks)
            while num_open:
                item = await queue.get()
                if isinstance(item, Exception):
                    self.metrics.failures.labels(getattr(item, "code", None) or type(item).__name__).inc()
                    self.metrics.count_conflicts(getattr(item, "conflicts", ()))
                    raise item
                num_open -= isinstance(item[1][-1], TurnEnd)
                yield item
        finally:
            for task in tasks:
                task.cancel()

    async def _run_choice(self, prepared: PreparedTurn, job: Job, started: float) -> AsyncGenerator[list[Event]]:
        generate = self._prefill if prepared.generation.max_tokens == 0 else self._generate
        async with aclosing(generate(prepared, job, started)) as steps:
            async for events in steps:
                if isinstance(end := events[-1], TurnEnd):
                    num_prompt_tokens = len(job.prompt_ids) + end.num_added_prompt_tokens
                    if end.reason == "length" and num_prompt_tokens + end.num_tokens >= self.preparer.max_length:
                        events[-1] = replace(end, is_context_full=True)
                    self.metrics.count_reply(end, num_prompt_tokens, time.perf_counter() - started)
                yield events

    async def _prefill(self, prepared: PreparedTurn, job: Job, started: float) -> AsyncGenerator[list[Event]]:
        async with aclosing(self.engine.generate(replace(job, max_tokens=1, constraint=None))) as outputs:
            yield [TurnEnd("length", 0, 0, (await anext(outputs)).num_cached_tokens)]

    async def _generate(self, prepared: PreparedTurn, job: Job, started: float) -> AsyncGenerator[list[Event]]:
        preparer, metrics, last_output = self.preparer, self.metrics, None
        setup = Setup(prepared.request, prepared.grammar, prepared.thinking, job)
        prepare_retry = None if prepared.generation.raw_prompts else preparer.prepare_retry
        turn = Turn(setup, preparer.template.calls, preparer.vocabulary, prepare_retry)
        while not turn.has_ended:
            if turn.job is None:
                metrics.resamples.inc(turn.is_resampling)
                if events := await preparer.off_loop(turn.resume):
                    yield events
                continue
            async with aclosing(self.engine.generate(turn.job)) as outputs:
                async for output in outputs:
                    now = time.perf_counter()
                    if last_output is None:
                        metrics.first_token_time.observe(now - started)
                    else:
                        metrics.inter_token_time.observe((now - last_output) / len(output.token_ids))
                    last_output = now
                    if events := turn.read(output):
                        yield events
                    if turn.has_ended or turn.job is None:
                        break
