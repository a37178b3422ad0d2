"""The project's own workloads, in the form that `benchmarks.client` sends."""

import json
from typing import Any

from benchmarks.workloads.catalogs import Exchange, exchanges
from chat_templates.prompt.messages import template_tools

Json = dict[str, Any]

_TOPICS = ("how tides work", "why bread rises", "what a compiler does", "how bees find flowers")


def own_workloads(count: int) -> dict[str, tuple[list[Json], int]]:
    """By name, each with its number of clients. No two share a question, and each has a catalog of its own."""
    made = exchanges(4 * (count + 1), 4, 6)
    calls, busy, agent, cold = (made[index::4] for index in range(4))
    essays = [
        {"turns": [{"messages": [user_message(f"Explain at length {topic}.")], "max_tokens": 96}]} for topic in _TOPICS
    ]
    return {
        "calls": (_cached([_asking(exchange) for exchange in calls]), 1),
        "calls, 8 clients": (_cached([_asking(exchange) for exchange in busy]), 8),
        "agent": (_cached([_asking(agent[0]), *(_loop(agent[at : at + 4]) for at in range(1, count + 1, 4))]), 1),
        "cold": ([_asking(exchange, f"Account {index}. ") for index, exchange in enumerate(cold[: count // 2 + 1])], 1),
        "chat": (essays[: count // 4 + 1], 1),
    }


def user_message(text: str) -> Json:
    return {"role": "user", "content": text}


def _cached(conversations: list[Json]) -> list[Json]:
    return [conversations[0] | {"warm_up": True}, *conversations[1:]]


def _asking(exchange: Exchange, note: str = "") -> Json:
    """A note in each description makes the tools new to the server."""
    tools = template_tools(exchange.request.tools) or []
    for tool in tools:
        tool["function"]["description"] = note + tool["function"]["description"]
    return {"tools": tools, "turns": [{"messages": [user_message(exchange.request.messages[0].content)]}]}


def _loop(steps: list[Exchange]) -> Json:
    """Each turn brings the last call, its result and the next question."""
    turns: list[Json] = []
    past: list[Json] = []
    for index, step in enumerate(steps):
        turns.append({"messages": [*past, user_message(step.request.messages[0].content)]})
        past = past_turn(step, index, {"status": "done"})
    return _asking(steps[0]) | {"turns": turns}


def past_turn(exchange: Exchange, index: int, result: Json) -> list[Json]:
    """The messages that follow an exchange's question: the call, its result and a closing remark."""
    function = {"name": exchange.name, "arguments": json.dumps(exchange.arguments)}
    call = {"id": f"call{index:05}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)},
        {"role": "assistant", "content": "That is done."},
    ]
