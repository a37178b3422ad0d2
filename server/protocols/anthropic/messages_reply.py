"""From turn events to the events of a Message."""

import json

from chat_templates.events import CallStart, Reasoning, Text
from server.http.errors import ApiError
from server.protocols.anthropic.errors import error_body
from server.protocols.common.block_reply import BlockReply, Opener
from server.protocols.common.encoding import Json
from server.protocols.common.reports import conflicts_field, schema_notes_field
from server.protocols.common.respond import new_id
from server.protocols.common.tools import Catalog, ClientTool
from server.service.prepare import PreparedTurn

_DELTAS = {
    Text: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    CallStart: ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "calls": "tool_use", "length": "max_tokens"}
_SIGNATURE = "unsigned"  # clients need a string, and hand it back


class MessagesReply(BlockReply):
    def __init__(self, model_name: str, catalog: Catalog, search_name: str | None, turn: PreparedTurn) -> None:
        super().__init__(catalog, reports_loads=search_name is not None)
        self._search_name = search_name
        self._num_prompt_tokens = turn.num_prompt_tokens
        self._message: Json = {
            "id": new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": turn.num_prompt_tokens, "output_tokens": 0},
            **schema_notes_field(turn, catalog.notes),
        }
        self._content: list[Json] = []  # the closed blocks
        self._block: Json = {}  # the open one, as it was first sent

    def begin(self) -> list[Json]:
        return [{"type": "message_start", "message": self._message}]

    def keep_alive(self) -> Json:
        return {"type": "ping"}

    def load_tool(self, client_tool: ClientTool) -> list[Json]:
        field = "pattern" if self._search_name == "tool_search_tool_regex" else "query"
        query, call_id = {field: client_tool.name}, new_id("srvtoolu")
        call: Json = {"type": "server_tool_use", "id": call_id, "name": self._search_name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(query)}
        frames = [self._block_event("start", content_block=call), self._block_event("delta", delta=delta)]
        frames.append(self._block_event("stop"))
        self._content.append(call | {"input": query})
        found = {"type": "tool_search_tool_search_result", "tool_references": [client_tool.deferred_definition]}
        result = {"type": "tool_search_tool_result", "tool_use_id": call_id, "content": found}
        frames += [self._block_event("start", content_block=result), self._block_event("stop")]
        self._content.append(result)
        return frames

    def open_block(self, opener: Opener) -> list[Json]:
        if isinstance(opener, CallStart):
            self._block = {"type": "tool_use", "id": new_id("toolu"), "name": opener.name, "input": {}}
        elif isinstance(opener, Text):
            self._block = {"type": "text", "text": ""}
        else:
            self._block = {"type": "thinking", "thinking": "", "signature": ""}
        return [self._block_event("start", content_block=self._block)]

    def add_text(self, opener: Opener, text: str) -> list[Json]:
        kind, field = _DELTAS[type(opener)]
        return [self._block_event("delta", delta={"type": kind, field: text})]

    def close_block(self, opener: Opener, text: str, is_cut_off: bool) -> list[Json]:
        frames = [self._block_event("stop")]
        if isinstance(opener, CallStart):
            self._content.append(self._block | {"input": {} if is_cut_off else json.loads(text)})
        elif isinstance(opener, Text):
            self._content.append(self._block | {"text": text})
        else:
            frames.insert(0, self._block_event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE}))
            self._content.append(self._block | {"thinking": text, "signature": _SIGNATURE})
        return frames

    def end(self) -> list[Json]:
        end = self.turn_end
        is_at_string = end.stop_string is not None and end.reason == "stop"
        reason = "model_context_window_exceeded" if end.is_context_full else _STOP_REASONS[end.reason]
        delta = {
            "stop_reason": "stop_sequence" if is_at_string else reason,
            "stop_sequence": end.stop_string if is_at_string else None,
            **conflicts_field(end.conflicts),
        }
        usage = {
            "input_tokens": self._num_prompt_tokens + end.num_added_prompt_tokens - end.num_cached_tokens,
            "cache_read_input_tokens": end.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": end.num_tokens,
        }
        return [{"type": "message_delta", "delta": delta, "usage": usage}, {"type": "message_stop"}]

    def fail(self, error: ApiError) -> Json:
        return error_body(error)

    def whole(self, frames: list[Json]) -> Json:
        ending = frames[-2]
        return self._message | {"content": self._content, **ending["delta"], "usage": ending["usage"]}

    def _block_event(self, stage: str, **fields: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._content), **fields}
