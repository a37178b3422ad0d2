"""Runs `tooljig serve`: the engine on the main thread, and HTTP on another."""

import gc
import json
import logging
import shlex
import signal
import socket
import threading
from argparse import Namespace

import uvicorn

from server.config.flags import api_settings, service_settings, set_up_logging
from server.config.settings import ApiSettings
from server.errors import StartError
from server.service.model_source import check_source

logger = logging.getLogger(__name__)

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
    set_up_logging(options.log_level)
    gc.disable()  # until all is loaded: collections would only slow the imports
    # First, so that a taken port is reported before any long wait.
    listener = _bind(options.host, options.port)
    settings = api_settings(options, listener.getsockname()[0])
    logger.info("Loading %s", options.model)
    check_source(options.model)
    if options.ray_address and not options.replicas:
        raise StartError("--ray-address needs --replicas")
    if options.replicas:
        from server.ray.launch import serve_replicas

        gc.enable()
        serve_replicas(options, settings, listener, _welcome(listener, settings, shows_key=not options.api_key))
        return
    from sse_starlette.sse import AppStatus

    from server.app import create_app
    from server.service.load import load_service, tune_interpreter

    service = load_service(service_settings(options, settings.limits))
    config = uvicorn.Config(
        create_app(service, settings),
        loop="asyncio",
        http="h11",
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_graceful_shutdown=options.shutdown_timeout,
    )
    http = uvicorn.Server(config)
    AppStatus.disable_automatic_graceful_drain()  # or a signal would cut open streams at once
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # the kernel then drops a client that never reads the rest of its reply
        listener.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(settings.limits.client_timeout, 10**6) * 1000
        )

    def run_http() -> None:
        try:
            http.run([listener])
        finally:
            service.engine.stop_engine()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, http.handle_exit)
    tune_interpreter()
    thread = threading.Thread(target=run_http, name="http")
    thread.start()
    print(_welcome(listener, settings, shows_key=not options.api_key), flush=True)
    try:
        # On the thread that loaded the model: a second team of OpenMP threads would slow every operation.
        service.engine.run_engine()
    except Exception as error:
        logger.exception("The engine has died")
        raise SystemExit(1) from error
    finally:
        http.should_exit = True
        thread.join()


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()  # only this keeps a second server from taking the port while the model loads
    except OSError as error:
        raise StartError(f"cannot listen on {host}:{port}: {error.strerror}; change --host or --port") from None
    return listener


def _welcome(listener: socket.socket, settings: ApiSettings, shows_key: bool) -> str:
    """A key that the user gave stays out of the output, which often ends up in logs."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
    lines = [f"\nServing {settings.model_names[0]} at {url}", f"Playground: {url.removesuffix('v1')}"]
    headers = "-H 'Content-Type: application/json'"
    if settings.api_keys:
        key = settings.api_keys[0] if shows_key else "$TOOLJIG_API_KEY"
        lines.append(f"API key, made for this run: {key}" if shows_key else "Put your key in TOOLJIG_API_KEY.")
        headers += f' -H "Authorization: Bearer {key}"'
    body = shlex.quote(json.dumps(_EXAMPLE_REQUEST))
    return "\n".join([*lines, "Try a tool call:\n", f"curl {url}/chat/completions {headers} -d {body}\n"])
