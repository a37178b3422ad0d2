"""Runs `tooljig serve --replicas N` until it is told to stop."""

import importlib.util
import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from server.config.settings import ServeSettings
from server.errors import StartError
from server.service.model_source import check_source

logger = logging.getLogger(__name__)


def serve_replicas(settings: ServeSettings, on_ready: Callable[[str, int], None]) -> None:
    """`on_ready` gets the host and the port of Serve's proxy."""
    if importlib.util.find_spec("ray") is None:
        raise StartError("--replicas needs Ray; install 'tooljig[ray]'")
    model, num_replicas = settings.service.model, settings.replicas or 1
    check_source(model.name)
    if Path(model.name).exists():  # the replicas may have another working folder
        model = replace(model, name=str(Path(model.name).resolve()))
        settings = replace(settings, service=replace(settings.service, model=model))
    if settings.ray_address is None:
        # Whoever reaches a Ray port can run code, so our cluster gets loopback and a token. Ray reads these on import.
        os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    import ray

    with tempfile.TemporaryDirectory() as folder:
        try:
            ray.init(settings.ray_address) if settings.ray_address else _start_cluster(Path(folder), num_replicas)
        except ConnectionError as error:
            raise StartError(f"cannot reach Ray at {settings.ray_address}: {error}") from None
        # Replaces Ray's native handler, which aborts 3 s after the signal and leaves the cluster's processes behind.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        try:
            _check_gpus(model.device, num_replicas, int(ray.cluster_resources().get("GPU", 0)))
            _run_until_stopped(settings, on_ready)
        finally:
            ray.shutdown()


def _check_gpus(device: str, num_replicas: int, num_gpus: int) -> None:
    """Ray would wait forever for the missing ones."""
    if device == "cuda" and not num_gpus:
        raise StartError("--device is cuda, but the Ray cluster has no GPU; use --device cpu")
    if device != "cpu" and 0 < num_gpus < num_replicas:
        raise StartError(f"the cluster has {num_gpus} GPUs, and each replica needs one; lower --replicas")


def _run_until_stopped(settings: ServeSettings, on_ready: Callable[[str, int], None]) -> None:
    from ray import serve
    from ray.serve.exceptions import RayServeException

    from server.ray.application import application

    try:
        serve.start(http_options={"host": settings.host, "port": settings.port})
        address, is_ready = _proxy_address(settings), False
        try:
            serve.run(application(settings), name="tooljig")
            stopped, is_ready = threading.Event(), True
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: stopped.set())
            on_ready(*address)
            stopped.wait()
        finally:
            # Deleting waits the whole shutdown timeout for a replica that is loading. Our own cluster ends anyway.
            if is_ready or settings.ray_address:
                serve.delete("tooljig")
    except (RuntimeError, RayServeException) as error:
        raise StartError(f"the replicas did not start: {str(error).strip().splitlines()[-1]}") from None


def _proxy_address(settings: ServeSettings) -> tuple[str, int]:
    """If Serve was already running, its proxy has ignored --host and --port."""
    from ray.serve.context import _get_global_client  # the public way is through the dashboard, which may be off

    details = _get_global_client().get_serve_details()
    if not details["proxies"]:
        raise StartError("Ray Serve runs on this cluster without an HTTP proxy; restart it with one")
    host, port = details["http_options"]["host"], details["http_options"]["port"]
    if (host, port) != (settings.host, settings.port):
        logger.warning("Ray Serve already listens on %s:%d, so --host and --port have no effect", host, port)
    if settings.ray_address and host in ("0.0.0.0", "::"):
        host = details["controller_info"]["node_ip"]  # the head node, which need not be this machine
    return host, port


def _start_cluster(folder: Path, num_replicas: int) -> None:
    import ray

    # Even with usage statistics off, Ray asks the clouds' metadata addresses where it runs, unless it finds this
    # file in the home folder. So Ray's own processes get a home that has it, and the replicas keep the user's.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    home, os.environ["HOME"] = str(Path.home()), str(folder)
    try:
        num_cpus = max(len(os.sched_getaffinity(0)), num_replicas)
        ray.init("local", num_cpus=num_cpus, include_dashboard=False, runtime_env={"env_vars": {"HOME": home}})
    finally:
        os.environ["HOME"] = home
