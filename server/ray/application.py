"""The Ray Serve application. A Serve config names `server.ray.application:build` as its `import_path`."""

from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from decoding.model.settings import MAX_DEFAULT_NUM_SEQS
from server.config.flags import parse_options
from server.config.settings import ServeSettings
from server.errors import StartError
from server.ray.gateway import Gateway
from server.ray.replica import Replica

_GATEWAY_GRACE_S = 10


def build(arguments: dict[str, Any]) -> Any:
    """`flags` is a list of what would follow `tooljig serve`."""
    settings = parse_options([str(flag) for flag in arguments.get("flags", [])])
    if settings.api.is_local_only and not settings.api.api_keys:
        raise StartError("a Serve config needs TOOLJIG_API_KEY, --api-key or --no-auth")
    return application(settings)


def application(settings: ServeSettings) -> Any:
    model = settings.service.model
    num_replicas, resources = settings.replicas or 1, ray.cluster_resources() if ray.is_initialized() else {}
    if model.device == "cuda" or (model.device == "auto" and resources.get("GPU")):
        needs = {"num_gpus": 1}
    else:  # Ray gives a replica as many threads as CPUs
        smallest = min((node["Resources"].get("CPU") or 1 for node in ray.nodes()), default=1) if resources else 1
        needs = {"num_cpus": min(max(resources.get("CPU", 1) // num_replicas, 1), smallest)}
    quiet = {"enable_access_log": False}  # each replica logs its requests itself
    replicas = serve.deployment(
        Replica,
        num_replicas=num_replicas,
        ray_actor_options=needs,
        max_ongoing_requests=2 * (model.max_num_seqs or MAX_DEFAULT_NUM_SEQS),
        max_queued_requests=settings.api.limits.max_open_requests,
        request_router_config=RequestRouterConfig(request_router_class="server.ray.router:AffinityRouter"),
        graceful_shutdown_timeout_s=settings.shutdown_timeout_s,
        logging_config=quiet,
    )
    gateway = serve.deployment(
        Gateway,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=2**16,
        # It outlives the replicas, to send an error for each request that they did not finish.
        graceful_shutdown_timeout_s=settings.shutdown_timeout_s + _GATEWAY_GRACE_S,
        logging_config=quiet,
    )
    return gateway.bind(replicas.bind(settings), settings.api)
