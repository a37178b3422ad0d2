"""The loads: who sends what, and the reply that the scripted model gives to each request."""

import itertools
import json
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

from tokenizers import Tokenizer

from benchmarks.gpu.tokenizer import END_TOKEN
from benchmarks.serving.protocols import CHAT, MESSAGES, RESPONSES, WireProtocol
from benchmarks.serving.script import Scripts
from benchmarks.workloads.catalogs import Exchange, documented, endless_exchanges
from benchmarks.workloads.conversations import past_turn, user_message

_NUM_CATALOGS, _TOOLS_PER_CATALOG = 4, 8
_TURNS_PER_AGENT = 8
_TEXT_TOKENS = range(128, 385)
_NUM_COMMON_WORDS = 20_000


@dataclass(frozen=True)
class Load:
    kind: Literal["calls", "agent", "new-catalogs", "text"]
    num_clients: int
    protocol: WireProtocol = CHAT
    is_streamed: bool = False
    is_sampled: bool = False


LOADS = {
    "calls-1": Load("calls", 1),
    "calls-64": Load("calls", 64),
    "text-64-streamed": Load("text", 64, is_streamed=True),
    "calls-256": Load("calls", 256),
    "calls-64-top-p": Load("calls", 64, is_sampled=True),
    "calls-64-responses": Load("calls", 64, RESPONSES),
    "calls-64-messages": Load("calls", 64, MESSAGES),
    "agent-64": Load("agent", 64),
    "new-catalogs-8": Load("new-catalogs", 8),
}
# Upper bounds, from the device's speed: of one client's requests in a second, and of all clients'.
_MAX_RATES = {"calls": (50, 600), "agent": (50, 300), "new-catalogs": (20, 20), "text": (2, 120)}


class Request(NamedTuple):
    body_parts: tuple[bytes, ...]  # requests share the part that holds a catalog
    expected: Any  # a text, or a call's name and arguments


class Workload:
    """Makes each load's conversations, and collects the scripts of all. No question is asked twice."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._exchanges = _without_repeats(endless_exchanges(_NUM_CATALOGS, _TOOLS_PER_CATALOG))
        self._rng = random.Random(0)
        self._replies: list[str] = []
        self._pieces = sorted(token_ids := tokenizer.get_vocab(), key=token_ids.__getitem__)
        self._words = [f" {piece[1:]}" for piece in self._pieces if re.fullmatch("Ġ[a-z]+", piece)][:_NUM_COMMON_WORDS]
        self._zipf = list(itertools.accumulate(1 / rank for rank in range(1, len(self._words) + 1)))

    def conversations(self, load: Load, seconds: float) -> list[list[Request]]:
        """More than any server can answer in this time."""
        per_client, in_all = _MAX_RATES[load.kind]
        num_turns = _TURNS_PER_AGENT if load.kind == "agent" else 1
        count = int(min(per_client * load.num_clients, in_all) * seconds / num_turns) + 4 * load.num_clients
        return [[self._text(load)] if load.kind == "text" else self._calls(load, num_turns) for _ in range(count)]

    def scripts(self) -> Scripts:
        encoded = self._tokenizer.encode_batch_fast([reply + END_TOKEN for reply in self._replies], False)
        return Scripts(self._pieces, [encoding.ids for encoding in encoded])

    def _calls(self, load: Load, num_turns: int) -> list[Request]:
        first = next(self._exchanges)
        same_catalog = (other for other in self._exchanges if other.request.tools is first.request.tools)
        catalog = _catalog(tuple(tool.name for tool in first.request.tools), load.protocol)
        if load.kind == "new-catalogs":
            catalog = catalog.replace(b'"description": "', b'"description": "Account %d. ' % len(self._replies))
        requests, history = [], []
        for index, exchange in enumerate([first, *itertools.islice(same_catalog, num_turns - 1)]):
            history.append(user_message(exchange.request.messages[0].content))
            reply = json.dumps({"name": exchange.name, "parameters": exchange.arguments})
            body = self._body(load, history, reply)
            requests.append(Request((body[:-1], b', "tools": ', catalog, b"}"), (exchange.name, exchange.arguments)))
            history += past_turn(exchange, index, {"status": "done", "id": len(self._replies), **exchange.arguments})
        return requests

    def _text(self, load: Load) -> Request:
        """Words are drawn by Zipf's law, so few drafts hold, as in real prose."""
        topic, reply = (
            "".join(self._rng.choices(self._words, cum_weights=self._zipf, k=count))
            for count in (24, self._rng.choice(_TEXT_TOKENS))
        )
        reply = f"On{reply}."
        return Request((self._body(load, [user_message(f"Write at length on{topic}.")], reply),), reply)

    def _body(self, load: Load, messages: list[dict[str, Any]], reply: str) -> bytes:
        self._replies.append(reply)
        fields = {
            load.protocol.messages_field: messages,
            load.protocol.max_tokens_field: 1024,
            "seed": len(self._replies) - 1,
            **({"temperature": 0.7, "top_p": 0.9} if load.is_sampled else {"temperature": 0}),
            **({"stream": True, "stream_options": {"include_usage": True}} if load.is_streamed else {}),
        }
        return json.dumps(fields).encode()


@cache
def _catalog(names: tuple[str, ...], protocol: WireProtocol) -> bytes:
    return json.dumps([protocol.declare(documented(name)) for name in names]).encode()


def _without_repeats(exchanges: Iterator[Exchange]) -> Iterator[Exchange]:
    asked = set()
    for exchange in exchanges:
        if (question := exchange.request.messages[0].content) not in asked:
            asked.add(question)
            yield exchange
