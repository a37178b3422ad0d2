"""Times each feature of a freshly started tooljig server, on small and large inputs.

python -m benchmarks.features http://127.0.0.1:8000
"""

import argparse
import itertools
import json
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import httpx

from benchmarks.client import Json
from benchmarks.workloads.conversations import own_workloads

_CHAT = "/v1/chat/completions"
_NUM_CALLS = 8
_NUM_ROUNDS = 6


def _calls(count: int) -> list[Json]:
    return [{"tools": c["tools"], **c["turns"][0]} for c in own_workloads(count)["calls"][0][1:]]


def _user(text: str) -> list[Json]:
    return [{"role": "user", "content": text}]


def _as_responses(request: Json) -> Json:
    return {"input": request["messages"], "tools": [{"type": "function", **t["function"]} for t in request["tools"]]}


def _as_messages(request: Json) -> Json:
    return request | {
        "tools": [t["function"] | {"input_schema": t["function"]["parameters"]} for t in request["tools"]]
    }


def _same_calls() -> list[dict[str, tuple[str, list[Json]]]]:
    """The same questions in several ways. Sampled ones run last, as their replies would mislead the drafter."""
    calls = _calls(_NUM_CALLS)

    def changed(**fields: object) -> tuple[str, list[Json]]:
        return _CHAT, [call | fields for call in calls]

    greedy = {
        "whole": changed(),
        "streamed": changed(stream=True),
        "Responses": ("/v1/responses", [*map(_as_responses, calls)]),
        "Messages": ("/v1/messages", [*map(_as_messages, calls)]),
        "logprobs": changed(logprobs=True, top_logprobs=5),
    }
    sampled = {
        "temperature 0.7, top_p 0.9": changed(temperature=0.7, top_p=0.9, seed=0),
        "n = 8, temperature 0.7": changed(n=8, temperature=0.7, seed=0),
    }
    return [greedy, sampled]


def _large_requests() -> Iterator[tuple[str, Json]]:
    (call,) = _calls(1)
    schema = call["tools"][0]["function"]["parameters"]
    yield (
        "response_format",
        {"messages": call["messages"], "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
    )
    tools = zip(range(117), itertools.cycle(tool["function"] for tool in call["tools"]))
    catalog = [{"function": function | {"name": f"{function['name']}_{index}"}} for index, function in tools]
    for name, request in zip(("new", "cached"), _calls(2), strict=True):
        yield f"117 tools, {name}", request | {"tools": catalog, "parallel_tool_calls": False}
    history = [{"role": role, "content": f"Note {i}."} for i in range(100) for role in ("user", "assistant")]
    for name, request in zip(("new", "cached"), _calls(2), strict=True):
        yield f"200 messages, {name}", request | {"messages": history + request["messages"]}
    text = {"type": "object", "properties": {"text": {"type": "string", "minLength": 99_999}}, "required": ["text"]}
    writing = {"tools": [{"function": {"name": "write", "parameters": text}}], "tool_choice": "required"}
    yield "a 2,000-token string", writing | {"messages": _user("Write a long story."), "max_tokens": 2000}


def _send(client: httpx.Client, path: str, request: Json) -> None:
    client.post(path, json={"temperature": 0, "max_tokens": 128} | request).raise_for_status()


def _time(client: httpx.Client, path: str, requests: list[Json], num_clients: int = 1) -> float:
    started = time.perf_counter()
    with ThreadPoolExecutor(num_clients) as pool:
        list(pool.map(lambda request: _send(client, path, request), requests))
    return (time.perf_counter() - started) / len(requests)


def _longest_stall(client: httpx.Client, request: Json) -> float:
    """The longest gap between the tokens of a stream that runs beside the request."""
    other = threading.Thread(target=_send, args=(client, _CHAT, request))
    stream = {"messages": _user("Count to 9000."), "stream": True, "ignore_eos": True, "logprobs": True}
    times: list[float] = []
    with client.stream("POST", _CHAT, json=stream) as reply:
        for line in reply.iter_lines():
            if line and json.loads(line.removeprefix("data: "))["choices"][0]["logprobs"]:
                times.append(time.perf_counter())
                if len(times) == 1:
                    other.start()
                elif not other.is_alive():
                    break
    print(f"| a 16,000-token prompt | {times[-1] - times[0]:.3f} |")
    return max(b - a for a, b in itertools.pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--small", action="store_true", help="only the short calls")
    options = parser.parse_args()
    with httpx.Client(base_url=options.url.removesuffix("/v1"), timeout=None) as client:
        _time(client, _CHAT, _calls(_NUM_CALLS) * 3)
        print("| feature | seconds for each request |\n|---|---|")
        for ways in _same_calls():
            # Interleaved, so that drift in the machine's speed affects all variants alike.
            rounds = [{name: _time(client, *way) for name, way in ways.items()} for _ in range(_NUM_ROUNDS)]
            for name in ways:
                print(f"| a repeated call, {name} | {min(times[name] for times in rounds):.3f} |", flush=True)
        if options.small:
            return
        print(f"| 128 new calls from 64 clients | {_time(client, _CHAT, _calls(136)[8:], 64):.3f} |", flush=True)
        for name, request in _large_requests():
            print(f"| {name} | {_time(client, _CHAT, [request]):.3f} |", flush=True)
        stall = _longest_stall(client, {"messages": _user(" word" * 16_000), "max_tokens": 1})
        print(f"| longest pause of a stream beside it | {stall:.3f} |")


if __name__ == "__main__":
    main()
