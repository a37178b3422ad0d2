"""One grammar for a whole turn: reasoning, text or an answer, calls, and the end.

Tokens straddle these parts, so a matcher for each part would go wrong at the seams.
"""

import hashlib
import json
import logging
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from chat_templates.formats.hermes import HermesFormat
from chat_templates.markers import Thinking
from chat_templates.request import JsonAnswer, RequestError, Tool, TurnRequest
from decoding.constraints.lark import LarkBuilder
from decoding.constraints.matcher import GrammarError, Matcher
from decoding.constraints.schema import Schema, SchemaError
from decoding.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_MAX_CACHED_GRAMMARS = 64
_ANY_OBJECT: dict[str, Any] = {"type": "object", "additionalProperties": True}
# Between the parts of a turn that has no free text.
_GAP = r"/[ \n]{1,4}/?"


@dataclass(frozen=True)
class TurnGrammar:
    matcher: Matcher | None  # None leaves the model free
    tool_schemas: dict[str, Schema]  # of the tools that may be called
    answer_schema: Schema | None
    topic: str  # equal for turns whose replies are likely to look alike


class GrammarCompiler:
    """May be called from several threads."""

    def __init__(self, call_format: HermesFormat, vocabulary: Vocabulary) -> None:
        self._format = call_format
        self._vocabulary = vocabulary
        self._cache: OrderedDict[tuple[Any, ...], TurnGrammar] = OrderedDict()
        self._lock = threading.Lock()

    def compile(self, request: TurnRequest, thinking: Thinking | None) -> TurnGrammar:
        # As JSON, which keeps the order of keys and tells true from 1.
        described = [
            [(t.name, t.parameters, t.is_strict) for t in request.tools],
            request.answer and vars(request.answer),
        ]
        topic = hashlib.sha256(json.dumps(described).encode()).hexdigest()
        key = (topic, request.tool_choice, thinking)
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
        grammar = self._compile(request, thinking, topic)
        with self._lock:
            self._cache[key] = grammar
            if len(self._cache) > _MAX_CACHED_GRAMMARS:
                self._cache.popitem(last=False)
        return grammar

    def _compile(self, request: TurnRequest, thinking: Thinking | None, topic: str) -> TurnGrammar:
        tool_schemas = _callable_tools(request)
        answer_schema = None if request.answer is None else _answer_schema(request.answer)
        if not request.tools and answer_schema is None:
            return TurnGrammar(None, {}, None, topic)
        builder = LarkBuilder()
        body = builder.rule(self._body(builder, request, tool_schemas, answer_schema))
        if thinking is not None:
            thought = f"{thinking.closer.text_through(builder)} {_GAP}"
            body = f"{thought} {body}" if thinking.is_open else f"({thinking.opener.expression} {thought})? {body}"
        try:
            matcher = Matcher.compile(builder.build(body), self._vocabulary)
        except GrammarError as error:
            message = f"The schemas do not compile to a grammar: {error}"
            raise RequestError(message, "tools" if tool_schemas else "answer") from None
        return TurnGrammar(matcher, tool_schemas, answer_schema, topic)

    def _body(
        self, builder: LarkBuilder, request: TurnRequest, tool_schemas: dict[str, Schema], answer: Schema | None
    ) -> str:
        opener, choice = self._format.opener, request.tool_choice
        if not tool_schemas:
            return opener.text_without(builder) if answer is None else answer.add_to(builder)
        rest = builder.rule(self._format.grammar({name: s.add_to(builder) for name, s in tool_schemas.items()}))
        if choice.mode == "auto" and answer is None:
            text, call = opener.text_without(builder), f"{opener.text_through(builder)} {rest}"
            return f"({call})* {text}" if choice.is_parallel else f"{call} | {text}"
        calls = f"{opener.expression} {rest}"
        if choice.is_parallel:
            # A newline may also end the turn. If it had to lead to a call, the mask would invent one.
            calls = f"({calls} {_GAP})+"
        return calls if choice.mode == "required" or answer is None else f"{calls} | {answer.add_to(builder)}"


def _callable_tools(request: TurnRequest) -> dict[str, Schema]:
    choice, schemas = request.tool_choice, {}
    for index, tool in enumerate(request.tools):
        schema = _tool_schema(tool, index)
        if choice.mode != "none" and (choice.names is None or tool.name in choice.names) and schema.is_satisfiable:
            schemas[tool.name] = schema
    if choice.mode == "required" and not schemas:
        raise RequestError("A call is required, but no arguments satisfy the schema of any allowed tool.", "tools")
    return schemas


def _tool_schema(tool: Tool, index: int) -> Schema:
    try:
        schema = Schema(tool.parameters, arguments=True, ordered=tool.is_strict)
    except SchemaError as error:
        raise RequestError(f"Invalid schema for tool '{tool.name}': {error}", "tools", index=index) from None
    if not schema.is_satisfiable:
        logger.warning("Tool %r is masked out: no arguments satisfy its schema", tool.name)
    for note in schema.notes:
        if note.kind == "unsatisfiable" and schema.is_satisfiable:
            logger.warning("Tool %r: %r is masked out, as no value satisfies it", tool.name, note.path)
    return schema


def _answer_schema(answer: JsonAnswer) -> Schema:
    try:
        schema = Schema(_ANY_OBJECT if answer.schema is None else answer.schema, ordered=answer.is_strict)
    except SchemaError as error:
        raise RequestError(f"Invalid schema for the answer: {error}", "answer") from None
    if not schema.is_satisfiable:
        raise RequestError("No value satisfies the schema for the answer.", "answer")
    return schema
