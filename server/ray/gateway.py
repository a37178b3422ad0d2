"""The one URL in front of the replicas. Ray's proxy routes without reading bodies, so this reads them for it."""

import asyncio
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from server.config.settings import ApiSettings
from server.http.errors import ApiError
from server.http.middleware import with_middleware
from server.playground import STATIC_FILES
from server.protocols.errors import error_response
from server.ray.affinity import affinity

_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "query_string", "headers")


class _Delegated(Response):
    """Ray runs a response as an ASGI application, and this one hands over to another."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


class Gateway:
    def __init__(self, replicas: Any, settings: ApiSettings) -> None:
        self._replicas = replicas.options(stream=True)
        # Each replica runs the middleware too. Here it refuses a wrong key or too much load before a body is read.
        self._app = with_middleware(self._forward, settings, error_response, STATIC_FILES)

    async def __call__(self, request: Request) -> Response:
        if request.scope["path"] != "/health":
            return _Delegated(self._app)
        # Ask Ray's controller and not a replica, where the request could wait in a full queue.
        status = await asyncio.to_thread(serve.status)
        replicas = status.applications[serve.get_replica_context().app_name].deployments["Replica"]
        if not replicas.replica_states.get("RUNNING"):
            return error_response("/health", ApiError(503, "No replica is running."))
        return JSONResponse({"status": "ok"})

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await Request(scope, receive).body() if scope["method"] == "POST" else b""
        key = await asyncio.to_thread(affinity, body, scope["path"])
        messages = self._replicas.exchange.remote({name: scope[name] for name in _SCOPE_KEYS}, body, affinity=key)
        is_streaming = False
        try:
            async for message in messages:
                is_streaming |= "event-stream" in Headers(raw=message.get("headers", [])).get("content-type", "")
                await send(message)
        except (RayError, BackPressureError):
            error = ApiError(503, "No replica could serve the request. Try again soon.", code="server_is_overloaded")
            if not is_streaming:
                raise error from None
            frame = b"event: error\ndata: %b\n\n" % bytes(error_response(scope["path"], error).body)
            await send({"type": "http.response.body", "body": frame})
        finally:
            messages.cancel()
