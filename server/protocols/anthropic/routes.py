"""Anthropic's routes."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from server.config.settings import ApiSettings
from server.http.body import off_loop_if_large, takes
from server.http.error_mapping import api_errors
from server.http.request_log import request_log_of
from server.protocols.anthropic.messages_request import MessagesRequest
from server.protocols.anthropic.messages_translate import translate_messages
from server.protocols.common.request_reader import RequestReader
from server.protocols.common.respond import TranslatedRequest, respond
from server.service.turns import TurnService


def anthropic_routes(service: TurnService, settings: ApiSettings) -> APIRouter:
    router, preparer = APIRouter(prefix="/v1/messages"), service.preparer
    reader = RequestReader(settings.limits)

    async def translate(request: Request) -> TranslatedRequest:
        body, num_bytes = await reader.read(request, MessagesRequest)
        return await off_loop_if_large(num_bytes, translate_messages, body, settings)

    @router.post("", openapi_extra=takes(MessagesRequest))
    async def create_message(request: Request) -> Response:
        return await respond(request, service, await translate(request))

    @router.post("/count_tokens", openapi_extra=takes(MessagesRequest))
    async def count_tokens(request: Request) -> Response:
        translated = await translate(request)
        with api_errors(translated.params):
            prompt = await preparer.off_loop(preparer.render, translated.request, request_log_of(request).cache_scope)
        return JSONResponse({"input_tokens": len(prompt.token_ids)})

    return router
