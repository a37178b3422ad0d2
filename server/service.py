"""One request in, one stream of turn events out. Every wire protocol is a translation of this."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from chat_templates.events import Event, TurnEnd
from chat_templates.grammar import GrammarCompiler, TurnGrammar
from chat_templates.parser import TurnParser
from chat_templates.request import RequestError, TurnRequest
from chat_templates.template import ChatTemplate, Prompt
from chat_templates.turn import Turn
from decoding.constraints.engines import writer_factory
from decoding.job import Job
from decoding.sampling import Sampling
from decoding.vocabulary import Vocabulary
from server.engine_client import EngineClient


@dataclass(frozen=True)
class Generation:
    """How to generate a turn."""

    sampling: Mapping[str, Any] = field(default_factory=dict)  # fields of Sampling; the rest are the model's
    max_tokens: int | None = None
    min_tokens: int = 0
    ignore_end: bool = False
    num_choices: int = 1


@dataclass(frozen=True)
class PreparedTurn:
    """A request that has been rendered and compiled: it can no longer be refused."""

    request: TurnRequest
    prompt: Prompt
    grammar: TurnGrammar
    jobs: list[Job]  # one for each choice


class TurnService:
    def __init__(
        self,
        engine: EngineClient,
        template: ChatTemplate,
        vocabulary: Vocabulary,
        default_sampling: Sampling,
        max_length: int,
        grammar_engine: str,
    ) -> None:
        self.engine = engine
        self.max_length = max_length
        self._template = template
        self._compiler = GrammarCompiler(template.call_format, writer_factory(grammar_engine, vocabulary))
        self._vocabulary = vocabulary
        self._default_sampling = default_sampling

    async def prepare(self, request: TurnRequest, generation: Generation) -> PreparedTurn:
        """Raises RequestError. Runs on a thread of its own, so that a slow schema stalls no other request."""
        return await asyncio.to_thread(self._prepare, request, generation)

    async def run(self, turn: PreparedTurn) -> AsyncGenerator[tuple[int, list[Event]]]:
        """Each step's events with their choice's index. Closing the generator cancels what is left."""
        queue: asyncio.Queue[tuple[int, list[Event]] | Exception] = asyncio.Queue()

        async def pump(index: int, job: Job) -> None:
            try:
                async with aclosing(self._run_choice(turn, job)) as steps:
                    async for events in steps:
                        queue.put_nowait((index, events))
            except Exception as error:
                queue.put_nowait(error)

        tasks = [asyncio.create_task(pump(index, job)) for index, job in enumerate(turn.jobs)]
        try:
            num_open = len(tasks)
            while num_open:
                item = await queue.get()
                if isinstance(item, Exception):
                    raise item
                num_open -= isinstance(item[1][-1], TurnEnd)
                yield item
        finally:
            for task in tasks:
                task.cancel()

    def _prepare(self, request: TurnRequest, generation: Generation) -> PreparedTurn:
        sampling = replace(self._default_sampling, **{"seed": secrets.randbits(64), **generation.sampling})
        if unknown := [i for i in sampling.logit_bias if not 0 <= i < self._vocabulary.num_tokens]:
            last_id = self._vocabulary.num_tokens - 1
            raise RequestError(f"{unknown[0]} is not a token id: this model's are 0 to {last_id}.", "logit_bias")
        prompt = self._template.render(request)
        grammar = self._compiler.compile(request, prompt.thinking)
        room = self.max_length - len(prompt.token_ids)
        job = Job(
            prompt.token_ids,
            min(generation.max_tokens or room, room),
            sampling,
            grammar.matcher,
            grammar.topic,
            generation.min_tokens,
            generation.ignore_end and grammar.matcher is None,
        )
        # Far apart, so that the second choice of seed 1 is not the first choice of seed 2.
        seeds = [sampling.seed + index * 0xD1B54A32D192ED03 for index in range(generation.num_choices)]
        return PreparedTurn(request, prompt, grammar, [replace(job, sampling=replace(sampling, seed=s)) for s in seeds])

    async def _run_choice(self, prepared: PreparedTurn, job: Job) -> AsyncGenerator[list[Event]]:
        request, grammar, thinking = prepared.request, prepared.grammar, prepared.prompt.thinking
        new_parser = partial(TurnParser, request, grammar, thinking, self._template.call_format, self._vocabulary)
        turn = Turn(job, new_parser, self._vocabulary)
        while True:
            async with aclosing(self.engine.generate(job)) as outputs:
                async for output in outputs:
                    if events := turn.read(output):
                        yield events
                    if turn.has_ended:
                        return
                    if turn.failure is not None:
                        break
            job = await asyncio.to_thread(turn.resume)
