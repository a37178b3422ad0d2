"""One grammar for a whole turn: reasoning, text or an answer, calls, and the end.

A token can span two of these sections, so a matcher for each section would go wrong at the boundaries.
"""

import hashlib
import json
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from chat_templates.formats.bound import BoundFormat
from chat_templates.formats.markers import Thinking
from chat_templates.grammar.calls import CallGrammar
from chat_templates.grammar.stuck_tools import stuck_tools
from chat_templates.request import JsonAnswer, PatternAnswer, RequestError, SchemaNote, Tool, ToolChoice, TurnRequest
from decoding.constraints.constraint import Constraint, GrammarError
from decoding.constraints.engines import MatcherCache
from decoding.constraints.grammar_tool import GrammarToolSchema
from decoding.constraints.schema import Schema, SchemaError
from decoding.constraints.schema.notation import Notation
from decoding.constraints.spec import ConstraintSpec
from decoding.constraints.writer import GrammarWriter

logger = logging.getLogger(__name__)

MAX_COMPILE_S = 10
_MAX_CACHED_GRAMMARS = 64
_ANY_OBJECT: dict[str, Any] = {"type": "object", "additionalProperties": True}
# Between the parts of a turn that has no free text.
_GAP = r"[ \n]{1,4}"


@dataclass(frozen=True)
class TurnGrammar:
    matcher: Constraint | None  # None leaves the model free
    tool_schemas: dict[str, Schema]  # of the tools that may be called
    answer_schema: Schema | None
    held_schemas: frozenset[Schema]  # the mask alone does not enforce these, so values wait for the check
    draft_key: str  # equal for turns whose replies are likely to look alike
    schema_notes: tuple[SchemaNote, ...] = ()
    spec: ConstraintSpec | None = None  # the matcher as plain data


class GrammarCompiler:
    """May be called from several threads."""

    def __init__(self, calls: BoundFormat, new_writer: Callable[[], GrammarWriter]) -> None:
        self._calls = calls
        self._new_writer = new_writer
        self._cache: OrderedDict[tuple[Any, ...], TurnGrammar] = OrderedDict()
        self._lock = threading.Lock()
        self._matchers = MatcherCache(new_writer().vocabulary)

    def compile(self, request: TurnRequest, thinking: Thinking | None, cache_scope: str = "") -> TurnGrammar:
        # As JSON, which keeps the order of keys and tells true from 1.
        tools = [(tool.name, tool.parameters, tool.is_strict, tool.input_grammar) for tool in request.tools]
        draft_key = hashlib.sha256(json.dumps([tools, request.answer and vars(request.answer)]).encode()).hexdigest()
        request = replace(request, tool_choice=_without_stuck_tools(request))
        key = (cache_scope, draft_key, request.tool_choice, thinking)
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
        grammar = self._compile(request, thinking, draft_key, cache_scope)
        with self._lock:
            self._cache[key] = grammar
            if len(self._cache) > _MAX_CACHED_GRAMMARS:
                self._cache.popitem(last=False)
        return grammar

    def _compile(
        self, request: TurnRequest, thinking: Thinking | None, draft_key: str, cache_scope: str
    ) -> TurnGrammar:
        tool_schemas = _callable_tools(request, self._calls.notations)
        if not request.tools and request.answer is None:
            return TurnGrammar(None, {}, None, frozenset(), draft_key)
        if tool_schemas and isinstance(request.answer, PatternAnswer):
            raise RequestError(f"A {request.answer.kind} constraint cannot be combined with tool calls.", "answer")
        writer = self._new_writer()
        schemas, answer_schema, answer = list(tool_schemas.values()), None, None
        try:
            if isinstance(request.answer, JsonAnswer):
                answer_schema = _answer_schema(request.answer)
                schemas.append(answer_schema)
                answer = writer.value(answer_schema)
            elif request.answer is not None:
                answer = _write_pattern(writer, request.answer)
            body = writer.group(self._body(writer, request.tool_choice, tool_schemas, answer))
            if thinking is not None:
                gap = f"{writer.regex(_GAP)}?"
                if isinstance(request.answer, PatternAnswer):  # it may begin with whitespace of its own
                    gap = writer.literal(thinking.gap) if thinking.gap else ""
                thought = f"{thinking.closer.write_after_text(writer)} {gap}"
                body = (
                    f"{thought} {body}" if thinking.is_open else f"({thinking.opener.write(writer)} {thought})? {body}"
                )
            spec = writer.spec(body)
            matcher = self._matchers.get(spec, cache_scope)
        except GrammarError as error:
            message = f"The constraint does not compile: {error}"
            raise RequestError(message, "tools" if tool_schemas else "answer") from None
        held = frozenset(schema for schema in schemas if not writer.enforces(schema))
        return TurnGrammar(matcher, tool_schemas, answer_schema, held, draft_key, spec=spec)

    def _body(self, writer: GrammarWriter, choice: ToolChoice, schemas: dict[str, Schema], answer: str | None) -> str:
        if not schemas:
            return answer or writer.text_without([opener.text for opener in self._calls.openers])
        grammar = CallGrammar(self._calls, writer, schemas, choice.is_parallel)
        if choice.mode == "auto" and answer is None:
            return grammar.among_text()
        calls = grammar.alone()
        if choice.is_parallel:
            joiners = self._calls.format.joiners
            gap = f"[{joiners}]?{_GAP}|[{joiners}]" if joiners else _GAP
            # A newline may also end the turn. If it had to lead to a call, the mask would invent one.
            calls = f"({calls} {writer.regex(gap)}?)+"
        return calls if choice.mode == "required" or answer is None else f"{calls} | {answer}"


