"""The routes under /v1."""

import json
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from sse_starlette import EventSourceResponse, ServerSentEvent

from chat_templates.request import RequestError
from server.body import read_body
from server.disconnect import unless_disconnected
from server.openai import chat_translate
from server.openai.chat_reply import ChatReply, delta
from server.openai.chat_request import ChatRequest
from server.openai.errors import as_api_error, error_body
from server.service import PreparedTurn, TurnService
from server.settings import ApiSettings

_KEEP_ALIVE_S = 15


def openai_routes(service: TurnService, settings: ApiSettings) -> APIRouter:
    router = APIRouter(prefix="/v1")
    started = int(time.time())

    def describe(name: str) -> dict[str, Any]:
        about = {"id": name, "object": "model", "created": started, "owned_by": "tooljig"}
        return about | {"max_model_len": service.max_length}

    @router.get("/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [describe(name) for name in settings.model_names]})

    @router.get("/models/{name:path}")
    async def get_model(name: str) -> Response:
        return JSONResponse(describe(settings.resolve_model(name))) if name else await list_models()

    @router.post("/chat/completions")
    @router.post("/chat/completions/", include_in_schema=False)
    async def complete_chat(request: Request) -> Response:
        body = await read_body(request, ChatRequest)
        model_name = settings.resolve_model(body.model)
        turn_request = chat_translate.turn_request(body, settings.eager_tool_arguments)
        try:
            turn = await service.prepare(turn_request, chat_translate.generation(body))
        except RequestError as error:
            raise as_api_error(error, answer_param=chat_translate.find_answer(body)[0]) from None
        reply = ChatReply(body, model_name, len(turn.prompt.token_ids))
        if not body.stream:
            return await unless_disconnected(request, respond_whole(turn, reply))
        # An empty chunk and not a comment: comments crash some clients, and do not reset others' timeouts.
        keep_alive = ServerSentEvent(json.dumps(reply.chunk(delta(0, {}))), sep="\n")
        frames = stream_frames(turn, reply, body.stream_options.include_usage)
        return EventSourceResponse(frames, sep="\n", ping=_KEEP_ALIVE_S, ping_message_factory=lambda: keep_alive)

    async def respond_whole(turn: PreparedTurn, reply: ChatReply) -> Response:
        async with aclosing(service.run(turn)) as steps:
            return JSONResponse(reply.whole([entry async for step in steps for entry in reply.deltas(*step)]))

    async def stream_frames(turn: PreparedTurn, reply: ChatReply, includes_usage: bool) -> AsyncIterator[str]:
        # json.dumps escapes all but ASCII, so no client can mistake U+2028 in a reply for the end of a line.
        for entry in reply.opening_deltas():
            yield json.dumps(reply.chunk(entry))
        try:
            async with aclosing(service.run(turn)) as steps:
                async for step in steps:
                    for entry in reply.deltas(*step):
                        yield json.dumps(reply.chunk(entry))
            if includes_usage:
                yield json.dumps(reply.usage_chunk())
        except Exception as error:
            yield json.dumps(error_body(as_api_error(error)))
        yield "[DONE]"

    return router
