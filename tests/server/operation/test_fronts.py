"""Several front processes that act as one server."""

import json
import re
import signal
import subprocess
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest

from tests.server.operation.test_faults import has_ended
from tests.servers import COMMAND, serving, user, wait_until

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
SHORT = {"messages": user("Hi"), "max_tokens": 5, "ignore_eos": True}
STORED = {"input": "Hi", "max_output_tokens": 2}


class Fronts:
    def __init__(self, server):
        self.server = server
        first = psutil.Process(server.process.pid)
        self.engine, *others = sorted(first.children(), key=lambda child: "engine_main" not in str(child.cmdline()))
        self.processes = [first, *others]

    @contextmanager
    def only(self, index):
        """The other fronts are paused, so that this one must accept."""
        with ExitStack() as stack:
            for process in self.processes[:index] + self.processes[index + 1 :]:
                process.suspend()
                stack.callback(process.resume)
                wait_until(lambda process=process: process.status() == psutil.STATUS_STOPPED)
            yield

    def connect(self, index):
        connection = HTTPConnection("127.0.0.1", urlsplit(self.server.url).port, timeout=120)
        with self.only(index):
            connection.request("GET", "/health")
            assert json.load(connection.getresponse()) == {"status": "ok"}
        return connection

    def open(self, index, method, path, body=None, key="a"):
        headers = {"x-api-key": key, "connection": "close"}
        with closing(self.connect(index)) as connection:
            connection.request(method, path, body and json.dumps(body), headers)
            return connection.getresponse()

    def status(self, *request, **options):
        with self.open(*request, **options) as reply:
            return reply.status

    def json(self, *request):
        return json.load(self.open(*request))

    def metrics(self, index):
        text = self.open(index, "GET", "/metrics").read().decode()
        samples = re.findall(r"^tooljig_(\S+) (.*)", text, re.MULTILINE)
        assert len(dict(samples)) == len(samples)
        return {name: float(value) for name, value in samples}

    def upload(self, index, num_bytes):
        """A request that stays open, as its body's last byte never comes."""
        connection = self.connect(index)
        connection.request("POST", CHAT, b" " * num_bytes, {"x-api-key": "a", "content-length": num_bytes + 1})
        return closing(connection)

    def stream(self, index, max_tokens, **options):
        reply = self.open(index, "POST", CHAT, SHORT | {"max_tokens": max_tokens, "stream": True}, **options)
        assert reply.readline().startswith(b"data: ")
        return reply

    def have_ended(self):
        return all(map(has_ended, [*self.processes, self.engine]))


@contextmanager
def serving_fronts(folder, count, *flags):
    with serving(folder, "--api-server-count", count, *flags, OMP_NUM_THREADS="1") as server:
        yield Fronts(server)


@pytest.fixture(scope="module")
def fronts(random_model_folder):
    limits = ["--max-open-requests", 18, "--max-body-bytes", 10_000, "--max-stored-bytes", 25_000]
    with serving_fronts(random_model_folder, 3, "--api-key", "a", "--api-key", "b", *limits) as fronts:
        yield fronts


def last_frame(reply):
    *_, last, done, _ = reply.read().decode().split("\n\n")
    assert done == "data: [DONE]"
    return json.loads(last.strip().removeprefix("data: "))


def test_the_fronts_greet_once_and_have_no_torch_and_no_address_of_their_own(fronts):
    assert (len(fronts.processes), fronts.server.log.count("Serving "), fronts.server.log.count("KV pool")) == (3, 1, 1)
    for process in fronts.processes:
        assert not any("libtorch" in mapped.path for mapped in process.memory_maps())
        assert not any(connection.laddr for connection in process.net_connections("unix"))
        assert {connection.laddr.port for connection in process.net_connections()} == {urlsplit(fronts.server.url).port}


def test_a_stored_response_is_found_continued_and_deleted_through_any_front(fronts):
    for here, there, third in [(0, 1, 2), (1, 2, 0), (2, 0, 1)]:
        stored = fronts.json(here, "POST", "/v1/responses", STORED)
        path = f"/v1/responses/{stored['id']}"
        assert fronts.json(there, "GET", path) == stored
        assert [fronts.status(there, method, path, key="b") for method in ("GET", "DELETE")] == [404, 404]
        reference = {"type": "item_reference", "id": stored["output"][0]["id"]}
        more = {"previous_response_id": stored["id"], "input": [reference, *user("More")]}
        later = fronts.json(there, "POST", "/v1/responses", STORED | more)
        items = fronts.json(third, "GET", f"/v1/responses/{later['id']}/input_items?order=asc")["data"]
        assert [item["role"] for item in items] == ["user", "assistant", "user"]
        assert [fronts.status(third, "DELETE", path), fronts.status(here, "GET", path)] == [200, 404]


