"""Anthropic's routes."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from server.anthropic.messages_request import MessagesRequest
from server.anthropic.messages_translate import messages_order
from server.body import read_body, takes
from server.failures import api_errors
from server.responding import respond
from server.service import TurnService
from server.settings import ApiSettings


def anthropic_routes(service: TurnService, settings: ApiSettings) -> APIRouter:
    router, preparer = APIRouter(prefix="/v1/messages"), service.preparer

    @router.post("", openapi_extra=takes(MessagesRequest))
    async def create_message(request: Request) -> Response:
        body = await read_body(request, MessagesRequest, settings.limits)
        return await respond(request, service, messages_order(body, settings))

    @router.post("/count_tokens", openapi_extra=takes(MessagesRequest))
    async def count_tokens(request: Request) -> Response:
        order = messages_order(await read_body(request, MessagesRequest, settings.limits), settings)
        with api_errors(order.params):
            prompt = await preparer.off_loop(preparer.template.render, order.request)
        return JSONResponse({"input_tokens": len(prompt.token_ids)})

    return router
