"""Compiles a client's schema: at once if it is plainly cheap, and otherwise after a trial in a worker process."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import psutil

from decoding.constraints.cost import schema_cost
from decoding.constraints.lark import LarkBuilder
from decoding.constraints.llguidance_engine.trial import try_lark
from decoding.constraints.schema import Schema, SchemaLimitError
from decoding.constraints.schema.notation import JSON, Notation
from decoding.constraints.worker import Worker
from decoding.constraints.worker_main import Caps

# The server repeats the trial's work, and the validator holds the GIL while it is built.
_CAPS = Caps(cpu_s=4, memory_bytes=2**30, stall_s=0.25)
_MAX_CHEAP_STEPS = 20_000

# Compiling holds the GIL. With one thread at a time competing for it, the event loop gets it back quickly.
_compiling = threading.Lock()


class LoadedSchema(NamedTuple):
    schema: Schema
    is_costly: bool  # a grammar that holds it is costly too
    num_bytes: int  # an estimate of its memory


def load_schema(
    document: dict[str, Any],
    worker: Worker,
    *,
    arguments: bool = False,
    ordered: bool = False,
    notations: tuple[Notation, ...] = (JSON,),
) -> LoadedSchema:
    build = partial(Schema, document, arguments=arguments, ordered=ordered, notations=notations)
    if schema_cost(document).is_cheap:
        # Few keywords can still multiply out to much work, which only the compiler can tell.
        with _compiling, suppress(SchemaLimitError):
            schema = build(max_steps=_MAX_CHEAP_STEPS)
            return LoadedSchema(schema, False, estimate_bytes(document) + schema.graph.num_pattern_bytes)
    num_bytes = worker.run(_CAPS, _try_schema, build, notations)
    with worker.slot():
        return LoadedSchema(build(), True, estimate_bytes(document) + num_bytes)


def estimate_bytes(document: Any) -> int:
    """The memory of a document's copies as Python objects."""
    return 10_000 + 20 * len(repr(document))


def _try_schema(build: Callable[[], Schema], notations: tuple[Notation, ...]) -> int:
    """Returns how much the process has grown to hold the schema."""
    before = psutil.Process().memory_info().rss
    schema = build()
    num_bytes = psutil.Process().memory_info().rss - before
    for notation in notations if schema.is_satisfiable else ():
        builder = LarkBuilder()
        try_lark(builder.build(schema.add_to(builder, notation)))
    return max(num_bytes, 0)
