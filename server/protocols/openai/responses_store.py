"""Keeps Responses in memory, within a budget of bytes.

Items form a prefix tree, and a response points at the last item of its conversation. So the turns of a conversation
share their history, whether the client names the previous response or sends it all again.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

# What Python spends on the objects and table entries around one item or response.
_OVERHEAD_BYTES = 768


class Item(NamedTuple):
    id: str
    json: bytes

    @property
    def num_bytes(self) -> int:
        return len(self.id) + len(self.json) + _OVERHEAD_BYTES


@dataclass(slots=True, eq=False)
class _Node:
    parent: "_Node | None"
    item: Item
    num_users: int = 0  # children, and responses that end here


class StoredResponse(NamedTuple):
    json: bytes
    last_node: _Node | None
    num_input_items: int

    def items(self) -> list[Item]:
        """The input, with all earlier turns, and then the output."""
        items, node = [], self.last_node
        while node is not None:
            items.append(node.item)
            node = node.parent
        return items[::-1]


class KeyResponses:
    """The responses of one API key."""

    def __init__(self) -> None:
        self.num_bytes = 0
        self._responses = OrderedDict[str, StoredResponse]()  # least recently used first
        self._nodes: dict[tuple[_Node | None, bytes], _Node] = {}
        self._nodes_by_id: dict[str, dict[_Node, None]] = {}  # oldest first: an item may follow several histories

    def get(self, response_id: str) -> StoredResponse | None:
        if response_id in self._responses:
            self._responses.move_to_end(response_id)
        return self._responses.get(response_id)

    def get_item(self, item_id: str) -> bytes | None:
        nodes = self._nodes_by_id.get(item_id)
        return next(reversed(nodes)).item.json if nodes else None

    def add(self, response_id: str, json: bytes, items: Iterable[Item], num_input_items: int) -> None:
        node = None
        for item in items:
            node = self._nodes.get((node, item.json)) or self._add_node(node, item)
        if node is not None:
            node.num_users += 1
        self._responses[response_id] = StoredResponse(json, node, num_input_items)
        self.num_bytes += len(json) + _OVERHEAD_BYTES

    def delete(self, response_id: str) -> None:
        """Its items stay for as long as a later response has them in its history."""
        response = self._responses.pop(response_id)
        self.num_bytes -= len(response.json) + _OVERHEAD_BYTES
        node = response.last_node
        while node is not None:
            node.num_users -= 1
            if node.num_users:
                return
            self._remove_node(node)
            node = node.parent

    def evict_one(self) -> None:
        self.delete(next(iter(self._responses)))

    def _add_node(self, parent: _Node | None, item: Item) -> _Node:
        node = self._nodes[parent, item.json] = _Node(parent, item)
        if parent is not None:
            parent.num_users += 1
        self._nodes_by_id.setdefault(item.id, {})[node] = None
        self.num_bytes += item.num_bytes
        return node

    def _remove_node(self, node: _Node) -> None:
        item = node.item
        del self._nodes[node.parent, item.json], self._nodes_by_id[item.id][node]
        if not self._nodes_by_id[item.id]:
            del self._nodes_by_id[item.id]
        self.num_bytes -= item.num_bytes


class ResponseStore:
    """Other front processes call the methods that lock, on threads of this one. So those return plain data."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._by_scope: dict[str, KeyResponses] = {}
        self._lock = threading.Lock()

    @property
    def num_bytes(self) -> int:
        return sum(responses.num_bytes for responses in self._by_scope.values())

    def of(self, cache_scope: str) -> KeyResponses:
        if cache_scope not in self._by_scope:
            self._by_scope[cache_scope] = KeyResponses()
        return self._by_scope[cache_scope]

    def get_json(self, cache_scope: str, response_id: str) -> bytes | None:
        with self._lock:
            stored = self.of(cache_scope).get(response_id)
        return stored.json if stored else None

    def get_conversation(self, cache_scope: str, response_id: str, with_output: bool) -> list[Item] | None:
        with self._lock:
            stored = self.of(cache_scope).get(response_id)
        return stored.items()[: None if with_output else stored.num_input_items] if stored else None

    def get_items(self, cache_scope: str, item_ids: list[str]) -> dict[str, bytes | None]:
        with self._lock:
            return {item_id: self.of(cache_scope).get_item(item_id) for item_id in item_ids}

    def delete(self, cache_scope: str, response_id: str) -> bool:
        """Returns whether it was there."""
        with self._lock:
            if is_found := self.of(cache_scope).get(response_id) is not None:
                self.of(cache_scope).delete(response_id)
        return is_found

    def put(self, cache_scope: str, response_id: str, json: bytes, inputs: list[Item], outputs: list[Item]) -> bool:
        """Returns whether there was room. The key that holds the most makes room, so none can push out the rest."""
        items = inputs + outputs
        if len(json) + _OVERHEAD_BYTES + sum(item.num_bytes for item in items) > self.max_bytes:
            return False
        with self._lock:
            own = self.of(cache_scope)
            own.add(response_id, json, items, len(inputs))
            while self.num_bytes > self.max_bytes:
                max(self._by_scope.values(), key=lambda responses: responses.num_bytes).evict_one()
            return own.get(response_id) is not None
