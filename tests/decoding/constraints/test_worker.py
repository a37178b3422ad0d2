import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import psutil
import pytest

from decoding.constraints import worker
from decoding.constraints.constraint import GrammarLimitError, WorkersBusyError
from decoding.constraints.worker import Worker
from decoding.constraints.worker_main import Caps

pytestmark = pytest.mark.slow

CAPS = Caps(cpu_s=0.5, memory_bytes=2**28)


@pytest.mark.parametrize(
    ("caps", "job", "argument", "cause"),
    [
        (CAPS, exec, "while True: pass", "more than 0.5 s"),
        (CAPS._replace(stall_s=0.1), sum, range(10**12), "stall the server"),
        (CAPS, bytearray, 2**30, "256 MiB"),
        (CAPS, ctypes.string_at, 1, "nest too deeply"),
    ],
)
def test_a_job_past_a_cap_names_the_cause_and_the_next_job_runs(caps, job, argument, cause):
    with Worker() as mine:
        with pytest.raises(GrammarLimitError, match=cause):
            mine.run(caps, job, argument)
        assert mine.run(CAPS, abs, -1) == 1


def test_jobs_share_one_process_which_loads_no_torch_and_ends_with_the_block():
    with Worker() as mine:
        pid = mine.run(CAPS, os.getpid)
        mine.run(CAPS._replace(cpu_s=5), exec, "import decoding.constraints.schema_loader")
        assert not mine.run(CAPS, eval, "'torch' in __import__('sys').modules")
        with pytest.raises(ValueError, match="invalid literal"):
            mine.run(CAPS, int, "x")
        assert mine.run(CAPS, os.getpid) == pid != os.getpid()
    assert not psutil.pid_exists(pid)


def test_a_worker_ends_when_its_server_is_killed():
    script = (
        "import os; from decoding.constraints.worker import *; kept = Worker()\n"
        "print(kept.run(Caps(5, 2**30), os.getpid), flush=True); input()"
    )
    with psutil.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1) as server:
        orphan = psutil.Process(int(server.stdout.readline()))
        server.kill()
    orphan.wait(30)


def test_one_scope_cannot_take_every_slot(monkeypatch):
    monkeypatch.setattr(worker, "MAX_WAIT_S", 0)
    with ExitStack() as held:
        for _ in range(worker.MAX_JOBS_PER_SCOPE):
            held.enter_context(Worker("greedy").slot())
        with pytest.raises(WorkersBusyError):
            Worker("greedy").run(CAPS, abs, -1)
        held.enter_context(Worker("other").slot())
        with pytest.raises(WorkersBusyError):
            Worker("third").run(CAPS, abs, -1)


def test_shutting_down_refuses_the_jobs_that_wait(monkeypatch):
    monkeypatch.setattr(worker, "MAX_WAIT_S", 3_600)
    with ThreadPoolExecutor(1) as thread, Worker().slot(), Worker().slot():
        waiting = thread.submit(Worker().run, CAPS, abs, -1)
        while not wait([waiting], 0.01).done:
            worker.refuse_waiting_jobs()
    assert isinstance(waiting.exception(), WorkersBusyError)
