"""Which replica a request should go to: the one that stores what it refers to, or that has its prefix cached."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from server.protocols.anthropic.messages_request import is_billing_header
from server.protocols.openai.responses_request import is_item_reference
from server.protocols.openai.responses_state import replica_of

# A replica is overloaded once it has this many times the mean load, plus this many requests.
_LOAD_FACTOR, _LOAD_SLACK = 1.25, 4
_OPENING_LENGTH = 1024
_STORED_RESPONSES = "/v1/responses/"


def affinity(body: bytes, path: str = "") -> str:
    """A replica's id, or else a key that is equal for requests whose prompts begin alike."""
    if path.startswith(_STORED_RESPONSES):
        return replica_of(path.removeprefix(_STORED_RESPONSES).partition("/")[0])
    try:
        data = json.loads(body)  # unlike faster parsers, it takes lone surrogates
        return replica_of(_stored_id(data)) or _prefix_key(data)
    except (ValueError, AttributeError, TypeError, LookupError, RecursionError):  # any replica will say what is wrong
        return ""


def _stored_id(data: dict[str, Any]) -> str:
    items = data["input"] if isinstance(data.get("input"), list) else []
    return data.get("previous_response_id") or next((item["id"] for item in items if is_item_reference(item)), "")


def _prefix_key(data: dict[str, Any]) -> str:
    """From the tools and instructions; without either, from the first message."""
    messages = data.get("messages") or data.get("input") or [data.get("prompt")]
    first = messages if isinstance(messages, str) else messages[0]
    is_instruction = isinstance(first, dict) and first.get("role") in ("system", "developer")
    system = data.get("system")
    if isinstance(system, list):
        system = [block["text"] for block in system if not is_billing_header(block["text"])]
    opening = [data.get("tools"), system, data.get("instructions"), first if is_instruction else None]
    text = json.dumps(opening) if any(opening) else json.dumps(first)[:_OPENING_LENGTH]
    return hashlib.sha256(text.encode()).hexdigest()


def ranked(key: str, loads: Mapping[str, int]) -> list[str]:
    """Replicas' ids, best first. By rendezvous hashing: one that comes or goes moves no other replica's keys."""
    if key in loads:  # no other can serve the request, however busy this one is
        return [key]
    most = _LOAD_FACTOR * sum(loads.values()) / max(len(loads), 1) + _LOAD_SLACK
    return sorted(loads, key=lambda name: (loads[name] > most, hashlib.sha256(f"{key} {name}".encode()).digest()))
