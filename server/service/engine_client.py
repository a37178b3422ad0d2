"""The event loop's side of the socket to the engine's process."""

import asyncio
import itertools
from collections.abc import AsyncGenerator
from dataclasses import replace

import msgspec

from decoding.engine.messages import Cancel, MessageReader, MissingSourceError, StepReport, Submit, encode
from decoding.engine.stats import EngineCounts, EngineStats
from decoding.job import Job, Output
from server.service.engine_process import EngineLink, EngineProcess

# A constraint's source is simply sent along up to this size. A larger one is sent only if the engine asks for it.
_MAX_UNASKED_SOURCE_BYTES = 2**16


class EngineClient(asyncio.Protocol):
    def __init__(
        self, process: EngineProcess | EngineLink, max_num_seqs: int, front_index: int = 0, num_fronts: int = 1
    ) -> None:
        self.process = process
        self.max_num_seqs = max_num_seqs
        self.stats = EngineStats(0, 0, 0.0, 0, EngineCounts())  # as of the last report
        self.report_number = 0
        self.failure: Exception | None = None  # set once the engine has died, or the shutdown timeout has passed
        self._job_ids = itertools.count(front_index, num_fronts)
        self._queues: dict[int, asyncio.Queue[Output | None]] = {}  # None stands for `failure`
        self._reader = MessageReader(msgspec.msgpack.Decoder(StepReport))
        self._connecting: asyncio.Task[tuple[asyncio.Transport, EngineClient]] | None = None

    async def generate(self, job: Job) -> AsyncGenerator[Output]:
        """The job's outputs. Closing the generator early cancels the job."""
        if self._connecting is None:  # only now is there an event loop
            loop = asyncio.get_running_loop()
            self._connecting = loop.create_task(loop.create_unix_connection(lambda: self, sock=self.process.socket))
        transport, _ = await asyncio.shield(self._connecting)
        job_id, is_open = next(self._job_ids), True
        queue = self._queues[job_id] = asyncio.Queue[Output | None]()

        def send(message: Submit | Cancel) -> None:
            if not transport.is_closing():  # or else `failure` is on its way
                transport.write(encode(message))

        try:
            send(_submit(job_id, _without_large_source(job)))
            while self.failure is None and (output := await queue.get()):
                if output.error is not None and output.error.kind == MissingSourceError.__name__:
                    send(_submit(job_id, job))
                    continue
                is_open = not (output.error or output.finish_reason)
                if output.error is not None:
                    raise output.error.as_exception()
                yield output
                if not is_open:
                    return
            assert self.failure is not None
            raise self.failure
        finally:
            del self._queues[job_id]
            if is_open:
                send(Cancel(job_id))

    def data_received(self, data: bytes) -> None:
        for report in self._reader.feed(data):
            self.stats, self.report_number = report.stats, report.number
            for output in report.outputs:
                if queue := self._queues.get(output.job_id):
                    queue.put_nowait(output)

    def fail_jobs(self, error: Exception) -> None:
        """Ends every open job, and any later one, with the error. May be called from any thread."""
        self.failure = error
        if self._connecting is not None and not (loop := self._connecting.get_loop()).is_closed():
            for queue in list(self._queues.values()):
                loop.call_soon_threadsafe(queue.put_nowait, None)


def _submit(job_id: int, job: Job) -> Submit:
    return Submit(job_id, msgspec.Raw(msgspec.msgpack.encode(job)))


def _without_large_source(job: Job) -> Job:
    spec = job.constraint
    if spec is None or spec.is_costly or len(spec.source) <= _MAX_UNASKED_SOURCE_BYTES:  # costly ones are not cached
        return job
    return replace(job, constraint=replace(spec, source=b""))
