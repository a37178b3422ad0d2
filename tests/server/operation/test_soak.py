"""Mixed requests from 64 clients, on a small KV pool and under a cap on memory. SOAK_REQUESTS sets how many."""

import asyncio
import contextlib
import json
import os
import random
import resource
from collections import Counter
from functools import partial

import httpx
import jsonschema
import psutil
import pytest

from tests.decoding.constraints.schema.generate import random_tool_schema
from tests.servers import serving, strict_json, tool, user, wait_until

pytestmark = pytest.mark.slow

NUM_REQUESTS = int(os.environ.get("SOAK_REQUESTS", 500))
POOL_TOKENS = 900
KINDS = ["whole"] * 4 + ["streamed", "slow", "abandoned", "impatient", "responses", "messages", "bad"]
BAD_BODIES = [b"{", b"[" * 5000, b'{"messages": [1]}', b'{"messages": [%b{}]}' % (b"{}, " * 20_000), b" " * 2**21]


async def send(client, seed, quote_id):
    """Returns the status, and the calls with their schema."""
    rng = random.Random(seed)
    kind, schema = rng.choice(KINDS), random_tool_schema(random.Random(rng.randrange(200)))
    messages = user("word " * rng.randrange(60))
    chat = {"messages": messages, "tools": [tool("f", schema)], "tool_choice": "required", "max_tokens": 60}
    chat |= {"temperature": 2, "seed": seed, "n": rng.choice([1, 1, 3]), "logit_bias": {quote_id: 20}}
    texts = []
    if kind == "bad":
        reply = await client.post("/chat/completions", content=rng.choice(BAD_BODIES))
        assert reply.is_error
    elif kind == "responses":
        tools = [{"type": "function", "name": "f", "parameters": schema}]
        body = {"input": messages, "tools": tools, "tool_choice": "required", "max_output_tokens": 40}
        reply = await client.post("/responses", json=body)
        texts = [item["arguments"] for item in reply.json().get("output", ())]
    elif kind == "messages":
        body = chat | {"tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "any"}}
        reply = await client.post("/messages", json=body)
        texts = [json.dumps(block["input"]) for block in reply.json().get("content", ())]
    elif kind == "impatient":
        with contextlib.suppress(httpx.TimeoutException):
            await client.post("/chat/completions", json=chat, timeout=0.05)
        return "left", [], schema
    elif kind == "whole":
        reply = await client.post("/chat/completions", json=chat)
        calls = [call for choice in reply.json().get("choices", ()) for call in choice["message"].get("tool_calls", ())]
        texts = [call["function"]["arguments"] for call in calls]
    else:
        async with client.stream("POST", "/chat/completions", json=chat | {"stream": True}) as reply:
            async for line in reply.aiter_lines():
                if kind == "abandoned":
                    break
                await asyncio.sleep(0.05 * (kind == "slow"))
                if line.startswith("data: {"):
                    calls = json.loads(line.removeprefix("data: "))["choices"][0]["delta"].get("tool_calls", ())
                    texts += [call["function"]["arguments"] for call in calls if "id" not in call]
    return reply.status_code, texts, schema


async def outgrow_the_pool(client):
    """These replies start together and cannot all end in the pool, so one gives way at any speed of the machine."""
    body = {"messages": user("Hi"), "n": 4, "max_tokens": POOL_TOKENS // 2, "ignore_eos": True}
    reply = await client.post("/chat/completions", json=body)
    if reply.is_success:
        assert reply.json()["usage"]["completion_tokens"] == 2 * POOL_TOKENS
    return reply.status_code, [], None


async def soak(server, seeds, quote_id, counts):
    requests = iter([outgrow_the_pool, *(partial(send, seed=seed, quote_id=quote_id) for seed in seeds)])

    async def run_client():
        async with httpx.AsyncClient(base_url=server.url, timeout=300, verify=False) as client:
            for request in requests:
                # Sent again when refused, or a slow machine would serve fewer of them than a fast one.
                while (answer := await request(client))[0] == 503:
                    await asyncio.sleep(1)
                status, texts, schema = answer
                for text in texts:
                    jsonschema.validate(strict_json(text), schema)
                counts.update([status, *["calls"] * len(texts)])

    await asyncio.gather(*(run_client() for _ in range(64)))


def test_soak(random_model_folder, vocabulary):
    flags = ["--kv-cache-memory-bytes", 256 * POOL_TOKENS, "--max-open-requests", 60, "--max-body-bytes", 2**20]
    counts, sizes = Counter(), []
    with serving(random_model_folder, *flags, "--on-conflict", "force", OMP_NUM_THREADS="1") as server:
        front = psutil.Process(server.process.pid)
        processes = [front, *front.children()]
        for process in processes:
            cap = process.memory_info().data + 2**31
            process.rlimit(resource.RLIMIT_DATA, (cap, cap))
        for part in range(5):
            asyncio.run(soak(server, range(part, NUM_REQUESTS, 5), vocabulary.encode('"')[0], counts))
            wait_until(lambda: server.metric("num_requests_running") + server.metric("num_requests_waiting") == 0)
            sizes.append(sum(process.memory_info().rss for process in processes) // 2**20)
        print(dict(counts), sizes, "MiB", server.metric("num_preemptions_total"), "preemptions")
        assert server.metric("kv_cache_usage_perc") == 0
        assert server.metric("num_preemptions_total") > 0
        assert "Traceback" not in server.log
    assert counts.keys() <= {200, 400, 413, "left", "calls"}
    assert counts[200] > NUM_REQUESTS / 2 and counts["calls"] > NUM_REQUESTS / 4
    assert sizes[-1] < sizes[2] + 150
