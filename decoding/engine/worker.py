"""The engine's loop: takes jobs from a socket, steps, and sends each step's outputs back in one message."""

import os
import selectors
import socket
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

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
    def __init__(self, engine: Engine, front: socket.socket) -> None:
        self._engine = engine
        self._front = front
        self._reader = MessageReader[Submit | Cancel](msgspec.msgpack.Decoder(Submit | Cancel))
        self._decode_job = msgspec.msgpack.Decoder(Job).decode
        self._inbox: deque[Submit | Cancel] = deque()
        self._outputs: list[Output] = []
        self._threads = ThreadPoolExecutor(_NUM_COMPILE_THREADS, "compile")
        self._compiling: dict[int, tuple[Job, Future[Constraint]]] = {}
        self._compiled_signal, self._signal_compiled = os.pipe()  # a byte for each, to wake an idle loop
        self._selector = selectors.DefaultSelector()
        for source in (front, self._compiled_signal):
            self._selector.register(source, selectors.EVENT_READ)

    def run(self) -> None:
        """Returns when the front has closed the socket."""
        try:
            while True:
                self._take_in()
                self._engine.submit()
                if self._outputs:
                    self._report()
                self._outputs = self._engine.collect()
                # Waking the front takes time, so tokens of open replies wait until the device has its next step.
                if not self._outputs or any(output.finish_reason or output.error for output in self._outputs):
                    self._report()
        except ConnectionError:
            self._threads.shutdown(wait=False, cancel_futures=True)

    def _report(self) -> None:
        """This blocks if the front lags, which keeps outputs from piling up."""
        self._front.sendall(encode(StepReport(self._outputs, self._engine.stats())))
        self._outputs = []

    def _take_in(self) -> None:
        """Waits only if there is nothing else to do."""
        ready = self._selector.select(0 if self._engine.has_work or self._inbox else None)
        deadline = time.perf_counter() + _MAX_INTAKE_S
        while (ready or self._inbox) and time.perf_counter() < deadline:
            for key, _ in ready:
                self._receive() if key.fileobj is self._front else self._add_compiled()
            while self._inbox and time.perf_counter() < deadline:
                self._handle(self._inbox.popleft())
            ready = self._selector.select(0)

    def _receive(self) -> None:
        if not (data := self._front.recv(_READ_BYTES)):
            raise ConnectionResetError
        self._inbox += self._reader.feed(data)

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
