"""From the internal request to jobs for the engine. All that can refuse a request happens here."""

import asyncio
import secrets
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from chat_templates.formats.markers import Thinking
from chat_templates.grammar.turn import GrammarCompiler, TurnGrammar
from chat_templates.prompt.template import ChatTemplate, Prompt
from chat_templates.reply.attempt import Setup
from chat_templates.request import ContextOverflowError, RequestError, Subject, TurnRequest
from decoding.constraints.engines import writer_factory
from decoding.job import Job
from decoding.sampling import Sampling
from decoding.vocabulary import Vocabulary
from server.config.settings import ServiceSettings

Result = TypeVar("Result")


@dataclass(frozen=True)
class GenerationSettings:
    """How to generate a turn."""

    sampling: Mapping[str, Any] = field(default_factory=dict)  # fields of Sampling; the rest are the model's
    max_tokens: int | None = None  # 0 only fills the prefix cache
    min_tokens: int = 0
    ignore_end: bool = False
    num_choices: int = 1  # for each prompt
    is_traced: bool = False
    raw_prompts: tuple[str | list[int], ...] = ()  # as they are, instead of the rendered messages


@dataclass(frozen=True)
class PreparedTurn:
    """A request that has been rendered and compiled: it can no longer be refused."""

    request: TurnRequest
    thinking: Thinking | None
    grammar: TurnGrammar
    jobs: list[Job]  # one for each choice
    num_prompt_tokens: int
    prompt_text: str | None  # if the turn is traced
    generation: GenerationSettings


class Preparer:
    def __init__(
        self,
        template: ChatTemplate,
        vocabulary: Vocabulary,
        default_sampling: Sampling,
        max_length: int,
        settings: ServiceSettings,
    ) -> None:
        self.template = template
        self.vocabulary = vocabulary
        self.max_length = max_length
        self.limits = settings.limits
        self._defaults = settings.defaults
        self._default_sampling = replace(default_sampling, **settings.defaults.sampling)
        self._compiler = GrammarCompiler(template.calls, writer_factory(settings.grammar_engine, vocabulary))
        # Threads start only when needed. Requests that wait for a slow constraint cannot take them all.
        self._threads = ThreadPoolExecutor(self.limits.max_open_requests, "prepare")

    async def prepare(self, request: TurnRequest, generation: GenerationSettings, cache_scope: str) -> PreparedTurn:
        self.limits.check_count("max_tools", len(request.tools), "tools")
        self.limits.check_count("max_n", generation.num_choices * (len(generation.raw_prompts) or 1), "n")
        return await self.off_loop(self._prepare, request, generation, cache_scope)

    async def off_loop(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """On a thread of its own, so that a slow schema or a long prompt stalls no other request."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    def render(self, request: TurnRequest, cache_scope: str) -> Prompt:
        """The prompt that `prepare` would give the model."""
        return self.template.render(self._with_defaults(request), cache_scope)

    def check_token_ids(self, token_ids: list[int], subject: Subject) -> list[int]:
        last_id = self.vocabulary.num_tokens - 1
        if unknown := [i for i in token_ids if not 0 <= i <= last_id]:
            raise RequestError(f"{unknown[0]} is not a token id: this model's are 0 to {last_id}.", subject)
        return token_ids

    def prepare_retry(self, request: TurnRequest, job: Job) -> Setup:
        """For the next attempt of a turn that has met a conflict."""
        prompt = self.template.render(request, job.cache_scope)
        max_tokens = min(job.max_tokens, self._room(prompt))
        grammar = self._compiler.compile(request, prompt.thinking, job.cache_scope)
        job = replace(job, prompt_ids=prompt.token_ids, max_tokens=max_tokens, constraint=grammar.spec)
        return Setup(request, grammar, prompt.thinking, job)

    def _prepare(self, request: TurnRequest, generation: GenerationSettings, cache_scope: str) -> PreparedTurn:
        request = self._with_defaults(request)
        sampling = replace(self._default_sampling, **{"seed": secrets.randbits(64), **generation.sampling})
        self.check_token_ids(list(sampling.logit_bias), "logit_bias")
        raw_prompts = [Prompt(self._raw_ids(raw), None) for raw in generation.raw_prompts]
        prompts = raw_prompts or [self.template.render(request, cache_scope)]
        rooms = list(map(self._room, prompts))
        max_tokens = generation.max_tokens or self._defaults.max_tokens or self.max_length
        if len(prompts) * generation.num_choices == 1:  # several choices share the limit as they go
            num_logprobs = 0 if sampling.num_top_logprobs is None else 1 + sampling.num_top_logprobs
            max_tokens = min(max_tokens, max(self.limits.max_reply_tokens // (1 + num_logprobs), 1))
        grammar = self._compiler.compile(request, prompts[0].thinking, cache_scope)
        jobs = [
            Job(
                prompt.token_ids,
                min(max_tokens, room),
                # Far apart, so that the second choice of seed 1 is not the first choice of seed 2.
                replace(sampling, seed=sampling.seed + index * 0xD1B54A32D192ED03),
                grammar.spec,
                grammar.draft_key,
                min(generation.min_tokens, room),
                generation.ignore_end and grammar.spec is None,
                cache_scope,
                generation.is_traced,
            )
            for prompt, room in zip(prompts, rooms, strict=True)
            for index in range(generation.num_choices)
        ]
        text = self.template.decode_raw(prompts[0].token_ids) if generation.is_traced else None
        num_prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        return PreparedTurn(request, prompts[0].thinking, grammar, jobs, num_prompt_tokens, text, generation)

    def _room(self, prompt: Prompt) -> int:
        """For a reply, in tokens."""
        if not prompt.token_ids:
            raise RequestError("The prompt has no tokens.", "messages")
        if len(prompt.token_ids) >= self.max_length:
            raise ContextOverflowError(len(prompt.token_ids), self.max_length)
        return self.max_length - len(prompt.token_ids)

    def _with_defaults(self, request: TurnRequest) -> TurnRequest:
        options = dict(self._defaults.template_options)
        if request.reasoning_effort is not None or request.thinking_budget is not None:
            options.pop("enable_thinking", None)  # the request has decided that, under another name
        on_conflict = request.on_conflict or self._defaults.on_conflict
        return replace(request, template_options=options | request.template_options, on_conflict=on_conflict)

    def _raw_ids(self, raw: str | list[int]) -> list[int]:
        if isinstance(raw, str):
            raw = self.template.encode_raw(raw, adds_special_tokens=True)
        return self.check_token_ids(raw, "messages")
