"""A request's use of stored responses: resolving what it refers to, and saving its own."""

import re
from dataclasses import dataclass

import msgspec

from server.config.limits import Limits
from server.http.body import off_loop_if_large, parse_body
from server.http.errors import ApiError
from server.protocols.common.encoding import Json
from server.protocols.common.respond import new_id
from server.protocols.openai.responses_request import InputItem, ResponsesInput, ResponsesRequest
from server.protocols.openai.responses_store import Item, ResponseStore

WHY_NOT_FOUND = "It was not stored, was deleted, or was lost to a restart or to newer ones (--max-stored-bytes)."
_STORED_ID = re.compile(r"[a-z]+_[0-9a-f]{24}(\w{1,64})")


def replica_of(stored_id: str) -> str:
    """The Ray replica that holds a response or an item, if its id names one."""
    found = _STORED_ID.fullmatch(stored_id)
    return found[1] if found else ""


async def whole_input(
    body: ResponsesRequest, store: ResponseStore, cache_scope: str, limits: Limits
) -> tuple[list[InputItem], int]:
    """The previous response's conversation and then the body's items, with each reference replaced by its item.

    Also returns how many bytes had to be parsed for that.
    """
    referred_ids = [item.id for item in body.input if item.type == "item_reference"]
    if not body.previous_response_id and not referred_ids:
        return body.input, 0
    pieces: list[bytes] = []
    if body.previous_response_id:
        if (previous := store.get_conversation(cache_scope, body.previous_response_id, True)) is None:
            message = f"Previous response with id '{body.previous_response_id[:100]}' not found. {WHY_NOT_FOUND}"
            raise ApiError(400, message, "previous_response_id", "previous_response_not_found")
        pieces += [item.json for item in previous]
    referred = store.get_items(cache_scope, referred_ids)
    for index, item in enumerate(body.input):
        piece = referred[item.id] if item.type == "item_reference" else msgspec.json.encode(item.as_sent)
        if piece is None:
            raise ApiError(404, f"Item with id '{item.id[:100]}' not found. {WHY_NOT_FOUND}", f"input[{index}].id")
        pieces.append(piece)
    # The limits of a body apply, as if the client had sent it all.
    if (num_bytes := sum(map(len, pieces))) > limits.max_body_bytes:
        message = f"With its stored items, the input is larger than {limits.max_body_bytes} bytes (--max-body-bytes)."
        raise ApiError(413, message, "input")
    whole = b'{"input":[%b]}' % b",".join(pieces)
    return (await off_loop_if_large(num_bytes, parse_body, whole, ResponsesInput, limits)).input, num_bytes


@dataclass(frozen=True)
class ResponseSaver:
    """Saves the response to one request."""

    store: ResponseStore
    cache_scope: str
    replica_id: str
    input_items: list[InputItem]
    is_on: bool

    def new_id(self, prefix: str) -> str:
        """For something that a later request may refer to."""
        return new_id(prefix) + self.replica_id

    def save(self, response: Json) -> msgspec.Raw:
        """Returns the response as JSON, in which `store` tells whether it was saved."""
        json = _encoded(response)
        if self.is_on:
            inputs = [Item(item.id or self.new_id("item"), _encoded(item.as_sent)) for item in self.input_items]
            outputs = [Item(item["id"], _encoded(_without_logprobs(item))) for item in response["output"]]
            if not self.store.put(self.cache_scope, response["id"], json, inputs, outputs):
                json = _encoded(response | {"store": False})
        return msgspec.Raw(json)


def _encoded(value: Json) -> bytes:
    """Copied, as msgspec's result keeps up to half as much again in reserve, which the store would not count."""
    return bytes(memoryview(msgspec.json.encode(value)))


def _without_logprobs(item: Json) -> Json:
    """Every later turn would parse them again."""
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}
