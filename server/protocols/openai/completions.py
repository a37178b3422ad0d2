"""POST /v1/completions: text after a prompt that the client has written whole."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictInt

from chat_templates.events import Event, Text, TokenScore, TurnEnd
from server.config.settings import ApiSettings
from server.protocols.common.encoding import Json
from server.protocols.common.fields import Unsupported, token_limit
from server.protocols.common.reports import conflicts_field
from server.protocols.common.respond import TranslatedRequest
from server.protocols.openai.shared_reply import MIN_LOGPROB, ChunkedReply
from server.protocols.openai.shared_request import GenerationRequest, find_answer, generation, text_request
from server.service.prepare import PreparedTurn

_DEFAULT_MAX_TOKENS = 16  # OpenAI's
_LOGPROB_LISTS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def _as_list(prompt: Any) -> Any:
    is_list_of_prompts = isinstance(prompt, list) and not any(isinstance(item, int) for item in prompt[:1])
    return prompt if is_list_of_prompts else [prompt]


class CompletionRequest(GenerationRequest):
    prompt: Annotated[list[str | list[StrictInt]], Field(min_length=1), BeforeValidator(_as_list)]
    logprobs: int | None = Field(None, ge=0, le=20)
    best_of: int = Field(1, ge=1, le=1)
    echo: Unsupported = None
    suffix: Unsupported = None


def translate_completion(body: CompletionRequest, settings: ApiSettings) -> TranslatedRequest:
    max_tokens = token_limit(body.max_tokens or _DEFAULT_MAX_TOKENS)
    return TranslatedRequest(
        text_request(body),
        replace(generation(body, body.logprobs), max_tokens=max_tokens, raw_prompts=tuple(body.prompt)),
        body.stream,
        {"messages": "prompt", "answer": find_answer(body)[0]},
        partial(CompletionReply, body, settings.resolve_model(body.model)),
    )


class CompletionReply(ChunkedReply):
    id_prefix, chunk_object, whole_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionRequest, model_name: str, turn: PreparedTurn) -> None:
        super().__init__(body, model_name, turn)
        self._wants_logprobs = body.logprobs is not None
        self._offsets: Counter[int] = Counter()

    def begin(self) -> list[Json]:
        return []

    def take(self, index: int, events: list[Event]) -> list[Json]:
        entry = {
            "index": index,
            "text": "".join(event.text for event in events if isinstance(event, Text)),
            "logprobs": self._logprobs(index, events) if self._wants_logprobs else None,
            "finish_reason": None,
        }
        if isinstance(end := events[-1], TurnEnd):
            self.ends[index], entry["finish_reason"] = end, end.reason
            entry |= conflicts_field(end.conflicts)
        return [self.chunk(entry)]

    def keep_alive(self) -> Json:
        return self.chunk({"index": 0, "text": "", "logprobs": None, "finish_reason": None})

    def add_up(self, entries: list[Json]) -> Json:
        choice = entries[-1] | {"text": "".join(entry["text"] for entry in entries)}
        if self._wants_logprobs:
            choice["logprobs"] = {name: [x for e in entries for x in e["logprobs"][name]] for name in _LOGPROB_LISTS}
        return choice

    def _logprobs(self, index: int, events: list[Event]) -> Json:
        rows = [self._logprob_row(index, event) for event in events if isinstance(event, TokenScore)]
        return {name: [row[at] for row in rows] for at, name in enumerate(_LOGPROB_LISTS)}

    def _logprob_row(self, index: int, score: TokenScore) -> tuple[str, float, Json, int]:
        token, offset = score.token.decode(errors="replace"), self._offsets[index]
        self._offsets[index] += len(token)
        top = {text.decode(errors="replace"): max(logprob, MIN_LOGPROB) for text, logprob in score.top}
        return token, max(score.logprob, MIN_LOGPROB), top, offset
