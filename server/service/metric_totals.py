"""Adds up the metrics of several fronts. prometheus_client's own multiprocess mode would keep files on disk."""

from collections.abc import Sequence
from typing import NamedTuple

from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from server.service.turns import TurnService


class Snapshot(NamedTuple):
    report_number: int  # of the last report that this front has had from the engine
    of_engine: list[Metric]
    of_front: list[Metric]


class FrontMetrics:
    def __init__(self, service: TurnService) -> None:
        self._service = service
        self._engine_names = {metric.name for metric in service.metrics.collect()}

    def snapshot(self) -> Snapshot:
        snapshot = Snapshot(self._service.engine.report_number, [], [])
        for metric in self._service.metrics.registry.collect():
            is_of_engine = metric.name in self._engine_names or metric.name.startswith("tooljig_engine_")
            (snapshot.of_engine if is_of_engine else snapshot.of_front).append(metric)
        return snapshot


class MetricTotals(Collector):
    def __init__(self, fronts: Sequence[FrontMetrics]) -> None:
        self._fronts = fronts

    def collect(self) -> list[Metric]:
        snapshots = [front.snapshot() for front in self._fronts]
        by_name: dict[str, list[Metric]] = {}
        for snapshot in snapshots:
            for metric in snapshot.of_front:
                by_name.setdefault(metric.name, []).append(metric)
        newest = max(snapshots, key=lambda snapshot: snapshot.report_number)
        return [*newest.of_engine, *map(_total, by_name.values())]


def _total(metrics: list[Metric]) -> Metric:
    samples: dict[tuple[object, ...], Sample] = {}
    for sample in (sample for metric in metrics for sample in metric.samples):
        key = sample.name, *sample.labels.items()
        if earlier := samples.get(key):
            combine = min if sample.name.endswith(("_created", "_start_time_seconds")) else sum
            sample = sample._replace(value=combine([earlier.value, sample.value]))
        samples[key] = sample
    metrics[0].samples = list(samples.values())
    return metrics[0]
