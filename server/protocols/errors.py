"""Answers an error in the shape of the protocol that its path belongs to."""

from fastapi import Response

from server.http.error_mapping import as_api_error
from server.protocols.anthropic import errors as anthropic_errors
from server.protocols.common.encoding import json_response
from server.protocols.openai import errors as openai_errors

_ERROR_HEADERS = {429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}, 408: {"x-should-retry": "false"}}


def error_response(path: str, error: Exception) -> Response:
    api_error = as_api_error(error)
    protocol = anthropic_errors if path.startswith("/v1/messages") else openai_errors
    return json_response(protocol.error_body(api_error), api_error.status, _ERROR_HEADERS.get(api_error.status))
