"""Serves the playground: static files that call the same API as any client."""

from importlib.resources import files

from fastapi import APIRouter, Request, Response

# By path: the file and its type. These need no key, as they hold nothing of the server's.
STATIC_FILES = {
    "/": ("index.html", "text/html"),
    "/playground/style.css": ("style.css", "text/css"),
    **{
        f"/playground/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("main", "api", "dom", "inspector", "messages", "reports")
    },
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def playground_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)

    async def send_file(request: Request) -> Response:
        name, media_type = STATIC_FILES[request.scope["path"]]
        return Response((files(__name__) / name).read_bytes(), headers=_HEADERS, media_type=media_type)

    for path in STATIC_FILES:
        router.add_api_route(path, send_file)
    return router
