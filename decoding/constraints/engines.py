"""Picks a mask engine by name."""

from collections.abc import Callable
from functools import partial

from decoding.constraints.llguidance_engine.writer import GuidanceWriter
from decoding.constraints.writer import GrammarWriter
from decoding.vocabulary import Vocabulary


def writer_factory(engine: str, vocabulary: Vocabulary) -> Callable[[], GrammarWriter]:
    if engine == "llguidance":
        return partial(GuidanceWriter, vocabulary)
    from decoding.constraints.outlines_engine.writer import OutlinesWriter  # loaded only where it is used

    return partial(OutlinesWriter, vocabulary)
