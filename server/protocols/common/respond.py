"""Runs a request and sends its reply, whole or as server-sent events, in any protocol."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, NamedTuple

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from sse_starlette import EventSourceResponse, ServerSentEvent

from chat_templates.events import Event, TurnEnd, joined
from chat_templates.request import TurnRequest
from server.http.disconnect import unless_disconnected
from server.http.error_mapping import Params, as_api_error
from server.http.errors import ApiError
from server.http.request_log import RequestLog, request_log_of
from server.protocols.common.reports import conflict_log_facts, conflicts_behind
from server.service.prepare import GenerationSettings, PreparedTurn
from server.service.turns import TurnService

Json = dict[str, Any]

_KEEP_ALIVE_S = 15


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
    def whole(self, frames: list[Json]) -> Json: ...


class TranslatedRequest(NamedTuple):
    """What a protocol makes of a request's body."""

    request: TurnRequest
    generation: GenerationSettings
    is_streamed: bool
    params: Params
    new_reply: Callable[[PreparedTurn], ReplyWriter]


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


async def respond(request: Request, service: TurnService, translated: TranslatedRequest) -> Response:
    request_log = request_log_of(request)
    try:
        turn = await service.preparer.prepare(translated.request, translated.generation, request_log.cache_scope)
        reply = translated.new_reply(turn)
        steps = _steps(service, turn, reply, request_log)
        if not translated.is_streamed:
            return await unless_disconnected(request, _whole(steps, reply))
    except Exception as error:
        raise _logged(error, translated.params, request_log) from error
    return EventSourceResponse(
        _stream(steps, reply, translated.params, request_log),
        ping=_KEEP_ALIVE_S,
        ping_message_factory=lambda: _event(reply.keep_alive(), reply),
        send_timeout=service.preparer.limits.client_timeout,
    )


async def _steps(
    service: TurnService, turn: PreparedTurn, reply: ReplyWriter, request_log: RequestLog
) -> AsyncGenerator[list[Json]]:
    request_log.facts["prompt_tokens"] = turn.num_prompt_tokens
    ends: list[TurnEnd] = []
    yield reply.begin()
    async with aclosing(service.run(turn)) as steps:
        async for index, events in steps:
            if isinstance(end := events[-1], TurnEnd):
                ends.append(end)
                request_log.facts |= _log_facts(turn, ends)
            yield reply.take(index, joined(events))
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
        return JSONResponse(reply.whole([frame async for frames in steps for frame in frames]))


async def _stream(
    steps: AsyncGenerator[list[Json]], reply: ReplyWriter, params: Params, request_log: RequestLog
) -> AsyncGenerator[bytes]:
    try:
        async with aclosing(steps):
            async for frames in steps:
                if frames:  # a step's frames go out in one write
                    yield b"".join(_event(frame, reply).encode() for frame in frames)
    except Exception as error:
        yield _event(reply.fail(_logged(error, params, request_log)), reply).encode()
    if not reply.names_events:
        yield b"data: [DONE]\n\n"


def _event(frame: Json, reply: ReplyWriter) -> ServerSentEvent:
    # json.dumps escapes all but ASCII, so no client can mistake U+2028 in a reply for the end of a line.
    return ServerSentEvent(json.dumps(frame), event=frame["type"] if reply.names_events else None, sep="\n")


def _logged(cause: Exception, params: Params, request_log: RequestLog) -> ApiError:
    error = as_api_error(cause, params)
    error.__cause__ = cause
    request_log.facts |= {"error": error.code or error.status, **conflict_log_facts(conflicts_behind(error))}
    return error
