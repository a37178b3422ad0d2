"""Runs `tooljig serve --replicas N` until it is told to stop."""

import importlib.util
import os
import secrets
import signal
import socket
import tempfile
import threading
from argparse import Namespace
from pathlib import Path

from server.config.settings import ApiSettings
from server.errors import StartError


def serve_replicas(options: Namespace, settings: ApiSettings, listener: socket.socket, welcome: str) -> None:
    if importlib.util.find_spec("ray") is None:
        raise StartError("--replicas needs Ray; install 'tooljig[ray]'")
    if options.ray_address is None:
        # Whoever reaches a Ray port can run code, so our cluster gets loopback and a token. Ray reads these on import.
        os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    if Path(options.model).exists():
        options.model = str(Path(options.model).resolve())
    import ray
    from ray import serve

    from server.ray.application import application

    host, port = listener.getsockname()[:2]
    listener.close()  # Ray's proxy takes the port over
    with tempfile.TemporaryDirectory() as folder:
        try:
            ray.init(options.ray_address) if options.ray_address else _start_cluster(Path(folder), options.replicas)
        except ConnectionError as error:
            raise StartError(f"cannot reach Ray at {options.ray_address}: {error}") from None
        if 0 < (num_gpus := ray.cluster_resources().get("GPU", 0)) < options.replicas and options.device != "cpu":
            raise StartError(f"the cluster has {num_gpus:.0f} GPUs, and each replica needs one; lower --replicas")
        try:
            serve.start(http_options={"host": host, "port": port})
            serve.run(application(options, settings), name="tooljig")
            stopped = threading.Event()
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: stopped.set())
            print(welcome, flush=True)
            stopped.wait()
        except RuntimeError as error:
            raise StartError(f"the replicas did not start: {str(error).strip().splitlines()[-1]}") from None
        finally:
            serve.delete("tooljig")
            ray.shutdown()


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
