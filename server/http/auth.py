"""Checks the API key or, on a server without one, the Host and Origin headers."""

import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from server.config.settings import ApiSettings, is_loopback
from server.http.errors import ApiError


def authenticate(headers: Headers, settings: ApiSettings, needs_key: bool = True) -> str:
    """Returns the request's cache scope, which tells keys apart without revealing them."""
    if settings.api_keys:
        return str(_key_index(headers, settings.api_keys)) if needs_key else ""
    # Any web page can post to localhost, or point its own domain at it.
    if settings.is_local_only:
        if not _names_loopback("//" + headers.get("host", "localhost")):
            raise ApiError(403, "Without an API key, this server refuses a foreign Host. Start it with --api-key.")
        origin = headers.get("origin")
        if origin is not None and not _names_loopback(origin) and not {origin, "*"} & {*settings.allowed_origins}:
            raise ApiError(403, "This server refuses a foreign Origin. Start it with --api-key or --allowed-origins.")
    return ""


def _key_index(headers: Headers, keys: tuple[str, ...]) -> int:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    # Starlette reads headers as Latin-1, so this gives back the bytes that the client sent.
    matches = [
        index
        for index, key in enumerate(keys)
        for text in offered
        if secrets.compare_digest(text.strip().encode("latin-1"), key.encode())
    ]
    if not matches:
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
        raise ApiError(401, message, code="invalid_api_key", log_message="The API key is missing or wrong.")
    return matches[0]


def _names_loopback(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False
