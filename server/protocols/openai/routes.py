"""OpenAI's routes."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from server.config.settings import ApiSettings
from server.http.body import read_body, takes
from server.protocols.common.respond import respond
from server.protocols.openai.chat_request import ChatRequest
from server.protocols.openai.chat_translate import translate_chat
from server.protocols.openai.completions import CompletionRequest, translate_completion
from server.protocols.openai.responses_request import ResponsesRequest
from server.protocols.openai.responses_translate import translate_responses
from server.service.turns import TurnService


def openai_routes(service: TurnService, settings: ApiSettings) -> APIRouter:
    router = APIRouter(prefix="/v1")
    started = int(time.time())

    def describe(name: str) -> dict[str, Any]:
        about = {"id": name, "object": "model", "created": started, "owned_by": "tooljig"}
        return about | {"max_model_len": service.preparer.max_length}

    @router.get("/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [describe(name) for name in settings.model_names]})

    @router.get("/models/{name:path}")
    async def get_model(name: str) -> Response:
        return JSONResponse(describe(settings.resolve_model(name))) if name else await list_models()

    @router.post("/chat/completions", openapi_extra=takes(ChatRequest))
    @router.post("/chat/completions/", include_in_schema=False)
    async def complete_chat(request: Request) -> Response:
        body = await read_body(request, ChatRequest, settings.limits)
        return await respond(request, service, translate_chat(body, settings))

    @router.post("/responses", openapi_extra=takes(ResponsesRequest))
    async def create_response(request: Request) -> Response:
        body = await read_body(request, ResponsesRequest, settings.limits)
        return await respond(request, service, translate_responses(body, settings))

    @router.post("/completions", openapi_extra=takes(CompletionRequest))
    async def complete_text(request: Request) -> Response:
        body = await read_body(request, CompletionRequest, settings.limits)
        return await respond(request, service, translate_completion(body, settings))

    return router
