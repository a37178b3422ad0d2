"""Runs a request and sends its reply, whole or as server-sent events, in any protocol."""

import secrets
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import NamedTuple

from fastapi import Request, Response

from chat_templates.events import Event, TurnEnd, joined
from chat_templates.request import ContextOverflowError, TurnRequest
from server.http.disconnect import unless_disconnected
from server.http.error_mapping import Params, as_api_error
from server.http.errors import ApiError
from server.http.request_log import RequestLog, request_log_of
from server.protocols.common.encoding import Json, json_response, sse_frames
from server.protocols.common.event_stream import EventStream
from server.protocols.common.reports import conflict_log_facts, conflicts_behind
from server.protocols.common.truncation import truncated
from server.service.prepare import GenerationSettings, PreparedTurn
from server.service.turns import TurnService

# A whole reply need not keep its steps apart, and translating this many events at once is cheaper.
_EVENTS_PER_BATCH = 256


class ReplyWriter(ABC):
    """Translates turn events into a protocol's frames. A whole reply is those same frames, added up."""

    names_events = False  # each frame's type also goes on an `event:` line, and no [DONE] follows the last

    @abstractmethod
    def begin(self) -> list[Json]: ...

    @abstractmethod
    def take(self, index: int, events: list[Event]) -> list[Json]:
        """The frames for one step of one choice."""

    @abstractmethod
    def end(self) -> list[Json]: ...

    @abstractmethod
    def fail(self, error: ApiError) -> Json: ...

    @abstractmethod
    def keep_alive(self) -> Json:
        """A frame, not an SSE comment: comments crash some clients, and do not reset others' timeouts."""

    @abstractmethod
    def whole(self, frames: list[Json]) -> object: ...


class TranslatedRequest(NamedTuple):
    """What a protocol makes of a request's body."""

    request: TurnRequest
    generation: GenerationSettings
    is_streamed: bool
    params: Params
    new_reply: Callable[[PreparedTurn], ReplyWriter]
    may_truncate: bool = False  # drop the oldest messages if the prompt overflows the context


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


async def respond(request: Request, service: TurnService, translated: TranslatedRequest) -> Response:
    request_log = request_log_of(request)
    try:
        turn = await _prepare(service, translated, request_log.cache_scope)
        reply = translated.new_reply(turn)
        has_scores = turn.jobs[0].sampling.num_top_logprobs is not None  # they belong to their step's text
        min_events = 1 if translated.is_streamed or has_scores else _EVENTS_PER_BATCH
        steps = _steps(service, turn, reply, request_log, min_events)
        if not translated.is_streamed:
            return await unless_disconnected(request, _whole(steps, reply))
    except Exception as error:
        raise _logged(error, translated.params, request_log) from error
    return EventStream(
        _stream(steps, reply, translated.params, request_log),
        lambda: sse_frames([reply.keep_alive()], reply.names_events),
        service.preparer.limits.client_timeout,
    )


async def _prepare(service: TurnService, translated: TranslatedRequest, cache_scope: str) -> PreparedTurn:
    request = translated.request
    while True:
        try:
            return await service.preparer.prepare(request, translated.generation, cache_scope)
        except ContextOverflowError as overflow:
            messages = truncated(request.messages, overflow) if translated.may_truncate else request.messages
            if len(messages) == len(request.messages):
                raise
            request = replace(request, messages=messages)


async def _steps(
    service: TurnService, turn: PreparedTurn, reply: ReplyWriter, request_log: RequestLog, min_events: int
) -> AsyncGenerator[list[Json]]:
    request_log.facts["prompt_tokens"] = turn.num_prompt_tokens
    ends: list[TurnEnd] = []
    batches: defaultdict[int, list[Event]] = defaultdict(list)
    yield reply.begin()
    async with aclosing(service.run(turn)) as steps:
        async for index, events in steps:
            batches[index] += events
            if isinstance(end := events[-1], TurnEnd):
                ends.append(end)
                request_log.facts |= _log_facts(turn, ends)
            elif len(batches[index]) < min_events:
                continue
            batch = batches.pop(index)
            yield reply.take(index, batch if len(batch) == 1 else joined(batch))
    yield reply.end()


def _log_facts(turn: PreparedTurn, ends: list[TurnEnd]) -> dict[str, int | str]:
    return {
        "prompt_tokens": turn.num_prompt_tokens + sum(end.num_added_prompt_tokens for end in ends),
        "cached_tokens": ends[-1].num_cached_tokens,
        "reply_tokens": sum(end.num_tokens for end in ends),
        "end": ends[-1].reason,
        **conflict_log_facts([conflict for end in ends for conflict in end.conflicts]),
    }


async def _whole(steps: AsyncGenerator[list[Json]], reply: ReplyWriter) -> Response:
    async with aclosing(steps):
        return json_response(reply.whole([frame async for frames in steps for frame in frames]))


async def _stream(
    steps: AsyncGenerator[list[Json]], reply: ReplyWriter, params: Params, request_log: RequestLog
) -> AsyncGenerator[bytes]:
    try:
        async with aclosing(steps):
            async for frames in steps:
                if frames:  # a step's frames go out in one write
                    yield sse_frames(frames, reply.names_events)
    except Exception as error:
        yield sse_frames([reply.fail(_logged(error, params, request_log))], reply.names_events)
    if not reply.names_events:
        yield b"data: [DONE]\n\n"


def _logged(cause: Exception, params: Params, request_log: RequestLog) -> ApiError:
    error = as_api_error(cause, params)
    error.__cause__ = cause
    request_log.note_error(error)
    request_log.facts |= conflict_log_facts(conflicts_behind(error))
    return error
