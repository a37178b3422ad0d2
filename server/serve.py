"""Runs `tooljig serve`: the engine on the main thread, and HTTP on another."""

import gc
import json
import logging
import secrets
import shlex
import signal
import socket
import sys
import threading
from argparse import Namespace

import uvicorn

from server.access import is_loopback
from server.errors import StartError
from server.settings import ApiSettings

logger = logging.getLogger(__name__)

_SHUTDOWN_GRACE_S = 5
_EXAMPLE_REQUEST = {
    "messages": [{"role": "user", "content": "What is the weather in Oslo?"}],
    "temperature": 0,
    "tools": [
        {
            "type": "function",
            "function": {
                "name": "get_weather",
                "description": "Get the current weather in a city.",
                "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
            },
        }
    ],
}


def serve(options: Namespace) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for name in ("server", "chat_templates", "decoding", "uvicorn.access"):
        logging.getLogger(name).setLevel(logging.INFO)
    # First, so that a taken port is reported before any long wait.
    listener = _bind(options.host, options.port)
    settings = _api_settings(options, listener.getsockname()[0])
    logger.info("Loading %s", options.model)
    from server.app import create_app
    from server.assembly import load_service

    service = load_service(options)
    config = uvicorn.Config(
        create_app(service, settings), log_config=None, lifespan="off", timeout_graceful_shutdown=_SHUTDOWN_GRACE_S
    )
    http = uvicorn.Server(config)

    def run_http() -> None:
        try:
            http.run([listener])
        finally:
            service.engine.stop_engine()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, http.handle_exit)
    gc.freeze()  # a full collection would otherwise walk all of torch and transformers in mid-step
    # The engine gives up the GIL at every tensor operation, and must not wait the default 5 ms to get it back.
    sys.setswitchinterval(0.0002)
    listener.listen(config.backlog)
    thread = threading.Thread(target=run_http, name="http")
    thread.start()
    print(_welcome(listener, settings, shows_key=not options.api_key), flush=True)
    try:
        # On the thread that loaded the model: a second team of OpenMP threads would slow every operation.
        service.engine.run_engine()
    finally:
        http.should_exit = True
        thread.join()


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise StartError(f"cannot listen on {host}:{port}: {error.strerror}; change --host or --port") from None
    return listener


def _api_settings(options: Namespace, address: str) -> ApiSettings:
    key = (options.api_key or "").strip() or None
    if key and options.no_auth:
        raise StartError("--no-auth contradicts the key in --api-key or TOOLJIG_API_KEY; give only one of them")
    if key is None and not options.no_auth and not is_loopback(address):
        key = f"tj-{secrets.token_urlsafe(24)}"
    return ApiSettings(
        model_names=tuple(options.served_model_name or [options.model]),
        accepts_any_model=not options.served_model_name,
        api_key=key,
        is_local_only=not options.no_auth,
        eager_tool_arguments=options.eager_tool_arguments,
    )


def _welcome(listener: socket.socket, settings: ApiSettings, shows_key: bool) -> str:
    """A key that the user gave stays out of the output, which often ends up in logs."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
    lines = [f"\nServing {settings.model_names[0]} at {url}"]
    headers = "-H 'Content-Type: application/json'"
    if settings.api_key is not None:
        key = settings.api_key if shows_key else "$TOOLJIG_API_KEY"
        lines.append(f"API key, made for this run: {key}" if shows_key else "Put your key in TOOLJIG_API_KEY.")
        headers += f' -H "Authorization: Bearer {key}"'
    body = shlex.quote(json.dumps(_EXAMPLE_REQUEST))
    return "\n".join([*lines, "Try a tool call:\n", f"curl {url}/chat/completions {headers} -d {body}\n"])
