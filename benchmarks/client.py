"""Sends a workload to an OpenAI-compatible server, and times and judges the replies.

A workload is a list of conversations: {"tools", "turns": [{"messages", any other request fields}], "warm_up"}.
Each turn's messages are added to the history, and replies are not, so that every server sees the same prompts.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import httpx
import jsonschema
import referencing

Json = dict[str, Any]


class Result(NamedTuple):
    requests_per_s: float
    num_invalid: int
    num_errors: int


def is_valid(call: Json, tools: list[Json]) -> bool:
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
    if call["name"] not in schemas:
        return False
    try:
        arguments = json.loads(call["arguments"])
    except ValueError:
        return False
    # With an empty registry, no reference is fetched.
    validator = jsonschema.validators.validator_for(schema := schemas[call["name"]])
    return validator(schema, registry=referencing.Registry()).is_valid(arguments)


def measure(url: str, workload: list[Json], num_clients: int, label: str, api_key: str = "unused") -> Result:
    outcomes: list[str] = []
    timed = [conversation for conversation in workload if not conversation.get("warm_up")]
    num_turns = sum(len(conversation["turns"]) for conversation in timed)
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {api_key}"}, timeout=None) as client:
        model = client.get("/models").raise_for_status().json()["data"][0]["id"]

        def converse(conversation: Json) -> None:
            history: list[Json] = []
            tools = conversation.get("tools", [])
            for turn in conversation["turns"]:
                history += turn["messages"]
                request = {"model": model, "temperature": 0, "max_tokens": 256, **turn, "messages": history}
                request.pop("answers", None)
                reply = client.post("/chat/completions", json=request | ({"tools": tools} if tools else {}))
                if not conversation.get("warm_up"):
                    outcomes.append(_judge(reply, tools))
                    print(f"\r{label}: {len(outcomes)} of {num_turns}", end="", file=sys.stderr)

        for conversation in workload:
            if conversation.get("warm_up"):
                converse(conversation)
        started = time.perf_counter()
        with ThreadPoolExecutor(num_clients) as pool:
            list(pool.map(converse, timed))
        seconds = time.perf_counter() - started
    print(file=sys.stderr)
    return Result((num_turns - outcomes.count("error")) / seconds, outcomes.count("invalid"), outcomes.count("error"))


def _judge(reply: httpx.Response, tools: list[Json]) -> str:
    if reply.is_error:
        return "error"
    message = reply.json()["choices"][0]["message"]
    are_valid = all(is_valid(call["function"], tools) for call in message.get("tool_calls") or [])
    return "valid" if are_valid and "<tool_call>" not in (message.get("content") or "") else "invalid"
