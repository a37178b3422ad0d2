"""From turn events to Chat Completions chunks."""

from chat_templates.events import CallArguments, CallStart, Event, Reasoning, Text, TokenScore, TokenTrace, TurnEnd
from server.protocols.common.encoding import Json
from server.protocols.common.reports import conflicts_field
from server.protocols.common.respond import new_id
from server.protocols.common.tools import Catalog, custom_input
from server.protocols.openai.chat_request import ChatRequest
from server.protocols.openai.shared_reply import ChunkedReply, logprob_entry
from server.service.prepare import PreparedTurn

# By the type of a call, the field that holds what the model wrote.
_CALL_TEXT_FIELDS = {"function": "arguments", "custom": "input"}


class ChatReply(ChunkedReply):
    id_prefix, chunk_object, whole_object = "chatcmpl", "chat.completion.chunk", "chat.completion"

    def __init__(self, body: ChatRequest, model_name: str, catalog: Catalog, turn: PreparedTurn) -> None:
        super().__init__(body, model_name, turn, catalog.notes)
        self._body = body
        self._catalog = catalog
        self._call_types: list[list[str]] = [[] for _ in range(body.n)]  # of each choice's calls so far

    def begin(self) -> list[Json]:
        first, *others = [self.chunk(_entry(i, {"role": "assistant", "content": ""})) for i in range(self._body.n)]
        return [first | {"prompt": self.turn.prompt_text} if self._body.trace else first, *others]

    def take(self, index: int, events: list[Event]) -> list[Json]:
        entries, scores, traces = [], [], []
        for event in events:
            if isinstance(event, TokenScore):
                scores.append(logprob_entry(event))
            elif isinstance(event, TokenTrace):
                traces.append(_trace(event))
            else:
                entries.append(self._delta(index, event))
        entries = entries or [_entry(index, {})]
        if scores:
            entries[0]["logprobs"] = {"content": scores, "refusal": None}
        if traces:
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
                self._call_types[index].append(kind := self._catalog.by_name[name].kind)
                call = {"id": new_id("call"), "type": kind, kind: {"name": name, _CALL_TEXT_FIELDS[kind]: ""}}
                return self._call_delta(index, call)
            case CallArguments(text) if self._call_types[index][-1] == "custom":  # these never come in fragments
                return self._call_delta(index, {"custom": {"input": custom_input(text)}})
            case CallArguments(text):
                return self._call_delta(index, {"function": {"arguments": text}})
        assert isinstance(event, TurnEnd)
        self.ends[index] = event
        # OpenAI reports a call by a named tool_choice as "stop".
        after_calls = "stop" if self._body.tool_choice.type in _CALL_TEXT_FIELDS else "tool_calls"
        reason = after_calls if event.reason == "calls" else event.reason
        return _entry(index, {}) | {"finish_reason": reason} | conflicts_field(event.conflicts)

    def _call_delta(self, index: int, call: Json) -> Json:
        return _entry(index, {"tool_calls": [{"index": len(self._call_types[index]) - 1, **call}]})

    def add_up(self, entries: list[Json]) -> Json:
        def joined(key: str) -> str:
            return "".join([entry["delta"].get(key, "") for entry in entries])

        calls: list[Json] = []
        for call in (call for entry in entries for call in entry["delta"].get("tool_calls", ())):
            if "id" in call:
                calls.append({key: value for key, value in call.items() if key != "index"})
            else:
                kind = calls[-1]["type"]
                calls[-1][kind][_CALL_TEXT_FIELDS[kind]] += call[kind][_CALL_TEXT_FIELDS[kind]]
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


def _trace(trace: TokenTrace) -> Json:
    wanted = None if trace.wanted is None else trace.wanted.decode(errors="backslashreplace")
    return {
        "token": trace.token.decode(errors="backslashreplace"),
        "kind": trace.kind,
        "step": trace.step,
        "wanted": wanted,
    }
