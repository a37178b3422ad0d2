"""A request's schemas, each compiled once, with what the client should be told about them."""

import hashlib
import logging
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from chat_templates.request import JsonAnswer, PatternAnswer, RequestError, SchemaNote, Tool
from decoding.constraints.cache import CompileCache
from decoding.constraints.constraint import GrammarError, GrammarLimitError, WorkersBusyError
from decoding.constraints.grammar_tool import GrammarToolSchema
from decoding.constraints.schema import Schema, SchemaError, SchemaLimitError, memo_scope
from decoding.constraints.schema.notation import Notation
from decoding.constraints.schema_loader import LoadedSchema, estimate_bytes, load_schema
from decoding.constraints.worker import Worker

logger = logging.getLogger(__name__)

MAX_COMPILE_S = 8
MAX_NOTES = 100
_MAX_CACHED_BYTES = 512 * 2**20
_MAX_NOTE_LENGTH = 500
_ANY_OBJECT: dict[str, Any] = {"type": "object", "additionalProperties": True}


@dataclass(frozen=True)
class CatalogEntry:
    schema: Schema | None  # None for a tool that is masked out; its first note says why
    notes: tuple[SchemaNote, ...]
    is_costly: bool
    num_bytes: int


class SchemaCatalog:
    """May be called from several threads."""

    def __init__(self, notations: tuple[Notation, ...]) -> None:
        self._notations = notations
        self._cache: CompileCache[CatalogEntry] = CompileCache(_MAX_CACHED_BYTES, lambda entry: entry.num_bytes)

    @memo_scope()  # tools with the same pattern or range share the work
    def tools(self, tools: tuple[Tool, ...], cache_scope: str, worker: Worker) -> dict[str, CatalogEntry]:
        """A tool that cannot be read is masked out. One that is past a limit refuses the request."""
        entries = {}
        # This thread's own time, so that the limit does not depend on how busy the server is.
        deadline = time.thread_time() + MAX_COMPILE_S
        for index, tool in enumerate(tools):
            if time.thread_time() > deadline:
                raise RequestError(f"The tools' schemas take more than {MAX_COMPILE_S} s to compile.", "tools")
            try:
                entries[tool.name] = self._cache.get(cache_scope, tool.digest, partial(self._tool, tool, worker))
            except (SchemaLimitError, GrammarLimitError) as error:
                raise RequestError(f"Tool '{tool.name}' is past a limit: {error}", "tools", index=index) from None
        return entries

    def answer(self, answer: JsonAnswer, cache_scope: str, worker: Worker) -> CatalogEntry:
        return self._cache.get(cache_scope, answer_digest(answer), partial(_answer, answer, worker))

    def _tool(self, tool: Tool, worker: Worker) -> CatalogEntry:
        try:
            if tool.input_grammar is None:
                loaded = load_schema(
                    tool.parameters, worker, arguments=True, ordered=tool.is_strict, notations=self._notations
                )
            else:
                schema = GrammarToolSchema(tool.parameters, tool.input_grammar, self._notations, worker)
                loaded = LoadedSchema(schema, False, estimate_bytes(tool.parameters))
        except (SchemaLimitError, GrammarLimitError, WorkersBusyError):
            raise
        except SchemaError as error:
            return _masked_out(tool.name, error.path.removesuffix(f"/{error.keyword}"), error.keyword, str(error))
        except GrammarError as error:
            return _masked_out(tool.name, "", "grammar", f"its grammar does not compile: {error}")
        if not loaded.schema.is_satisfiable:
            return _masked_out(tool.name, "", "", "no arguments satisfy its schema")
        return _entry(tool.name, loaded)


def answer_digest(answer: JsonAnswer | PatternAnswer | None) -> bytes:
    """As JSON, which keeps the order of keys and tells true from 1."""
    return hashlib.sha256(msgspec.json.encode(answer)).digest()


def schema_notes(entries: list[CatalogEntry]) -> tuple[SchemaNote, ...]:
    """At most `MAX_NOTES`. Tools that are masked out come first, as they matter most."""
    ranked = sorted(entries, key=lambda entry: entry.schema is not None)
    return tuple(note for entry in ranked for note in entry.notes)[:MAX_NOTES]


def _answer(answer: JsonAnswer, worker: Worker) -> CatalogEntry:
    try:
        loaded = load_schema(_ANY_OBJECT if answer.schema is None else answer.schema, worker, ordered=answer.is_strict)
    except SchemaError as error:
        raise RequestError(f"Invalid schema for the answer: {error}", "answer") from None
    if not loaded.schema.is_satisfiable:
        raise RequestError("No value satisfies the schema for the answer.", "answer")
    return _entry(None, loaded)


def _entry(tool_name: str | None, loaded: LoadedSchema) -> CatalogEntry:
    schema = loaded.schema
    notes = [
        SchemaNote(tool_name, _short(note.path), note.keyword, "masked_out", "no value satisfies this property")
        for note in schema.notes
        if note.kind == "unsatisfiable"
    ]
    if notes:
        logger.warning("Tool %r has properties that no value satisfies; see the reply's schema_notes", tool_name)
    notes += [
        SchemaNote(tool_name, _short(r.path), _short(r.keyword), "reread", _short(r.message)) for r in schema.rereads
    ]
    return CatalogEntry(schema, tuple(notes[:MAX_NOTES]), loaded.is_costly, loaded.num_bytes)


def _masked_out(tool_name: str, path: str, keyword: str, message: str) -> CatalogEntry:
    note = SchemaNote(tool_name, _short(path), _short(keyword), "masked_out", _short(message))
    logger.warning("Tool %r is masked out; see the reply's schema_notes", tool_name)  # they quote the client
    return CatalogEntry(None, (note,), False, estimate_bytes(note))


def _short(text: str) -> str:
    return text[:_MAX_NOTE_LENGTH]
