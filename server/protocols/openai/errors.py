"""OpenAI's error bodies."""

from typing import Any

from server.http.errors import ApiError
from server.protocols.common.reports import conflicts_behind, conflicts_field

_TYPES = {429: "rate_limit_error"}


def error_body(error: ApiError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else _TYPES.get(error.status, "invalid_request_error")
    fields = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return {"error": fields | conflicts_field(conflicts_behind(error))}
