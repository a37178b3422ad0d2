"""The ASGI application."""

import asyncio
import inspect
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from server.config.settings import ApiSettings
from server.http.body import with_body_schemas
from server.http.errors import ApiError
from server.http.middleware import with_middleware
from server.http.open_requests import OpenRequests
from server.http.request_log import request_log_of
from server.playground import STATIC_FILES, playground_routes
from server.protocols.anthropic.routes import anthropic_routes
from server.protocols.errors import error_response
from server.protocols.openai.responses_store import ResponseStore
from server.protocols.openai.routes import openai_routes
from server.protocols.tokenize import token_routes
from server.service.turns import TurnService


class SharedState(NamedTuple):
    """What makes several front processes act as one server."""

    store: ResponseStore
    open_requests: OpenRequests
    metric_totals: Collector | None  # None if there is only one front


def create_app(service: TurnService, settings: ApiSettings, shared: SharedState | None = None) -> FastAPI:
    store, open_requests, totals = shared or SharedState(
        ResponseStore(settings.limits.max_stored_bytes), OpenRequests(), None
    )
    registry = service.metrics.registry
    # FastAPI's own documentation pages load scripts from other hosts.
    app = FastAPI(title="tooljig", version=version("tooljig"), docs_url=None, redoc_url=None, redirect_slashes=False)
    routers = [
        openai_routes(service, settings, store),
        anthropic_routes(service, settings),
        token_routes(service, settings),
    ]
    for router in (*routers, playground_routes()):
        app.include_router(router)
    # The last one added is the outermost.
    app.add_middleware(_with_direct_posts, routers)
    app.add_middleware(with_middleware, settings, error_response, STATIC_FILES, registry, open_requests)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        hint = "/openapi.json lists the routes."
        if not path.startswith("/v1/") or path.startswith("/v1/v1/"):
            hint = "OpenAI's clients need a base URL that ends in /v1, and Anthropic's one that does not."
        refusal = ApiError(error.status_code, f"{error.detail}: {request.method} {path}. {hint}")
        request_log_of(request).note_error(refusal)
        response = error_response(path, refusal)
        response.headers.update(error.headers or {})
        return response

    @app.get("/health")
    async def health() -> Response:
        if service.engine.failure is not None:
            raise ApiError(503, "The engine has stopped.")
        return JSONResponse({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        text = encode(registry) if totals is None else await asyncio.to_thread(encode, totals)
        return Response(text, media_type=media_type)

    plain_spec = app.openapi

    @cache
    def spec() -> dict[str, Any]:
        return with_body_schemas(plain_spec())

    app.openapi = spec  # type: ignore[method-assign]
    return app


def _with_direct_posts(app: ASGIApp, routers: Iterable[APIRouter]) -> ASGIApp:
    """Calls POST handlers that take only the request directly: FastAPI's routing and injection would only cost time."""
    handlers = {
        route.path: route.endpoint
        for router in routers
        for route in router.routes
        if isinstance(route, APIRoute) and route.methods == {"POST"} and not route.dependencies
        if list(inspect.signature(route.endpoint).parameters) == ["request"]
        if not route.param_convertors
    }

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        handler = handlers.get(scope["path"]) if scope.get("method") == "POST" else None
        respond = app if handler is None else await handler(Request(scope, receive))
        await respond(scope, receive, send)

    return dispatch
