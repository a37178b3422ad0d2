"""Anthropic's error bodies."""

from typing import Any

from chat_templates.request import ContextOverflowError
from server.http.errors import ApiError
from server.protocols.common.reports import conflicts_behind, conflicts_field

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> dict[str, Any]:
    message = error.message
    if isinstance(cause := error.__cause__, ContextOverflowError):  # clients look for these words
        message = f"prompt is too long: {cause.num_tokens} tokens > {cause.max_tokens - 1} maximum"
    elif error.param and error.param not in message:
        message = f"{error.param}: {message}"
    fields = {"type": _TYPES.get(error.status, "invalid_request_error"), "message": message}
    return {"type": "error", "error": fields | conflicts_field(conflicts_behind(error))}
