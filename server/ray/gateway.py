"""The one URL in front of the replicas. Ray's proxy routes without reading bodies, so this reads them for it."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from server.access import check_access
from server.errors import ApiError
from server.gate import error_response
from server.ray.affinity import affinity
from server.settings import ApiSettings

_HEALTH_TIMEOUT_S = 10
_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "query_string", "headers")


class Gateway:
    def __init__(self, replicas: Any, settings: ApiSettings) -> None:
        self._replicas = replicas.options(stream=True)
        self._settings = settings

    async def __call__(self, request: Request) -> Response:
        try:
            return await self._forward(request, await self._read(request) if request.method == "POST" else b"")
        except (RayError, BackPressureError, TimeoutError):
            error = ApiError(503, "No replica could take the request. Try again soon.", code="server_is_overloaded")
            return error_response(request.scope["path"], error)
        except ApiError as error:
            return error_response(request.scope["path"], error)

    async def _read(self, request: Request) -> bytes:
        """The replica checks access too. This only keeps strangers' bodies out of memory."""
        check_access(request.headers, self._settings)
        body, limits = bytearray(), self._settings.limits
        async with asyncio.timeout(limits.client_timeout):
            async for chunk in request.stream():
                body += chunk
                limits.check_size(len(body))
        return bytes(body)

    async def _forward(self, request: Request, body: bytes) -> Response:
        scope = {key: request.scope[key] for key in _SCOPE_KEYS}
        messages = self._replicas.exchange.remote(scope, body, affinity=affinity(body))
        try:
            async with asyncio.timeout(_HEALTH_TIMEOUT_S if scope["path"] == "/health" else None):
                start = await anext(messages)
        except BaseException:
            messages.cancel()
            raise

        async def chunks() -> AsyncGenerator[bytes]:
            try:
                async for message in messages:
                    yield message.get("body", b"")
            finally:
                messages.cancel()

        response = StreamingResponse(chunks(), start["status"])
        response.raw_headers = start["headers"]
        return response
