"""POST /tokenize and /detokenize, in vLLM's shapes."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field, model_validator

from server.config.settings import ApiSettings
from server.http.body import read_body, takes
from server.http.error_mapping import api_errors
from server.http.request_log import request_log_of
from server.protocols.common.fields import RequestModel
from server.protocols.openai.chat_request import ChatMessage, ChatRequest
from server.protocols.openai.chat_translate import CHAT_PARAMS, chat_catalog, turn_request
from server.service.turns import TurnService


class TokenizeRequest(ChatRequest):
    messages: list[ChatMessage] = Field([])
    prompt: str | None = None
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _has_one_input(self) -> "TokenizeRequest":
        if bool(self.messages) == (self.prompt is not None):
            raise ValueError("give either 'prompt' or 'messages'")
        return self


class DetokenizeRequest(RequestModel):
    tokens: list[int] = Field(max_length=2**20)


def token_routes(service: TurnService, settings: ApiSettings) -> APIRouter:
    router, preparer = APIRouter(), service.preparer

    def encode(body: TokenizeRequest, cache_scope: str) -> list[int]:
        if body.prompt is None:
            return preparer.render(turn_request(body, chat_catalog(body)), cache_scope).token_ids
        return preparer.template.encode_raw(body.prompt, body.add_special_tokens)

    def decode(body: DetokenizeRequest) -> str:
        return preparer.template.decode_raw(preparer.check_token_ids(body.tokens, "messages"))

    @router.post("/tokenize", openapi_extra=takes(TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        body = await read_body(request, TokenizeRequest, settings.limits)
        with api_errors(CHAT_PARAMS if body.messages else {"messages": "prompt"}):
            token_ids = await preparer.off_loop(encode, body, request_log_of(request).cache_scope)
        return JSONResponse({"count": len(token_ids), "max_model_len": preparer.max_length, "tokens": token_ids})

    @router.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        body = await read_body(request, DetokenizeRequest, settings.limits)
        with api_errors({"messages": "tokens"}):
            return JSONResponse({"prompt": await preparer.off_loop(decode, body)})

    return router
