"""The engine's loop: takes jobs from the fronts' sockets, steps, and sends each front a step's outputs at once."""

import os
import selectors
import socket
import time
from collections import defaultdict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import msgspec

from decoding.constraints.constraint import Constraint
from decoding.engine.engine import Engine
from decoding.engine.messages import Cancel, MessageReader, MissingSourceError, StepReport, Submit, encode
from decoding.job import Job, JobError, Output

# Between two steps. A job whose grammar opens with a long forced run is slow to take in.
_MAX_INTAKE_S = 0.05
_NUM_COMPILE_THREADS = 4
_READ_BYTES = 2**18


class Worker:
    def __init__(self, engine: Engine, *fronts: socket.socket) -> None:
        self._engine = engine
        self._fronts = fronts
        decoder = msgspec.msgpack.Decoder(Submit | Cancel)
        self._readers = {front: MessageReader[Submit | Cancel](decoder) for front in fronts}  # of those still open
        self._last_heard = fronts[0]
        self._num_reports = 0
        self._decode_job = msgspec.msgpack.Decoder(Job).decode
        self._inbox: deque[Submit | Cancel] = deque()
        self._outputs: list[Output] = []
        self._threads = ThreadPoolExecutor(_NUM_COMPILE_THREADS, "compile")
        self._compiling: dict[int, tuple[Job, Future[Constraint]]] = {}
        self._compiled_signal, self._signal_compiled = os.pipe()  # a byte for each, to wake an idle loop
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._compiled_signal, selectors.EVENT_READ)
        for front in fronts:
            self._selector.register(front, selectors.EVENT_READ)

    def run(self) -> None:
        """Returns when every front has closed its socket."""
        while self._readers:
            self._take_in()
            self._engine.submit()
            if self._outputs:
                self._report()
            self._outputs = self._engine.collect()
            # Waking a front takes time, so tokens of open replies wait until the device has its next step.
            if not self._outputs or any(output.finish_reason or output.error for output in self._outputs):
                self._report()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _report(self) -> None:
        """This blocks if a front lags behind its own outputs, which keeps them from piling up.

        Only one front needs the figures of a step without outputs, and one that has never sent a job does not read.
        """
        by_front = self._outputs_by_front() if self._outputs else {self._last_heard: []}
        stats, self._outputs = self._engine.stats(), []
        self._num_reports += 1
        for front, outputs in by_front.items():
            with suppress(ConnectionError):  # `_receive` finds that it has closed
                front.sendall(encode(StepReport(outputs, stats, self._num_reports)))

    def _outputs_by_front(self) -> dict[socket.socket, list[Output]]:
        fronts = self._fronts
        if len(fronts) == 1:
            return {fronts[0]: self._outputs}
        by_front = defaultdict(list)
        for output in self._outputs:
            by_front[fronts[output.job_id % len(fronts)]].append(output)
        return by_front

    def _take_in(self) -> None:
        """Waits only if there is nothing else to do."""
        ready = self._selector.select(0 if self._engine.has_work or self._inbox else None)
        deadline = time.perf_counter() + _MAX_INTAKE_S
        while (ready or self._inbox) and time.perf_counter() < deadline:
            for key, _ in ready:
                self._receive(key.fileobj) if isinstance(key.fileobj, socket.socket) else self._add_compiled()
            while self._inbox and time.perf_counter() < deadline:
                self._handle(self._inbox.popleft())
            ready = self._selector.select(0)

    def _receive(self, front: socket.socket) -> None:
        with suppress(ConnectionError):
            if data := front.recv(_READ_BYTES):
                self._inbox += self._readers[front].feed(data)
                self._last_heard = front
                return
        self._selector.unregister(front)
        del self._readers[front]

    def _handle(self, message: Submit | Cancel) -> None:
        if isinstance(message, Cancel):
            self._engine.cancel(message.job_id)
            if compiling := self._compiling.pop(message.job_id, None):
                compiling[1].cancel()
            return
        try:
            self._add(message.job_id, self._decode_job(message.job))
        except MissingSourceError as error:
            self._outputs.append(Output(message.job_id, error=JobError.of(error)))
        except Exception as error:
            self._engine.fail(message.job_id, error)

    def _add(self, job_id: int, job: Job) -> None:
        """A job whose constraint is compiled and at its start goes straight in. Other matchers are built on threads."""
        start = self._engine.matchers.peek(job.constraint, job.cache_scope) if job.constraint else None
        if job.constraint is None or (start and not (job.reply_ids or job.bans)):
            self._engine.add(job_id, job, start)
        elif start or job.constraint.source:
            future = self._threads.submit(self._engine.matcher_for, job, start)
            self._compiling[job_id] = job, future
            future.add_done_callback(lambda done: done.cancelled() or os.write(self._signal_compiled, b"."))
        else:
            raise MissingSourceError

    def _add_compiled(self) -> None:
        os.read(self._compiled_signal, _READ_BYTES)
        for job_id in [job_id for job_id, (_, future) in self._compiling.items() if future.done()]:
            job, future = self._compiling.pop(job_id)
            try:
                self._engine.add(job_id, job, future.result())
            except Exception as error:
                self._engine.fail(job_id, error)
