"""One request in, one stream of turn events out. Every wire protocol is a translation of this."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from chat_templates.events import Event, TokenScore, TurnEnd
from chat_templates.reply.turn import Turn
from decoding.engine.engine import Engine
from decoding.engine.worker import Worker
from decoding.job import Job
from server.errors import LimitError, ReplyTimeoutError
from server.service.engine_client import EngineClient
from server.service.metrics import Metrics
from server.service.prepare import PreparedTurn, Preparer


class TurnService:
    def __init__(self, engine: Engine, preparer: Preparer) -> None:
        self.engine = EngineClient(Worker(engine))
        self.preparer = preparer
        self.metrics = Metrics(engine.stats)
        # One request's choices take a quarter of the engine's slots at most, so that a large `n` blocks nobody.
        self._max_choices_at_once = max(engine.settings.max_num_seqs // 4, 1)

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
                        if room < 0:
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
                    raise item
                num_open -= isinstance(item[1][-1], TurnEnd)
                yield item
        finally:
            for task in tasks:
                task.cancel()

    async def _run_choice(self, prepared: PreparedTurn, job: Job, started: float) -> AsyncGenerator[list[Event]]:
        calls, vocabulary, metrics = self.preparer.template.calls, self.preparer.vocabulary, self.metrics
        turn = Turn(job, prepared.request, prepared.grammar, prepared.thinking, calls, vocabulary)
        last_output = None
        while turn.job is not None:
            async with aclosing(self.engine.generate(turn.job)) as outputs:
                async for output in outputs:
                    now = time.perf_counter()
                    if last_output is None:
                        metrics.first_token_time.observe(now - started)
                    else:
                        metrics.inter_token_time.observe((now - last_output) / len(output.token_ids))
                    last_output, events = now, turn.read(output)
                    if events and isinstance(events[-1], TurnEnd):
                        metrics.count_reply(events[-1], len(job.prompt_ids), now - started)
                        yield events
                        return
                    if events:
                        yield events
                    if turn.job is None:
                        break
            metrics.resamples.inc(turn.failure is not None)
            await asyncio.to_thread(turn.resume)
