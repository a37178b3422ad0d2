"""From turn events to the events of a Response."""

import itertools
import json
import time

from chat_templates.events import CallStart, Event, Text, TokenScore
from server.http.errors import ApiError
from server.protocols.common.block_reply import BlockReply, Opener
from server.protocols.common.encoding import Json
from server.protocols.common.fields import token_limit
from server.protocols.common.reports import conflicts_behind, conflicts_field, schema_notes_field
from server.protocols.common.respond import new_id
from server.protocols.common.tools import ClientTool, custom_input
from server.protocols.openai.responses_conversation import Conversation
from server.protocols.openai.responses_request import ResponsesRequest
from server.protocols.openai.responses_state import ResponseSaver
from server.protocols.openai.shared_reply import logprob_entry
from server.service.prepare import PreparedTurn

_ECHOED_FIELDS = ("instructions", "metadata", "parallel_tool_calls", "previous_response_id", "truncation")
# By kind of tool: the prefix of an item's id, and its fields before the model has written any input.
_CALL_ITEMS: dict[str, tuple[str, Json]] = {
    "function": ("fc", {"type": "function_call", "arguments": ""}),
    "custom": ("ctc", {"type": "custom_tool_call", "input": ""}),
    "search": ("tsc", {"type": "tool_search_call", "execution": "client", "arguments": {}}),
}


