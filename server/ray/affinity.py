"""Which replica a request should go to, so that it finds its prefix in that replica's cache."""

import hashlib
import json
from collections.abc import Mapping

from pydantic_core import from_json

from server.protocols.anthropic.messages_request import is_billing_header

# A replica is overloaded once it has this many times the mean load, plus this many requests.
_LOAD_FACTOR, _LOAD_SLACK = 1.25, 4
_OPENING_LENGTH = 1024


def affinity(body: bytes) -> str:
    """Equal for requests with the same tools and instructions; without either, for the same first message."""
    try:
        data = from_json(body)
        messages = data.get("messages") or data.get("input") or [data.get("prompt")]
        first = messages if isinstance(messages, str) else messages[0]
        is_instruction = isinstance(first, dict) and first.get("role") in ("system", "developer")
        system = data.get("system")
        if isinstance(system, list):
            system = [block["text"] for block in system if not is_billing_header(block["text"])]
        opening = [data.get("tools"), system, data.get("instructions"), first if is_instruction else None]
    except (ValueError, AttributeError, TypeError, LookupError):  # any replica will say what is wrong with it
        return ""
    return hashlib.sha256(
        (json.dumps(opening) if any(opening) else json.dumps(first)[:_OPENING_LENGTH]).encode()
    ).hexdigest()


def ranked(key: str, loads: Mapping[str, int]) -> list[str]:
    """Replicas' ids, best first. By rendezvous hashing: one that comes or goes moves no other replica's keys."""
    most = _LOAD_FACTOR * sum(loads.values()) / max(len(loads), 1) + _LOAD_SLACK
    return sorted(loads, key=lambda name: (loads[name] > most, hashlib.sha256(f"{key} {name}".encode()).digest()))
