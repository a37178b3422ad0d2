"""From turn events to Chat Completions chunks. A whole reply is those same chunks, added up."""

import itertools
import secrets
import time
from typing import Any

from chat_templates.events import CallArguments, CallStart, Event, Reasoning, Text, TokenScore, TurnEnd
from server.openai.chat_request import ChatRequest

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class ChatReply:
    def __init__(self, body: ChatRequest, model_name: str, num_prompt_tokens: int) -> None:
        self._body = body
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model_name}
        self._num_prompt_tokens = num_prompt_tokens
        self._num_calls = [0] * body.n
        self._ends: dict[int, TurnEnd] = {}

    def chunk(self, choice: Json) -> Json:
        usage = {"usage": None} if self._body.stream_options.include_usage else {}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice], **usage}

    def usage_chunk(self) -> Json:
        return self.chunk({}) | {"choices": [], "usage": self._usage()}

    def opening_deltas(self) -> list[Json]:
        return [delta(index, {"role": "assistant", "content": ""}) for index in range(self._body.n)]

    def deltas(self, index: int, events: list[Event]) -> list[Json]:
        """The choice entries for one step. Neighbouring pieces of text share one."""
        entries = []
        for kind, group in itertools.groupby((e for e in events if not isinstance(e, TokenScore)), type):
            same = list(group)
            if kind in (Text, Reasoning, CallArguments):
                same = [kind("".join(event.text for event in same))]  # type: ignore[union-attr]
            entries += [self._delta(index, event) for event in same]
        if scores := [_score(event) for event in events if isinstance(event, TokenScore)]:
            entries = entries or [delta(index, {})]
            entries[0]["logprobs"] = {"content": scores, "refusal": None}
        return entries

    def whole(self, deltas: list[Json]) -> Json:
        by_choice: list[list[Json]] = [[] for _ in range(self._body.n)]
        for entry in deltas:
            by_choice[entry["index"]].append(entry)
        choices = [self._add_up(entries) for entries in by_choice]
        return {**self._head, "object": "chat.completion", "choices": choices, "usage": self._usage()}

    def _delta(self, index: int, event: Event) -> Json:
        match event:
            case Text(text):
                return delta(index, {"content": text})
            case Reasoning(text):  # clients differ on the name
                return delta(index, {"reasoning_content": text, "reasoning": text})
            case CallStart(name):
                self._num_calls[index] += 1
                call = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                return self._call_delta(index, call | {"function": {"name": name, "arguments": ""}})
            case CallArguments(text):
                return self._call_delta(index, {"function": {"arguments": text}})
        assert isinstance(event, TurnEnd)
        self._ends[index] = event
        # OpenAI reports a call by a named tool_choice as "stop".
        after_calls = "stop" if self._body.tool_choice.type == "function" else "tool_calls"
        return delta(index, {}) | {"finish_reason": after_calls if event.reason == "calls" else event.reason}

    def _call_delta(self, index: int, call: Json) -> Json:
        return delta(index, {"tool_calls": [{"index": self._num_calls[index] - 1, **call}]})

    def _add_up(self, entries: list[Json]) -> Json:
        def joined(key: str) -> str:
            return "".join(entry["delta"].get(key, "") for entry in entries)

        calls: list[Json] = []
        for call in (call for entry in entries for call in entry["delta"].get("tool_calls", ())):
            if "id" in call:
                calls.append({key: call[key] for key in ("id", "type", "function")})
            else:
                calls[-1]["function"]["arguments"] += call["function"]["arguments"]
        message: Json = {"role": "assistant", "content": joined("content"), "refusal": None}
        if calls:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        if reasoning := joined("reasoning"):
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}
        scores = [score for entry in entries if entry["logprobs"] for score in entry["logprobs"]["content"]]
        return {
            "index": entries[-1]["index"],
            "message": message,
            "logprobs": {"content": scores, "refusal": None} if self._body.logprobs else None,
            "finish_reason": entries[-1]["finish_reason"],
        }

    def _usage(self) -> Json:
        ends = self._ends.values()
        num_tokens = sum(end.num_tokens for end in ends)
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": num_tokens,
            "total_tokens": self._num_prompt_tokens + num_tokens,
            "prompt_tokens_details": {"cached_tokens": self._ends[0].num_cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": sum(end.num_reasoning_tokens for end in ends)},
        }


def delta(index: int, fields: Json) -> Json:
    return {"index": index, "delta": fields, "logprobs": None, "finish_reason": None}


def _score(score: TokenScore) -> Json:
    def entry(token: bytes, logprob: float) -> Json:
        return {"token": token.decode(errors="replace"), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(token)}

    return entry(score.token, score.logprob) | {"top_logprobs": [entry(*top) for top in score.top]}
