"""Runs one load in a closed loop: each client sends its next request when the last one has been answered."""

import asyncio
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from benchmarks.serving.connection import Connection
from benchmarks.serving.counters import DeviceCounters, Totals
from benchmarks.serving.loads import Load, Request
from benchmarks.serving.protocols import Reply, read_chat_stream
from benchmarks.serving.server import cpu_seconds

WARM_UP_S = 1.5


class Target(NamedTuple):
    port: int
    process: psutil.Process
    counters: DeviceCounters


class Figures(NamedTuple):
    requests_per_s: float
    tokens_per_s: float
    device_busy: float
    tokens_per_step: float  # of replies
    rows_per_step: float  # all that the model computed: prompts, replies and rejected drafts
    server_cpu_ms_per_request: float
    client_cpu_ms_per_request: float
    median_latency_ms: float
    mean_prompt_tokens: float
    mean_reply_tokens: float


class _Answered(NamedTuple):
    request: Request
    body: bytes
    sent_at: float
    answered_at: float


class _Snapshot(NamedTuple):
    at: float
    device: Totals
    server_cpu_s: float
    client_cpu_s: float


class _Clients:
    def __init__(self, load: Load, conversations: Iterator[list[Request]], port: int) -> None:
        self._load, self._conversations, self._port = load, conversations, port
        self.answered: list[_Answered] = []
        self._last_sent_at = [0.0] * load.num_clients
        self.is_stopping = False

    async def run(self, index: int) -> None:
        _, connection = await asyncio.get_running_loop().create_connection(Connection, "127.0.0.1", self._port)
        for conversation in self._conversations:
            for request in conversation:
                sent_at = self._last_sent_at[index] = time.perf_counter()
                body = await connection.post(self._load.protocol.path, b"".join(request.body_parts))
                self.answered.append(_Answered(request, body, sent_at, time.perf_counter()))
                if self.is_stopping:
                    connection.transport.close()
                    return
        raise RuntimeError("the server has outrun the prepared requests")

    async def all_have_sent_after(self, moment: float) -> None:
        while min(self._last_sent_at) <= moment:
            await asyncio.sleep(0.02)


async def measure(load: Load, conversations: list[list[Request]], seconds: float, target: Target) -> Figures:
    """All clients are at work from before the timed window until the requests that overlap it have ended."""
    clients = _Clients(load, iter(conversations), target.port)
    async with asyncio.TaskGroup() as tasks:
        for index in range(load.num_clients):
            tasks.create_task(clients.run(index))
        await asyncio.sleep(WARM_UP_S / 2)
        await clients.all_have_sent_after(time.perf_counter())
        await asyncio.sleep(WARM_UP_S / 2)
        first = _snapshot(target)
        await asyncio.sleep(seconds)
        last = _snapshot(target)
        await clients.all_have_sent_after(last.at)
        clients.is_stopping = True
    return _figures(clients.answered, [_checked(load, answered) for answered in clients.answered], first, last)


def _snapshot(target: Target) -> _Snapshot:
    return _Snapshot(time.perf_counter(), target.counters.read(), cpu_seconds(target.process), time.process_time())


def _checked(load: Load, answered: _Answered) -> Reply:
    """Replies are parsed only after the timing, and each must be its script."""
    try:
        reply = read_chat_stream(answered.body) if load.is_streamed else load.protocol.read_call(answered.body)
    except LookupError:
        reply = None
    if reply is None or reply.content != answered.request.expected:
        raise RuntimeError(f"expected {answered.request.expected}, but the server sent {answered.body.decode()}")
    return reply


def _figures(answered: list[_Answered], replies: list[Reply], first: _Snapshot, last: _Snapshot) -> Figures:
    """A request counts by the share of its time that lies in the window."""
    shares = [
        max(min(one.answered_at, last.at) - max(one.sent_at, first.at), 0) / (one.answered_at - one.sent_at)
        for one in answered
    ]
    seconds, num_requests = last.at - first.at, sum(shares)
    num_tokens = sum(share * reply.num_tokens for share, reply in zip(shares, replies, strict=True))
    num_steps = max(last.device.num_steps - first.device.num_steps, 1)
    latencies = [one.answered_at - one.sent_at for one, share in zip(answered, shares, strict=True) if share]
    return Figures(
        requests_per_s=num_requests / seconds,
        tokens_per_s=num_tokens / seconds,
        # A step is counted when it ends, so one may reach back before the window.
        device_busy=min((last.device.busy_s - first.device.busy_s) / seconds, 1),
        tokens_per_step=num_tokens / num_steps,
        rows_per_step=(last.device.num_rows - first.device.num_rows) / num_steps,
        server_cpu_ms_per_request=1000 * (last.server_cpu_s - first.server_cpu_s) / num_requests,
        client_cpu_ms_per_request=1000 * (last.client_cpu_s - first.client_cpu_s) / num_requests,
        median_latency_ms=1000 * statistics.median(latencies),
        mean_prompt_tokens=statistics.fmean(reply.num_prompt_tokens for reply in replies),
        mean_reply_tokens=num_tokens / num_requests,
    )
