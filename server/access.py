"""Who may use the server."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from server.errors import ApiError
from server.settings import ApiSettings


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_access(headers: Headers, settings: ApiSettings) -> None:
    if settings.api_key is not None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # Starlette reads headers as Latin-1, so this gives back the bytes that the client sent.
        is_right = secrets.compare_digest(key.strip().encode("latin-1"), settings.api_key.encode())
        if scheme.lower() != "bearer" or not is_right:
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise ApiError(401, message, code="invalid_api_key")
    elif settings.is_local_only:
        # Any web page can post to localhost, or point its own domain at it.
        for name, prefix in (("Host", "//"), ("Origin", "")):
            if name in headers and not _names_loopback(prefix + headers[name]):
                raise ApiError(
                    403, f"Without an API key, this server refuses a foreign {name}. Start it with --api-key."
                )


def _names_loopback(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False
