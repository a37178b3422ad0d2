"""Picks a mask engine by name."""

from collections.abc import Callable
from functools import partial

from decoding.constraints.llguidance_engine.writer import GuidanceWriter
from decoding.constraints.outlines_engine.writer import OutlinesWriter
from decoding.constraints.writer import GrammarWriter
from decoding.vocabulary import Vocabulary

_WRITERS: dict[str, Callable[[Vocabulary], GrammarWriter]] = {"llguidance": GuidanceWriter, "outlines": OutlinesWriter}


def writer_factory(engine: str, vocabulary: Vocabulary) -> Callable[[], GrammarWriter]:
    return partial(_WRITERS[engine], vocabulary)