def test_the_store_has_one_budget(fronts):
    bodies = [STORED | {"instructions": letter * 8000} for letter in ("*", "=", "-")]
    ids = [fronts.json(index, "POST", "/v1/responses", body)["id"] for index, body in enumerate(bodies)]
    assert [fronts.status(0, "GET", f"/v1/responses/{name}") for name in ids] == [404, 200, 200]


def test_metrics_are_the_totals_with_the_engines_figures_once(fronts):
    before = fronts.metrics(0)
    assert [fronts.status(index, "POST", CHAT, SHORT) for index in range(3)] == [200] * 3
    assert [fronts.status(index, "POST", CHAT, SHORT, key="wrong") for index in (1, 2)] == [401] * 2
    expected = {
        'request_success_total{finished_reason="length"}': 3,
        "e2e_request_latency_seconds_count": 3,
        "generation_tokens_total": 15,
        'refusals_total{code="invalid_api_key",status="401"}': 2,
        "engine_process_open_fds": 0,
    }
    for after in map(fronts.metrics, range(3)):
        assert {name: after[name] - before.get(name, 0) for name in expected} == expected
        assert after["engine_process_open_fds"] == fronts.engine.num_fds()


@pytest.mark.parametrize(
    ("count", "num_bytes", "flag"),
    [(9, 1, "--max-open-requests"), (8, 9999, "--max-body-bytes")],
    ids=["count", "size"],
)
def test_open_requests_count_across_fronts(fronts, count, num_bytes, flag):
    def refusal():
        return fronts.json(2, "POST", CHAT, SHORT).get("error", {}).get("message", "")

    with ExitStack() as stack:
        for index in [0, 1] * count:
            stack.enter_context(fronts.upload(index, num_bytes))
        # Both have read what was sent to them once they have answered a later connection.
        assert [fronts.status(index, "GET", "/health") for index in (0, 1)] == [200, 200]
        assert flag in refusal()
    wait_until(lambda: not refusal())


def test_paused_fronts_without_replies_do_not_hold_up_the_engine(fronts):
    reply = fronts.stream(1, 600)
    with fronts.only(1):
        assert last_frame(reply)["choices"][0]["finish_reason"] == "length"


def test_a_generated_key_works_everywhere_and_a_signal_drains_every_front(random_model_folder):
    with serving_fronts(random_model_folder, 2, "--host", "0.0.0.0", "--shutdown-timeout", 600) as fronts:
        key = re.search(r"made for this run: (\S+)", fronts.server.log)[1]
        replies = [fronts.stream(0, 50, key=key), fronts.stream(1, 300, key=key)]
        for process in (*fronts.processes, fronts.engine):
            process.send_signal(signal.SIGINT)  # as Ctrl-C does
        assert [last_frame(reply)["choices"][0]["finish_reason"] for reply in replies] == ["length"] * 2
        assert fronts.server.process.wait(60) == 0 and fronts.have_ended()
        assert "Traceback" not in fronts.server.log


@pytest.mark.parametrize("victim", [0, 1], ids=["first front", "other front"])
def test_when_a_front_dies_the_others_requests_get_errors_and_all_exit(random_model_folder, victim):
    with serving_fronts(random_model_folder, 2) as fronts:
        reply = fronts.stream(1 - victim, 4000)
        fronts.processes[victim].kill()
        assert last_frame(reply)["error"]["type"] == "server_error"
        assert fronts.server.process.wait(60) != 0
        wait_until(fronts.have_ended)


def test_when_the_engine_dies_every_fronts_requests_get_errors_and_all_exit(fronts):
    """Last, as it ends the module's server."""
    replies = [fronts.stream(index, 4000) for index in range(3)]
    fronts.engine.kill()
    assert [last_frame(reply)["error"]["type"] for reply in replies] == ["server_error"] * 3
    assert fronts.server.process.wait(60) == 1 and fronts.have_ended()


def test_replicas_are_refused():
    result = subprocess.run([COMMAND, "serve", "--api-server-count=2", "--replicas=2"], capture_output=True, text=True)
    assert result.returncode == 1 and "cannot be combined with --replicas" in result.stderr
