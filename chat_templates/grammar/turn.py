"""One grammar for a whole turn: reasoning, text or an answer, calls, and the end.

A token can span two of these sections, so a matcher for each section would go wrong at the boundaries.
"""

import hashlib
from dataclasses import dataclass, replace
from functools import partial

from chat_templates.formats.bound import BoundFormat
from chat_templates.formats.markers import Thinking
from chat_templates.grammar.calls import CallGrammar
from chat_templates.grammar.catalog import CatalogEntry, SchemaCatalog, answer_digest, schema_notes
from chat_templates.grammar.stuck_tools import stuck_tools
from chat_templates.request import (
    JsonAnswer,
    PatternAnswer,
    RequestError,
    SchemaNote,
    ToolChoice,
    TurnRequest,
    tools_digest,
)
from decoding.constraints.cache import CompileCache
from decoding.constraints.constraint import Constraint, GrammarError, WorkersBusyError
from decoding.constraints.engines import MatcherCache
from decoding.constraints.llguidance_engine.writer import GuidanceWriter
from decoding.constraints.schema import Schema
from decoding.constraints.spec import ConstraintSpec
from decoding.constraints.worker import Worker
from decoding.constraints.writer import GrammarWriter, WriterFactory

MAX_PATTERN_LENGTH = 1_000_000  # of a regex, a grammar, or all choices together
MAX_CHOICES = 50_000
# Outlines takes a pass over the vocabulary for each character. Longer lists go to llguidance, whose masks are the same.
_MAX_INDEXED_CHOICE_LENGTH = 1_000
_MAX_CACHED_BYTES = 512 * 2**20
_MIN_ENTRY_BYTES = 100_000  # covers its key and its notes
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
    """May be called from several threads. A costly constraint keeps its thread waiting for a worker process."""

    def __init__(self, calls: BoundFormat, new_writer: WriterFactory) -> None:
        self._calls = calls
        self._new_writer = new_writer
        self._catalog = SchemaCatalog(calls.notations)
        # Each grammar without a matcher, and about how many bytes it holds on to.
        self._grammars: CompileCache[tuple[TurnGrammar, int]] = CompileCache(_MAX_CACHED_BYTES, lambda entry: entry[1])
        self._matchers = MatcherCache(new_writer().vocabulary)

    def compile(self, request: TurnRequest, thinking: Thinking | None, cache_scope: str = "") -> TurnGrammar:
        draft_key = hashlib.sha256(tools_digest(request.tools) + answer_digest(request.answer)).hexdigest()
        choice = _without_stuck_tools(request)
        build = partial(self._build, request, choice, thinking, draft_key, cache_scope)
        try:
            grammar, _ = self._grammars.get(cache_scope, (draft_key, choice, thinking), build)
            return replace(grammar, matcher=self._matchers.get(grammar.spec, cache_scope)) if grammar.spec else grammar
        except WorkersBusyError:
            raise
        except GrammarError as error:
            has_calls = request.tools and choice.mode != "none" and not isinstance(request.answer, PatternAnswer)
            raise RequestError(
                f"The constraint does not compile: {error}", "tools" if has_calls else "answer"
            ) from None

    def _build(
        self, request: TurnRequest, choice: ToolChoice, thinking: Thinking | None, draft_key: str, cache_scope: str
    ) -> tuple[TurnGrammar, int]:
        if not request.tools and request.answer is None:
            return TurnGrammar(None, {}, None, frozenset(), draft_key), _MIN_ENTRY_BYTES
        with Worker(cache_scope) as worker:
            tools = self._catalog.tools(request.tools, cache_scope, worker)
            tool_schemas = _callable_schemas(tools, choice)
            answers = []
            if isinstance(request.answer, JsonAnswer):
                answers.append(self._catalog.answer(request.answer, cache_scope, worker))
            answer_schema = answers[0].schema if answers else None
            used = [*(tools[name] for name in tool_schemas), *answers]
            pattern = request.answer if isinstance(request.answer, PatternAnswer) else None
            writer = self._new_writer(worker)
            if pattern and pattern.kind == "choice" and sum(map(len, pattern.sources)) > _MAX_INDEXED_CHOICE_LENGTH:
                writer = GuidanceWriter(writer.vocabulary, worker)
            start = self._write(writer, choice, thinking, tool_schemas, pattern or answer_schema)
            spec = writer.spec(start, has_costly_schema=any(entry.is_costly for entry in used))
        held = frozenset(entry.schema for entry in used if entry.schema and not writer.enforces(entry.schema))
        notes = schema_notes([*answers, *tools.values()])
        num_bytes = _MIN_ENTRY_BYTES + len(spec.source) + sum(entry.num_bytes for entry in used)
        return TurnGrammar(None, tool_schemas, answer_schema, held, draft_key, notes, spec), num_bytes

    def _write(
        self,
        writer: GrammarWriter,
        choice: ToolChoice,
        thinking: Thinking | None,
        tool_schemas: dict[str, Schema],
        answer: PatternAnswer | Schema | None,
    ) -> str:
        if isinstance(answer, PatternAnswer):
            if tool_schemas:
                raise RequestError(f"A {answer.kind} constraint cannot be combined with tool calls.", "answer")
            body = _write_pattern(writer, answer)
        else:
            body = writer.group(self._body(writer, choice, tool_schemas, writer.value(answer) if answer else None))
        if thinking is None:
            return body
        gap = f"{writer.regex(_GAP)}?"
        if isinstance(answer, PatternAnswer):  # it may begin with whitespace of its own
            gap = writer.literal(thinking.gap) if thinking.gap else ""
        thought = f"{thinking.closer.write_after_text(writer)} {gap}"
        return f"{thought} {body}" if thinking.is_open else f"({thinking.opener.write(writer)} {thought})? {body}"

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


def _callable_schemas(tools: dict[str, CatalogEntry], choice: ToolChoice) -> dict[str, Schema]:
    names = set(tools if choice.names is None else choice.names) if choice.mode != "none" else set()
    schemas = {name: entry.schema for name, entry in tools.items() if name in names and entry.schema}
    if choice.mode == "required" and not schemas:
        causes = [f" Tool '{name}': {entry.notes[0].message}." for name, entry in tools.items() if name in names]
        index = next((index for index, name in enumerate(tools) if name in names), None)
        message = f"A call is required, but every allowed tool is masked out.{''.join(causes[:3])}"
        raise RequestError(message, "tools", index=index)
    return schemas


def _write_pattern(writer: GrammarWriter, answer: PatternAnswer) -> str:
    if len(answer.sources) > MAX_CHOICES:
        raise RequestError(f"There are more than {MAX_CHOICES:,} choices.", "answer")
    if sum(map(len, answer.sources)) > MAX_PATTERN_LENGTH:
        raise RequestError(f"The {answer.kind} constraint has more than {MAX_PATTERN_LENGTH:,} characters.", "answer")
    if answer.kind == "choice":
        return writer.choice(answer.sources)
    return (writer.regex if answer.kind == "regex" else writer.context_free)(answer.sources[0])
