"""The affinity policy as a Ray Serve request router."""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from server.ray.affinity import ranked


class AffinityRouter(RequestRouter):
    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Ray tries the lists in order, and goes on when a replica is full or does not answer. Each list has one."""
        key = ""
        if pending_request is not None:
            key = pending_request.kwargs.get("affinity", "")
            pending_request.routing_context.should_backoff = True  # once every replica has been tried
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        loads = {name: self.replica_queue_len_cache.get(r.replica_id) or 0 for name, r in replicas.items()}
        return [[replicas[name]] for name in ranked(key, loads)]
