"""Prometheus metrics for custom collectors, which read plain attributes when they are scraped."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

LATENCY_BUCKETS = [
    *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1, 1.5, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
]


def create_metric[Family: (CounterMetricFamily, GaugeMetricFamily)](
    family_type: type[Family], name: str, documentation: str, value: float, labels: Mapping[str, str]
) -> Family:
    """Return a metric family with one labeled sample."""
    family = family_type(name, documentation, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family


class Histogram:
    """`prometheus_client.Histogram` takes two locks and a linear search: too slow to call for each token."""

    def __init__(self, name: str, documentation: str, buckets: Sequence[float] = LATENCY_BUCKETS) -> None:
        self._name = name
        self._documentation = documentation
        self._upper_bounds = [float(bound) for bound in buckets]
        self._counts = [0] * (len(buckets) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._upper_bounds, value)] += 1
        self._sum += value

    def collect(self, labels: Mapping[str, str]) -> HistogramMetricFamily:
        buckets = zip([*map(str, self._upper_bounds), "+Inf"], accumulate(self._counts), strict=True)
        family = HistogramMetricFamily(self._name, self._documentation, labels=list(labels))
        family.add_metric(list(labels.values()), list(buckets), self._sum)
        return family
