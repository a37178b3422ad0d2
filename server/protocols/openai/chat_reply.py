"""From turn events to Chat Completions chunks."""

from chat_templates.events import CallArguments, CallStart, Event, Reasoning, Text, TokenScore, TokenTrace, TurnEnd
from server.protocols.common.reports import conflicts_field
from server.protocols.common.respond import Json, new_id
from server.protocols.openai.chat_request import ChatRequest
from server.protocols.openai.shared_reply import MIN_LOGPROB, ChunkedReply
from server.service.prepare import PreparedTurn


class ChatReply(ChunkedReply):
    id_prefix, chunk_object, whole_object = "chatcmpl", "chat.completion.chunk", "chat.completion"

    def __init__(self, body: ChatRequest, model_name: str, turn: PreparedTurn) -> None:
        super().__init__(body, model_name, turn)
        self._body = body
        self._num_calls = [0] * body.n

    def begin(self) -> list[Json]:
        first, *others = [self.chunk(_entry(i, {"role": "assistant", "content": ""})) for i in range(self._body.n)]
        return [first | {"prompt": self.turn.prompt_text} if self._body.trace else first, *others]

    def take(self, index: int, events: list[Event]) -> list[Json]:
        entries = [self._delta(index, event) for event in events if not isinstance(event, TokenScore | TokenTrace)]
        entries = entries or [_entry(index, {})]
        if scores := [_score(event) for event in events if isinstance(event, TokenScore)]:
            entries[0]["logprobs"] = {"content": scores, "refusal": None}
        if traces := [_trace(event) for event in events if isinstance(event, TokenTrace)]:
            entries[0]["trace"] = traces
        return [self.chunk(entry) for entry in entries]

    def keep_alive(self) -> Json:
        return self.chunk(_entry(0, {}))

    def _delta(self, index: int, event: Event) -> Json:
        match event:
            case Text(text):
                return _entry(index, {"content": text})
            case Reasoning(text):  # clients differ on the name
                return _entry(index, {"reasoning_content": text, "reasoning": text})
            case CallStart(name):
                self._num_calls[index] += 1
                call = {"id": new_id("call"), "type": "function"}
                return self._call_delta(index, call | {"function": {"name": name, "arguments": ""}})
            case CallArguments(text):
                return self._call_delta(index, {"function": {"arguments": text}})
        assert isinstance(event, TurnEnd)
        self.ends[index] = event
        # OpenAI reports a call by a named tool_choice as "stop".
        after_calls = "stop" if self._body.tool_choice.type == "function" else "tool_calls"
        reason = after_calls if event.reason == "calls" else event.reason
        return _entry(index, {}) | {"finish_reason": reason} | conflicts_field(event.conflicts)

    def _call_delta(self, index: int, call: Json) -> Json:
        return _entry(index, {"tool_calls": [{"index": self._num_calls[index] - 1, **call}]})

    def add_up(self, entries: list[Json]) -> Json:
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
            **conflicts_field(self.ends[entries[-1]["index"]].conflicts),
            **({"trace": [t for entry in entries for t in entry.get("trace", ())]} if self._body.trace else {}),
        }


def _entry(index: int, fields: Json) -> Json:
    return {"index": index, "delta": fields, "logprobs": None, "finish_reason": None}


def _score(score: TokenScore) -> Json:
    def entry(token: bytes, logprob: float) -> Json:
        return {"token": token.decode(errors="replace"), "logprob": max(logprob, MIN_LOGPROB), "bytes": list(token)}

    return entry(score.token, score.logprob) | {"top_logprobs": [entry(*top) for top in score.top]}


def _trace(trace: TokenTrace) -> Json:
    wanted = None if trace.wanted is None else trace.wanted.decode(errors="backslashreplace")
    return {
        "token": trace.token.decode(errors="backslashreplace"),
        "kind": trace.kind,
        "step": trace.step,
        "wanted": wanted,
    }
