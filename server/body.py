"""Reads a request's JSON body into a pydantic model, with errors that name the field."""

from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from server.errors import ApiError

MAX_BODY_BYTES = 16 * 2**20

Model = TypeVar("Model", bound=BaseModel)


class Wire(BaseModel):
    """Null counts as absent and unknown keys are ignored, as clients send both."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


async def read_body(request: Request, model: type[Model]) -> Model:
    """Whatever the Content-Type says: curl's default is not JSON."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(413, f"The request body is larger than {MAX_BODY_BYTES // 2**20} MiB.")
    try:
        data = from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The request body is not valid JSON: {error}.") from None
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"]).lstrip(".")
        cause = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        message = f"Invalid '{path or 'body'}': {cause.removeprefix('Value error, ')}."
        raise ApiError(400, message, path or None) from None
