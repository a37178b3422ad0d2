"""What the replies of Chat Completions and Completions share: choices in chunks, and usage."""

import secrets
import time
from abc import abstractmethod

from chat_templates.events import TurnEnd
from server.http.errors import ApiError
from server.protocols.common.respond import Json, ReplyWriter
from server.protocols.openai.errors import error_body
from server.protocols.openai.shared_request import GenerationRequest
from server.service.prepare import PreparedTurn

MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class ChunkedReply(ReplyWriter):
    id_prefix: str
    chunk_object: str
    whole_object: str

    def __init__(self, body: GenerationRequest, model_name: str, turn: PreparedTurn) -> None:
        self._includes_usage = body.stream and body.stream_options.include_usage
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model_name,
        }
        self._choices_per_prompt = body.n
        self.turn = turn
        self.ends: dict[int, TurnEnd] = {}

    @abstractmethod
    def add_up(self, entries: list[Json]) -> Json:
        """One choice of the whole reply, from its entries in the chunks."""

    def chunk(self, *entries: Json) -> Json:
        usage = {"usage": None} if self._includes_usage else {}
        return {**self._head, "object": self.chunk_object, "choices": list(entries), **usage}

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
