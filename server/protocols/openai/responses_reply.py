"""From turn events to the events of a Response."""

import itertools
import json
import time
from typing import NamedTuple

from chat_templates.events import CallStart, Text
from server.http.errors import ApiError
from server.protocols.common.block_reply import BlockReply, Opener
from server.protocols.common.reports import conflicts_behind, conflicts_field
from server.protocols.common.respond import Json, new_id
from server.protocols.openai.responses_request import ResponsesRequest
from server.service.prepare import PreparedTurn


class ToolLabel(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None
    is_custom: bool


class ResponsesReply(BlockReply):
    def __init__(
        self, body: ResponsesRequest, model_name: str, labels: dict[str, ToolLabel], turn: PreparedTurn
    ) -> None:
        super().__init__()
        self._labels = labels
        self._num_prompt_tokens = turn.num_prompt_tokens
        self._numbers = itertools.count()
        self._output: list[Json] = []  # the closed items
        self._item: Json = {}  # the open one, as it was first sent
        choice, sampling = body.tool_choice, turn.jobs[0].sampling
        is_mode = choice.type in ("none", "auto", "required")
        self._response = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "text": {"format": {"type": "text"} | body.text.format.model_dump(by_alias=True, exclude_unset=True)},
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "tool_choice": choice.type if is_mode else choice.model_dump(exclude_unset=True),
            "tools": [tool.model_dump(exclude_unset=True) | {"type": tool.type} for tool in body.tools],
            **body.model_dump(include={"instructions", "metadata", "parallel_tool_calls", "max_output_tokens"}),
        }

    def begin(self) -> list[Json]:
        return [self._event("created", response=self._response), self.keep_alive()]

    def keep_alive(self) -> Json:
        return self._event("in_progress", response=self._response)

    def open_block(self, opener: Opener) -> list[Json]:
        if isinstance(opener, CallStart):
            name, namespace, is_custom = self._labels[opener.name]
            item: Json = {"id": new_id("ctc" if is_custom else "fc"), "call_id": new_id("call"), "name": name}
            item |= (
                {"type": "custom_tool_call", "input": ""} if is_custom else {"type": "function_call", "arguments": ""}
            )
            item |= {"namespace": namespace} if namespace else {}
        elif isinstance(opener, Text):
            item = {"id": new_id("msg"), "type": "message", "role": "assistant", "content": []}
        else:
            item = {"id": new_id("rs"), "type": "reasoning", "summary": [], "content": []}
        self._item = item | {"status": "in_progress"}
        frames = [self._event("output_item.added", output_index=len(self._output), item=self._item)]
        if not isinstance(opener, CallStart):
            frames.append(self._item_event("content_part.added", content_index=0, part=_part(opener, "")))
        return frames

    def add_text(self, opener: Opener, text: str) -> list[Json]:
        if not isinstance(opener, CallStart):
            return [self._text_event(opener, "delta", delta=text)]
        if self._labels[opener.name].is_custom:
            return []  # its input is sent once it is whole, and out of its JSON
        return [self._item_event("function_call_arguments.delta", delta=text)]

    def close_block(self, opener: Opener, text: str, is_cut_off: bool) -> list[Json]:
        item = self._item | {"status": "incomplete" if is_cut_off else "completed"}
        if not isinstance(opener, CallStart):
            item["content"] = [part := _part(opener, text)]
            frames = [self._text_event(opener, "done", text=text)]
            frames.append(self._item_event("content_part.done", content_index=0, part=part))
        elif is_cut_off:
            return []  # clients run whatever call is done
        elif self._labels[opener.name].is_custom:
            item["input"] = json.loads(text)["input"]
            frames = [self._item_event("custom_tool_call_input.delta", delta=item["input"])]
            frames.append(self._item_event("custom_tool_call_input.done", input=item["input"]))
        else:
            item["arguments"] = text
            frames = [self._item_event("function_call_arguments.done", name=item["name"], arguments=text)]
        frames.append(self._event("output_item.done", output_index=len(self._output), item=item))
        self._output.append(item)
        return frames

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

    def whole(self, frames: list[Json]) -> Json:
        return frames[-1]["response"]

    def _last_event(self, status: str, **fields: object) -> Json:
        return self._event(status, response=self._response | {"status": status, "output": self._output, **fields})

    def _text_event(self, opener: Opener, stage: str, **fields: object) -> Json:
        if isinstance(opener, Text):
            return self._item_event(f"output_text.{stage}", content_index=0, logprobs=[], **fields)
        return self._item_event(f"reasoning_text.{stage}", content_index=0, **fields)

    def _item_event(self, kind: str, **fields: object) -> Json:
        return self._event(kind, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _part(opener: Opener, text: str) -> Json:
    if isinstance(opener, Text):
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return {"type": "reasoning_text", "text": text}