class ResponsesReply(BlockReply):
    def __init__(
        self,
        body: ResponsesRequest,
        model_name: str,
        conversation: Conversation,
        saver: ResponseSaver,
        turn: PreparedTurn,
    ) -> None:
        super().__init__(conversation.catalog, conversation.has_server_search)
        self._saver = saver
        self._scores: list[Json] = []  # of tokens whose text has not come yet
        self._text_scores: list[Json] = []  # of the open message
        self._num_prompt_tokens = turn.num_prompt_tokens
        self._numbers = itertools.count()
        self._output: list[Json] = []  # the closed items
        self._item: Json = {}  # the open one, as it was first sent
        choice, sampling = body.tool_choice, turn.jobs[0].sampling
        is_mode = choice.type in ("none", "auto", "required")
        self._response = {
            "id": saver.new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": saver.is_on,
            "text": {
                "format": {"type": "text"} | conversation.text_format.model_dump(by_alias=True, exclude_unset=True)
            },
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "tool_choice": choice.type if is_mode else choice.model_dump(exclude_unset=True),
            "tools": [tool.echo for tool in body.tools],
            "max_output_tokens": token_limit(body.max_output_tokens),
            **{name: getattr(body, name) for name in _ECHOED_FIELDS},
            **schema_notes_field(turn, conversation.catalog.notes),
        }

    def begin(self) -> list[Json]:
        return [self._event("created", response=self._response), self.keep_alive()]

    def keep_alive(self) -> Json:
        return self._event("in_progress", response=self._response)

    def take(self, index: int, events: list[Event]) -> list[Json]:
        self._scores += [logprob_entry(event) for event in events if isinstance(event, TokenScore)]
        return super().take(index, events)

    def load_tool(self, client_tool: ClientTool) -> list[Json]:
        shared = {"call_id": None, "execution": "server", "status": "completed"}
        paths, found = [client_tool.namespace or client_tool.name], [client_tool.deferred_definition]
        items: list[Json] = [
            {"id": self._saver.new_id("tsc"), "type": "tool_search_call", "arguments": {"paths": paths}, **shared},
            {"id": self._saver.new_id("tso"), "type": "tool_search_output", "tools": found, **shared},
        ]
        return [frame for item in items for frame in (self._add_item(item), self._finish_item(item))]

    def open_block(self, opener: Opener) -> list[Json]:
        if isinstance(opener, CallStart):
            called = self.catalog.by_name[opener.name]
            prefix, fields = _CALL_ITEMS[called.kind]
            item: Json = {"id": self._saver.new_id(prefix), "call_id": new_id("call"), **fields}
            item |= {} if called.kind == "search" else {"name": called.name}
            item |= {"namespace": called.namespace} if called.namespace else {}
        elif isinstance(opener, Text):
            item = {"id": self._saver.new_id("msg"), "type": "message", "role": "assistant", "content": []}
        else:
            item = {"id": self._saver.new_id("rs"), "type": "reasoning", "summary": [], "content": []}
        frames = [self._add_item(item)]
        if not isinstance(opener, CallStart):
            frames.append(self._item_event("content_part.added", content_index=0, part=_part(opener, "", [])))
        return frames

    def add_text(self, opener: Opener, text: str) -> list[Json]:
        scores, self._scores = self._scores, []
        if not isinstance(opener, CallStart):
            self._text_scores += scores
            return [self._text_event(opener, "delta", scores, delta=text)]
        if self._item["type"] != "function_call":
            return []  # its input is sent once it is whole, and not as JSON text
        return [self._item_event("function_call_arguments.delta", delta=text)]

    def close_block(self, opener: Opener, text: str, is_cut_off: bool) -> list[Json]:
        item = self._item | {"status": "incomplete" if is_cut_off else "completed"}
        if not isinstance(opener, CallStart):
            scores, self._text_scores = self._text_scores, []
            item["content"] = [part := _part(opener, text, scores)]
            frames = [self._text_event(opener, "done", scores, text=text)]
            frames.append(self._item_event("content_part.done", content_index=0, part=part))
        elif is_cut_off:
            return []  # clients run whatever call is done
        elif item["type"] == "tool_search_call":
            item["arguments"], frames = json.loads(text), []
        elif item["type"] == "custom_tool_call":
            item["input"] = custom_input(text)
            frames = [self._item_event("custom_tool_call_input.delta", delta=item["input"])]
            frames.append(self._item_event("custom_tool_call_input.done", input=item["input"]))
        else:
            item["arguments"] = text
            frames = [self._item_event("function_call_arguments.done", name=item["name"], arguments=text)]
        return [*frames, self._finish_item(item)]

    def end(self) -> list[Json]:
        end = self.turn_end
        num_prompt_tokens = self._num_prompt_tokens + end.num_added_prompt_tokens
        self._response = self._response | conflicts_field(end.conflicts)
        usage = {
            "input_tokens": num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": end.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": end.num_tokens,
            "output_tokens_details": {"reasoning_tokens": end.num_reasoning_tokens},
            "total_tokens": num_prompt_tokens + end.num_tokens,
        }
        if end.reason == "length":
            return [self._last_event("incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"})]
        return [self._last_event("completed", usage=usage)]

    def fail(self, error: ApiError) -> Json:
        code = error.code or ("server_error" if error.status >= 500 else "invalid_prompt")
        return self._last_event(
            "failed", error={"code": code, "message": error.message}, **conflicts_field(conflicts_behind(error))
        )

    def whole(self, frames: list[Json]) -> object:
        return frames[-1]["response"]

    def _last_event(self, status: str, **fields: object) -> Json:
        response = self._response | {"status": status, "output": self._output, **fields}
        return self._event(status, response=self._saver.save(response))

    def _add_item(self, item: Json) -> Json:
        self._item = item | {"status": "in_progress"}
        return self._event("output_item.added", output_index=len(self._output), item=self._item)

    def _finish_item(self, item: Json) -> Json:
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _text_event(self, opener: Opener, stage: str, scores: list[Json], **fields: object) -> Json:
        if isinstance(opener, Text):
            return self._item_event(f"output_text.{stage}", content_index=0, logprobs=scores, **fields)
        return self._item_event(f"reasoning_text.{stage}", content_index=0, **fields)

    def _item_event(self, kind: str, **fields: object) -> Json:
        return self._event(kind, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _part(opener: Opener, text: str, scores: list[Json]) -> Json:
    if isinstance(opener, Text):
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": scores}
    return {"type": "reasoning_text", "text": text}
