"""Reads a request's JSON body into a pydantic model, with errors that name the field."""

import asyncio
import re
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from server.config.limits import Limits
from server.http.errors import ApiError

# A larger body is parsed and translated on a thread, so that it does not hold up the streams.
_MAX_INLINE_BYTES = 2**17
_LONE_SURROGATE = re.compile(r"\\u(?i:d[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]..\\u)d[c-f][0-9a-f]{2})")

Model = TypeVar("Model", bound=BaseModel)
Result = TypeVar("Result")


async def read_body(request: Request, model: type[Model], limits: Limits) -> Model:
    """Whatever the Content-Type says: curl's default is not JSON."""
    body = b"".join([chunk async for chunk in request.stream()])
    return await off_loop_if_large(len(body), parse_body, body, model, limits)


async def off_loop_if_large(num_bytes: int, work: Callable[..., Result], *arguments: Any) -> Result:
    return await asyncio.to_thread(work, *arguments) if num_bytes > _MAX_INLINE_BYTES else work(*arguments)


def takes(model: type[BaseModel]) -> dict[str, Any]:
    """A route's `openapi_extra`, for a body that `read_body` reads."""
    schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def with_body_schemas(spec: dict[str, Any]) -> dict[str, Any]:
    """Moves the definitions in those bodies to where their references point."""
    schemas = spec.setdefault("components", {}).setdefault("schemas", {})
    for operations in spec["paths"].values():
        if body := operations.get("post", {}).get("requestBody"):
            schemas |= body["content"]["application/json"]["schema"].pop("$defs", {})
    return spec


def without_lone_surrogates(text: str) -> str:
    """JavaScript writes a lone surrogate when it truncates a string, such as a tool's output, within an emoji."""
    # Escaped backslashes are hidden from the regex behind U+D800, which decoded UTF-8 cannot contain.
    return _LONE_SURROGATE.sub("\ufffd", text.replace("\\\\", "\ud800")).replace("\ud800", "\\\\")


def _decode(body: bytes) -> Any:
    try:
        return from_json(body, allow_inf_nan=False)
    except ValueError:  # only the rare body with a byte order mark or a lone surrogate pays for the repair
        return from_json(without_lone_surrogates(body.decode("utf-8-sig")), allow_inf_nan=False)


def parse_body(body: bytes, model: type[Model], limits: Limits) -> Model:
    try:
        data = _decode(body)
    except ValueError as error:
        raise ApiError(400, f"The request body is not valid JSON: {error}.") from None
    limits.check_body(data)
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"]).lstrip(".")
        cause = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        message = f"Invalid '{path or 'body'}': {cause.removeprefix('Value error, ')}."
        raise ApiError(400, message, path or None, log_message=f"Invalid field ({first['type']})") from None
