"""The ASGI application."""

import secrets

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.access import check_access
from server.errors import ApiError
from server.openai.errors import error_response
from server.openai.routes import openai_routes
from server.service import TurnService
from server.settings import ApiSettings


def create_app(service: TurnService, settings: ApiSettings) -> FastAPI:
    app = FastAPI(title="tooljig", openapi_url=None, redirect_slashes=False)
    app.add_middleware(_Gate, settings=settings)
    app.include_router(openai_routes(service, settings))

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']}. The API's base URL ends in /v1."
        return error_response(ApiError(error.status_code, message))

    @app.get("/health")
    async def health() -> Response:
        if service.engine.failure is not None:
            raise ApiError(503, "The engine has stopped.")
        return JSONResponse({"status": "ok"})

    return app


class _Gate:
    """Around every route: the access check, a request id, and an error body for whatever is raised."""

    def __init__(self, app: ASGIApp, settings: ApiSettings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False

        async def send_with_id(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started = True
                MutableHeaders(scope=message)["x-request-id"] = f"req_{secrets.token_hex(12)}"
            await send(message)

        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        try:
            if scope["path"] != "/health":
                check_access(Headers(scope=scope), self._settings)
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            pass
        except Exception as error:
            if has_started:
                raise
            await error_response(error)(scope, receive, send_with_id)
