"""OpenAI's error bodies."""

import logging
from typing import Any

from fastapi.responses import JSONResponse

from chat_templates.request import RequestError
from decoding.constraints.constraint import GrammarError
from decoding.model.sampler import SamplingError
from server.errors import ApiError

logger = logging.getLogger(__name__)


def as_api_error(error: Exception, answer_param: str = "response_format") -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestError(index=None):
            params = {"answer": answer_param, "template_options": "chat_template_kwargs"}
            return ApiError(400, str(error), params.get(error.subject, error.subject), error.code)
        case RequestError():
            return ApiError(400, str(error), f"tools[{error.index}].function.parameters", error.code)
        case GrammarError():  # not a 5xx: clients would retry what fails the same way each time
            return ApiError(400, f"The constraint cannot be enforced: {error}")
        case SamplingError():
            return ApiError(500, f"Generation failed: {error}.")
    logger.error("A request failed", exc_info=error)
    return ApiError(500, f"The server failed with {type(error).__name__}. Its log has the details.")


def error_body(error: ApiError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def error_response(error: Exception) -> JSONResponse:
    api_error = as_api_error(error)
    return JSONResponse(error_body(api_error), api_error.status)