def _without_stuck_tools(request: TurnRequest) -> ToolChoice:
    choice = request.tool_choice
    if choice.max_repeats is None or not (stuck := stuck_tools(request.messages, choice.max_repeats)):
        return choice
    allowed = [tool.name for tool in request.tools] if choice.names is None else choice.names
    names = tuple(name for name in allowed if name not in stuck)
    if choice.mode == "required" and not names:
        raise RequestError("A call is required, but 'max_repeated_calls' has masked every allowed tool.", "tool_choice")
    return replace(choice, names=names)


def _callable_tools(request: TurnRequest, notations: tuple[Notation, ...]) -> dict[str, Schema]:
    choice, schemas = request.tool_choice, {}
    # This thread's own time, so that the limit does not depend on how busy the server is.
    deadline = time.thread_time() + MAX_COMPILE_S
    for index, tool in enumerate(request.tools):
        if time.thread_time() > deadline:
            raise RequestError(f"The tools' schemas take more than {MAX_COMPILE_S} s to compile.", "tools")
        schema = _tool_schema(tool, index, notations)
        if choice.mode != "none" and (choice.names is None or tool.name in choice.names) and schema.is_satisfiable:
            schemas[tool.name] = schema
    if choice.mode == "required" and not schemas:
        raise RequestError("A call is required, but no arguments satisfy the schema of any allowed tool.", "tools")
    return schemas


def _tool_schema(tool: Tool, index: int, notations: tuple[Notation, ...]) -> Schema:
    try:
        if tool.input_grammar is not None:
            return GrammarToolSchema(tool.parameters, tool.input_grammar, notations)
        schema = Schema(tool.parameters, arguments=True, ordered=tool.is_strict, notations=notations)
    except (SchemaError, GrammarError) as error:
        raise RequestError(f"Invalid schema for tool '{tool.name}': {error}", "tools", index=index) from None
    if not schema.is_satisfiable:
        logger.warning("Tool %r is masked out: no arguments satisfy its schema", tool.name)
    elif paths := [note.path for note in schema.notes if note.kind == "unsatisfiable"]:
        logger.warning("Tool %r has properties that no value satisfies, which are masked out: %r", tool.name, paths)
    return schema


def _answer_schema(answer: JsonAnswer) -> Schema:
    try:
        schema = Schema(_ANY_OBJECT if answer.schema is None else answer.schema, ordered=answer.is_strict)
    except SchemaError as error:
        raise RequestError(f"Invalid schema for the answer: {error}", "answer") from None
    if not schema.is_satisfiable:
        raise RequestError("No value satisfies the schema for the answer.", "answer")
    return schema


def _write_pattern(writer: GrammarWriter, answer: PatternAnswer) -> str:
    write = {"regex": writer.regex, "choice": writer.literal, "grammar": writer.context_free}[answer.kind]
    return writer.group(" | ".join(map(write, answer.sources)))
