"""Prometheus metrics, under vLLM's names where it has one."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from chat_templates.events import Conflict, TurnEnd
from decoding.engine.stats import EngineStats

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Collector):
    def __init__(self, read_stats: Callable[[], EngineStats]) -> None:
        self._read_stats = read_stats
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "tooljig", registry=self.registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, namespace="tooljig", registry=self.registry, buckets=_SECONDS)

        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of finished replies.")
        self._cached_tokens = counter("cached_prompt_tokens", "Of those, read from the prefix cache.")
        self._successes = counter("request_success", "Finished replies.", "finished_reason")
        self._cut_off_calls = counter("cut_off_calls", "Calls dropped because the token limit cut them off.")
        self.resamples = counter("resamples", "Times that a failed check made a reply go back.")
        self._conflicts = counter("conflicts", "Names, keys and values that a schema forbade.", "outcome")
        self.failures = counter("request_failure", "Replies that failed while they were generated.", "code")
        self.first_token_time = histogram(
            "time_to_first_token_seconds", "From the prepared request to its first token."
        )
        self.inter_token_time = histogram(
            "inter_token_latency_seconds", "A step's time over its tokens, for one reply."
        )
        self._reply_time = histogram("e2e_request_latency_seconds", "From the prepared request to its end.")

    def count_reply(self, end: TurnEnd, num_prompt_tokens: int, seconds: float) -> None:
        self._prompt_tokens.inc(num_prompt_tokens)
        self._cached_tokens.inc(end.num_cached_tokens)
        self._successes.labels(end.reason).inc()
        self._cut_off_calls.inc(end.has_dropped_call)
        self._reply_time.observe(seconds)
        self.count_conflicts(end.conflicts)

    def count_conflicts(self, conflicts: Iterable[Conflict]) -> None:
        for conflict in conflicts:
            self._conflicts.labels(conflict.outcome).inc()

    def collect(self) -> Iterator[Metric]:
        stats = self._read_stats()
        counts = stats.counts
        for name, meaning, value in (
            ("num_requests_running", "Replies in the engine's steps.", stats.num_running),
            ("num_requests_waiting", "Replies in the queue.", stats.num_waiting),
            ("kv_cache_usage_perc", "Share of the KV pool that replies hold.", stats.kv_cache_usage),
        ):
            yield GaugeMetricFamily(f"tooljig_{name}", meaning, value)
        for name, meaning, value in (
            ("steps", "Forward passes.", counts.steps),
            ("generation_tokens", "Reply tokens. Over steps, that is tokens per step.", counts.reply_tokens),
            ("drafted_tokens", "Tokens computed on a guess.", counts.drafted_tokens),
            ("accepted_draft_tokens", "Of those, the right ones.", counts.accepted_tokens),
            ("num_preemptions", "Replies that gave up their pages.", stats.num_preemptions),
        ):
            yield CounterMetricFamily(f"tooljig_{name}", meaning, value)
