"""What OpenAI's replies share: logprobs, and the chunks and usage of Chat Completions and Completions."""

import secrets
import time
from abc import abstractmethod

from chat_templates.events import TokenScore, TurnEnd
from chat_templates.request import SchemaNote
from server.http.errors import ApiError
from server.protocols.common.encoding import Json
from server.protocols.common.reports import schema_notes_field
from server.protocols.common.respond import ReplyWriter
from server.protocols.openai.errors import error_body
from server.protocols.openai.shared_request import GenerationRequest
from server.service.prepare import PreparedTurn

MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def logprob_entry(score: TokenScore) -> Json:
    def entry(token: bytes, logprob: float) -> Json:
        return {"token": token.decode(errors="replace"), "logprob": max(logprob, MIN_LOGPROB), "bytes": list(token)}

    return entry(score.token, score.logprob) | {"top_logprobs": [entry(*top) for top in score.top]}


class ChunkedReply(ReplyWriter):
    id_prefix: str
    chunk_object: str
    whole_object: str

    def __init__(
        self, body: GenerationRequest, model_name: str, turn: PreparedTurn, notes: tuple[SchemaNote, ...] = ()
    ) -> None:
        self._includes_usage = body.stream and body.stream_options.include_usage
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model_name,
            "object": self.chunk_object,
            **({"usage": None} if self._includes_usage else {}),
        }
        self._first_chunk_fields = schema_notes_field(turn, notes)
        self._choices_per_prompt = body.n
        self.turn = turn
        self.ends: dict[int, TurnEnd] = {}

    @abstractmethod
    def add_up(self, entries: list[Json]) -> Json:
        """One choice of the whole reply, from its entries in the chunks."""

    def chunk(self, *entries: Json) -> Json:
        chunk = {**self._head, "choices": entries, **self._first_chunk_fields}
        self._first_chunk_fields.clear()
        return chunk

    def end(self) -> list[Json]:
        return [self.chunk() | {"usage": self._usage()}] if self._includes_usage else []

    def fail(self, error: ApiError) -> Json:
        return error_body(error)

    def whole(self, frames: list[Json]) -> Json:
        by_choice: list[list[Json]] = [[] for _ in self.turn.jobs]
        for entry in (entry for frame in frames for entry in frame["choices"]):
            by_choice[entry["index"]].append(entry)
        choices = [self.add_up(entries) for entries in by_choice]
        return frames[0] | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _usage(self) -> Json:
        ends = self.ends.values()
        num_prompt_tokens = self.turn.num_prompt_tokens + sum(end.num_added_prompt_tokens for end in ends)
        num_tokens = sum(end.num_tokens for end in ends)
        firsts = [end for index, end in self.ends.items() if index % self._choices_per_prompt == 0]
        return {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": num_tokens,
            "total_tokens": num_prompt_tokens + num_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(end.num_cached_tokens for end in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(end.num_reasoning_tokens for end in ends)},
        }
