"""Picks a mask engine by name: its writer, and the matcher for a spec. Outlines is imported only if it is used."""

from collections.abc import Callable
from functools import partial

from decoding.constraints.cache import CompileCache
from decoding.constraints.constraint import Constraint
from decoding.constraints.llguidance_engine.costly_matcher import costly_matcher
from decoding.constraints.llguidance_engine.matcher import MAX_SHARED_STATES, SharedGrammar
from decoding.constraints.llguidance_engine.writer import GuidanceWriter
from decoding.constraints.spec import ConstraintSpec
from decoding.constraints.writer import WriterFactory
from decoding.vocabulary import Vocabulary

_MAX_CACHED_BYTES = 2**30
# Estimates of memory.
_BYTES_PER_LEXER_STATE = 700
_BYTES_PER_LARK_BYTE = 50
_BYTES_PER_INDEX_BYTE = 4

# What makes a grammar's matchers, and about how many bytes it takes.
_Compiled = tuple[Callable[[], Constraint], int]


def writer_factory(engine: str, vocabulary: Vocabulary) -> WriterFactory:
    if engine == "llguidance":
        return partial(GuidanceWriter, vocabulary)
    from decoding.constraints.outlines_engine.writer import OutlinesWriter

    return partial(OutlinesWriter, vocabulary)


class MatcherCache:
    """Builds matchers from specs. May be called from several threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compiled: CompileCache[_Compiled] = CompileCache(_MAX_CACHED_BYTES, lambda compiled: compiled[1])

    def get(self, spec: ConstraintSpec, cache_scope: str = "") -> Constraint:
        """The caller's own matcher, at the grammar's start. This may compile, so call it off the step loop."""
        if spec.is_costly:
            return costly_matcher(spec.source.decode(), self._vocabulary)
        return self._compiled.get(cache_scope, spec, partial(self._compile, spec))[0]()

    def peek(self, spec: ConstraintSpec, cache_scope: str = "") -> Constraint | None:
        """Like `get`, but only if the spec is compiled already. It does not read the spec's source."""
        compiled = self._compiled.peek(cache_scope, spec)
        return compiled[0]() if compiled else None

    def _compile(self, spec: ConstraintSpec) -> _Compiled:
        if spec.engine == "llguidance":
            num_bytes = _BYTES_PER_LEXER_STATE * MAX_SHARED_STATES + _BYTES_PER_LARK_BYTE * len(spec.source)
            return SharedGrammar(spec.source.decode(), self._vocabulary).matcher, num_bytes
        from decoding.constraints.outlines_engine.matcher import load_matcher

        return load_matcher(spec.source, self._vocabulary).copy, _BYTES_PER_INDEX_BYTE * len(spec.source)
