"""The engine's figures, as plain data for the metrics."""

from dataclasses import dataclass


@dataclass
class EngineCounts:
    """Totals since the start."""

    steps: int = 0
    computed_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of the drafted ones
    reply_tokens: int = 0


@dataclass(frozen=True)
class EngineStats:
    num_running: int
    num_waiting: int
    kv_cache_usage: float  # from 0 to 1
    num_preemptions: int
    counts: EngineCounts
