"""OpenAI's routes."""

from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from server.config.settings import ApiSettings
from server.http.body import off_loop_if_large, read_body, takes
from server.protocols.common.request_reader import RequestReader
from server.protocols.common.respond import respond
from server.protocols.openai.chat_request import ChatRequest
from server.protocols.openai.chat_translate import translate_chat
from server.protocols.openai.completions import CompletionRequest, translate_completion
from server.protocols.openai.responses_routes import add_responses_routes
from server.protocols.openai.responses_store import ResponseStore
from server.service.turns import TurnService


def openai_routes(service: TurnService, settings: ApiSettings, store: ResponseStore) -> APIRouter:
    router = APIRouter(prefix="/v1")
    reader, started = RequestReader(settings.limits), datetime.now(UTC).replace(microsecond=0)

    def describe(name: str) -> dict[str, Any]:
        """With OpenAI's fields, vLLM's and Anthropic's, as the clients of all three read this route."""
        max_length = service.preparer.max_length
        return {
            "id": name,
            "object": "model",
            "created": int(started.timestamp()),
            "owned_by": "tooljig",
            "max_model_len": max_length,
            "type": "model",
            "display_name": name,
            "created_at": started.isoformat(),
            "lifecycle": "active",
            "max_input_tokens": max_length,
            "max_tokens": max_length,
        }

    @router.get("/models")
    async def list_models() -> Response:
        names = settings.model_names
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return JSONResponse({"object": "list", "data": [describe(name) for name in names], **page})

    @router.get("/models/{name:path}")
    async def get_model(name: str) -> Response:
        return JSONResponse(describe(settings.resolve_model(name))) if name else await list_models()

    @router.post("/chat/completions", openapi_extra=takes(ChatRequest))
    @router.post("/chat/completions/", include_in_schema=False)
    async def complete_chat(request: Request) -> Response:
        body, num_bytes = await reader.read(request, ChatRequest)
        return await respond(request, service, await off_loop_if_large(num_bytes, translate_chat, body, settings))

    @router.post("/completions", openapi_extra=takes(CompletionRequest))
    async def complete_text(request: Request) -> Response:
        body = await read_body(request, CompletionRequest, settings.limits)
        return await respond(request, service, translate_completion(body, settings))

    add_responses_routes(router, service, settings, store)
    return router
