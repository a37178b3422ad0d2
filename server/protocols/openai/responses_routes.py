"""The routes under /v1/responses."""

from typing import Literal

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import Field

from server.config.settings import ApiSettings
from server.http.body import off_loop_if_large, parse_body, takes
from server.http.errors import ApiError
from server.http.request_log import request_log_of
from server.protocols.common.encoding import Json, json_response
from server.protocols.common.fields import RequestModel
from server.protocols.common.request_reader import RequestReader
from server.protocols.common.respond import respond
from server.protocols.openai.responses_request import ResponsesRequest
from server.protocols.openai.responses_state import WHY_NOT_FOUND, ResponseSaver, whole_input
from server.protocols.openai.responses_store import Item, ResponseStore
from server.protocols.openai.responses_translate import translate_responses
from server.service.turns import TurnService


class PageQuery(RequestModel):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


def add_responses_routes(router: APIRouter, service: TurnService, settings: ApiSettings, store: ResponseStore) -> None:
    limits = settings.limits
    reader = RequestReader(limits)

    @router.post("/responses", openapi_extra=takes(ResponsesRequest))
    async def create_response(request: Request) -> Response:
        body, num_bytes = await reader.read(request, ResponsesRequest)
        cache_scope = request_log_of(request).cache_scope
        items, num_added_bytes = await whole_input(body, store, cache_scope, limits)
        is_stored = body.store and limits.max_stored_bytes > 0
        saver = ResponseSaver(store, cache_scope, settings.replica_id, items, is_stored)
        translated = await off_loop_if_large(
            num_bytes + num_added_bytes, translate_responses, body, items, saver, settings
        )
        return await respond(request, service, translated)

    @router.get("/responses/{response_id}")
    async def get_response(request: Request, response_id: str) -> Response:
        if request.query_params.get("stream", "false").lower() != "false":
            raise ApiError(400, "A stored response cannot be streamed again.", "stream")
        if (json := store.get_json(request_log_of(request).cache_scope, response_id)) is None:
            raise _not_found(response_id)
        return json_response(msgspec.Raw(json))

    @router.delete("/responses/{response_id}")
    async def delete_response(request: Request, response_id: str) -> Response:
        if not store.delete(request_log_of(request).cache_scope, response_id):
            raise _not_found(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    @router.get("/responses/{response_id}/input_items")
    async def list_input_items(request: Request, response_id: str) -> Response:
        query = parse_body(msgspec.json.encode(dict(request.query_params)), PageQuery, limits)
        if (items := store.get_conversation(request_log_of(request).cache_scope, response_id, False)) is None:
            raise _not_found(response_id)
        return json_response(_page(items, query))


def _not_found(response_id: str) -> ApiError:
    return ApiError(404, f"Response with id '{response_id[:100]}' not found. {WHY_NOT_FOUND}")


def _page(items: list[Item], query: PageQuery) -> Json:
    # Each id once, or a client that pages by `after` could go round in circles.
    by_id = {item.id: item for item in (items if query.order == "asc" else items[::-1])}
    ids = list(by_id)
    if query.after is not None and query.after not in by_id:
        raise ApiError(400, "'after' is not the id of one of this response's input items.", "after")
    start = 0 if query.after is None else ids.index(query.after) + 1
    shown = ids[start : start + query.limit]
    return {
        "object": "list",
        "data": [_listed(by_id[item_id]) for item_id in shown],
        "first_id": shown[0] if shown else None,
        "last_id": shown[-1] if shown else None,
        "has_more": start + query.limit < len(ids),
    }


def _listed(item: Item) -> Json:
    """In full, where a request may use a short form."""
    sent = {key: value for key, value in msgspec.json.decode(item.json).items() if value is not None}
    listed = {"type": "message", "status": "completed"} | sent | {"id": item.id}
    if listed["type"] == "message" and isinstance(text := listed.get("content"), str):
        is_output = listed["role"] == "assistant"
        part = {"type": "output_text", "annotations": []} if is_output else {"type": "input_text"}
        listed["content"] = [part | {"text": text}]
    return listed
