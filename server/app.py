"""The ASGI application."""

from functools import cache
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from server.config.settings import ApiSettings
from server.http.body import with_body_schemas
from server.http.errors import ApiError
from server.http.middleware import with_middleware
from server.playground import STATIC_FILES, playground_routes
from server.protocols.anthropic.routes import anthropic_routes
from server.protocols.errors import error_response
from server.protocols.openai.routes import openai_routes
from server.protocols.tokenize import token_routes
from server.service.turns import TurnService


def create_app(service: TurnService, settings: ApiSettings) -> FastAPI:
    # FastAPI's own documentation pages load scripts from other hosts.
    app = FastAPI(title="tooljig", version=version("tooljig"), docs_url=None, redoc_url=None, redirect_slashes=False)
    app.add_middleware(with_middleware, settings=settings, error_response=error_response, keyless_paths=STATIC_FILES)
    for routes in (openai_routes, anthropic_routes, token_routes):
        app.include_router(routes(service, settings))
    app.include_router(playground_routes())

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        hint = "/openapi.json lists the routes."
        if not path.startswith("/v1/") or path.startswith("/v1/v1/"):
            hint = "OpenAI's clients need a base URL that ends in /v1, and Anthropic's one that does not."
        response = error_response(path, ApiError(error.status_code, f"{error.detail}: {request.method} {path}. {hint}"))
        response.headers.update(error.headers or {})
        return response

    @app.get("/health")
    async def health() -> Response:
        if service.engine.failure is not None:
            raise ApiError(503, "The engine has stopped.")
        return JSONResponse({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    plain_spec = app.openapi

    @cache
    def spec() -> dict[str, Any]:
        return with_body_schemas(plain_spec())

    app.openapi = spec  # type: ignore[method-assign]
    return app
