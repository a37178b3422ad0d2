"""The event loop's side of the engine's thread."""

import asyncio
import itertools
from collections.abc import AsyncGenerator

from decoding.engine.worker import Worker
from decoding.job import Job, Output


class EngineClient:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._job_ids = itertools.count()
        self._queues: dict[int, asyncio.Queue[Output]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self.failure: Exception | None = None  # set once the engine has died, or the shutdown timeout has passed

    async def generate(self, job: Job) -> AsyncGenerator[Output]:
        """The job's outputs. Closing the generator early cancels the job."""
        self._loop = asyncio.get_running_loop()
        job_id = next(self._job_ids)
        queue = self._queues[job_id] = asyncio.Queue[Output]()
        self._worker.submit(job_id, job)
        try:
            while self.failure is None:
                output = await queue.get()
                if output.error is not None:
                    raise output.error
                yield output
                if output.finish_reason is not None:
                    return
            raise self.failure
        finally:
            del self._queues[job_id]
            self._worker.cancel(job_id)

    def run_engine(self) -> None:
        """Step the engine on the calling thread until it is stopped. If it dies, open jobs get the error."""
        try:
            self._worker.run(self._deliver)
        except Exception as error:
            self.fail_jobs(error)
            raise

    def fail_jobs(self, error: Exception) -> None:
        """Ends every open job, and any later one, with the error. May be called from any thread."""
        self.failure = error
        self._deliver([Output(job_id, error=error) for job_id in list(self._queues)])

    def stop_engine(self) -> None:
        self._worker.stop()

    def _deliver(self, outputs: list[Output]) -> None:
        if self._loop is not None and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._route, outputs)

    def _route(self, outputs: list[Output]) -> None:
        for output in outputs:
            if queue := self._queues.get(output.job_id):
                queue.put_nowait(output)
