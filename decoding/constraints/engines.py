"""Picks a mask engine by name: its writer, and the matcher for a spec. Outlines is imported only if it is used."""

from collections.abc import Callable
from functools import partial

from decoding.constraints.cache import CompileCache
from decoding.constraints.constraint import Constraint
from decoding.constraints.llguidance_engine.matcher import Matcher
from decoding.constraints.llguidance_engine.writer import GuidanceWriter
from decoding.constraints.spec import ConstraintSpec
from decoding.constraints.writer import GrammarWriter
from decoding.vocabulary import Vocabulary

_MAX_CACHED_BYTES = 2**30


def writer_factory(engine: str, vocabulary: Vocabulary) -> Callable[[], GrammarWriter]:
    if engine == "llguidance":
        return partial(GuidanceWriter, vocabulary)
    from decoding.constraints.outlines_engine.writer import OutlinesWriter

    return partial(OutlinesWriter, vocabulary)


class MatcherCache:
    """Builds matchers from specs. May be called from several threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._starts: CompileCache[tuple[Constraint, int]] = CompileCache(_MAX_CACHED_BYTES, lambda entry: entry[1])

    def get(self, spec: ConstraintSpec, cache_scope: str = "") -> Constraint:
        """The caller's own matcher, at the grammar's start. This may compile, so call it off the step loop."""
        return self._starts.get(cache_scope, spec, partial(self._build, spec))[0].copy()

    def _build(self, spec: ConstraintSpec) -> tuple[Constraint, int]:
        """A matcher, and about how many bytes it takes."""
        if spec.engine == "llguidance":
            return Matcher.compile(spec.source.decode(), self._vocabulary), 2**23 + 50 * len(spec.source)
        from decoding.constraints.outlines_engine.matcher import IndexMatcher

        return IndexMatcher.load(spec.source, self._vocabulary), 4 * len(spec.source)
