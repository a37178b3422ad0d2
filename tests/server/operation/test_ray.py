"""Two replicas on a Ray cluster of the server's own, on loopback."""

import json
import random

import httpx
import psutil
import pytest

from server.ray.affinity import affinity, ranked
from tests.servers import chunks, serving, tool, user, wait_until


def test_affinity_follows_tools_and_instructions():
    def key(**body):
        return affinity(json.dumps(body).encode())

    rules = [{"role": "system", "content": "Be brief."}]
    assert key(tools=[tool("a")], messages=user("One")) == key(tools=[tool("a")], messages=user("Two"))
    assert key(tools=[tool("a")], messages=user("One")) != key(tools=[tool("b")], messages=user("One"))
    assert key(messages=rules + user("One")) == key(messages=rules + user("Two")) != key(messages=user("One"))
    assert key(messages=user("One")) == key(messages=user("One") + user("Two")) != key(messages=user("Two"))
    bills = [[{"text": f"x-anthropic-billing-header: {n}"}, {"text": "Be brief."}] for n in range(2)]
    assert key(system=bills[0], messages=user("One")) == key(system=bills[1], messages=user("Two")) != ""
    assert affinity(b"[") == affinity(b"[]") == key(messages=7) == ""


def test_keys_spread_stay_put_and_give_way_to_load():
    idle = dict.fromkeys("abc", 0)
    firsts = [ranked(str(key), idle)[0] for key in range(300)]
    assert min(map(firsts.count, idle)) > 70
    for key, first in enumerate(firsts):
        assert ranked(str(key), idle | {"d": 0})[0] in (first, "d")
        assert ranked(str(key), idle | {first: 3})[0] == first != ranked(str(key), idle | {first: 30})[0]


def hit_rate(server):
    rng, cached, total = random.Random(0), 0, 0
    for index in range(64):
        tools = [tool(f"tool_{rng.randrange(8)}", description="Does a thing. " * 150)]
        usage = server.post({"messages": user(f"Question {index}"), "tools": tools, "max_tokens": 1}).json()["usage"]
        cached, total = cached + usage["prompt_tokens_details"]["cached_tokens"], total + usage["prompt_tokens"]
    return cached / total


@pytest.mark.slow
def test_two_replicas_behind_one_url(babbler, random_model_folder):
    with serving(random_model_folder, "--replicas", 2, "--kv-cache-memory-bytes", 2**24) as server:
        rates = hit_rate(server), hit_rate(babbler)
        print(rates)
        assert rates[0] > 0.95 * rates[1] > 0.7
        request = {"messages": user("Go."), "max_tokens": 8, "seed": 1}
        streamed = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks(server, request))
        assert streamed == babbler.post(request).json()["choices"][0]["message"]["content"]
        assert server.post({"messages": []}).json()["error"]["param"] == "messages"
        assert server.post(request, headers={"Host": "site.example"}).status_code == 403
        assert httpx.get(f"{server.root}/health").status_code == 200

        cluster = psutil.Process(server.process.pid).children(recursive=True)
        # Serve's own ports between deployments are on every interface, behind the cluster's token.
        core = [child for child in cluster if "ServeReplica" not in " ".join(child.cmdline())]
        assert all(child.environ().get("RAY_AUTH_MODE") == "token" for child in core if "raylet" in child.name())
        listeners = [c for child in core for c in child.net_connections() if c.status == "LISTEN"]
        assert {c.laddr.ip.removeprefix("::ffff:") for c in listeners} <= {"127.0.0.1", "::1"}
        victim, _ = [child for child in cluster if "tooljig:Replica" in " ".join(child.cmdline())]
        victim.kill()
        wait_until(lambda: not victim.is_running() or victim.status() == psutil.STATUS_ZOMBIE)
        assert [server.post(request | {"messages": user(str(i))}).status_code for i in range(12)] == [200] * 12
