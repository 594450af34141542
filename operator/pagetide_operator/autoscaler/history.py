"""Accumulates observations into a time series of demand.

Work is measured in replica-seconds, so work per second is a replica count. A replica is busy whenever it has
one request, so a step's fixed cost counts only in proportion to its batch or KV cache utilization.
So does the time to read experts, which a full batch shares too.
"""

from bisect import bisect_right
from dataclasses import dataclass
from math import exp
from operator import attrgetter
from typing import NamedTuple

from pagetide.protocol.engine import estimate_active_experts
from pagetide_operator.autoscaler.observation import Observation, ReplicaMetrics

HISTORY_SECONDS = 600
LOAD_SMOOTHING_SECONDS = 40
KV_SMOOTHING_SECONDS = 20
AVERAGING_WINDOW_REQUESTS = 200
QUEUEING_BUDGET_RATIO = 0.7  # Work may be queued for this fraction of the target TTFT.

_DEMAND_WINDOWS_SECONDS = (1, 2, 4, 8, 16, 32, 64)
_MAX_DECAY_PER_SAMPLE = 1 / 30  # of `RequestAverages`, however many requests finish in the sample
_MAX_PREFILL_FRACTION = 0.75  # of a step that also decodes. Follows from the engine's `MAX_ITL_RATIO`.
_NEW_REPLICA_BUSY_SECONDS = 5  # Below this, a replica with no previous metrics is taken to have just started.

_get_time = attrgetter("time")


class Sample(NamedTuple):
    time: float
    running: int
    waiting: int  # in routers and replicas
    kv_cache_usage: float  # summed over the replicas, and smoothed
    offered_load: float = 0.0  # work offered per second, smoothed
    required_replicas: float = 0.0  # the minimum that would have met the target TTFT at this time
    forecast_error: float = 0.0  # `required_replicas` minus the `offered_load` of one startup time earlier
    # Cumulative since the first sample.
    total_work: float = 0.0
    total_arrivals: int = 0


class RequestAverages(NamedTuple):
    """Exponentially decaying sums, whose ratios describe the average recent request."""

    work: float = 0.0
    requests: float = 0.0
    request_seconds: float = 0.0

    @property
    def work_per_request(self) -> float:
        return self.work / max(self.requests, 1)

    @property
    def full_batch_size(self) -> float:
        """The concurrent requests of a fully utilized replica."""
        return max(1, self.request_seconds / self.work) if self.work else 1


class _Deltas(NamedTuple):
    """Changes between two observations, summed over the pool."""

    work: float
    finished: int
    running: int
    waiting: int


@dataclass(frozen=True)
class History:
    last_observation: Observation
    samples: tuple[Sample, ...]  # about one per second, oldest first
    averages: RequestAverages = RequestAverages()  # noqa: RUF009 (a tuple)

    @classmethod
    def from_observation(cls, observation: Observation) -> History:
        sample = Sample(
            observation.time, observation.running, observation.waiting, observation.total_kv_cache_usage
        )
        return cls(observation, (sample,))

    @property
    def latest(self) -> Sample:
        return self.samples[-1]

    def get_sample(self, min_age: float) -> Sample:
        """The latest sample that is at least `min_age` seconds old, or else the oldest."""
        return self.samples[self._find_index(self.latest.time - min_age)]

    def get_window(self, seconds: float) -> tuple[Sample, ...]:
        return self.samples[self._find_index(self.latest.time - seconds) :]

    def compute_arrival_rate(self, seconds: float) -> float:
        start, end = self.get_sample(seconds), self.latest
        return max(0, end.total_arrivals - start.total_arrivals) / max(seconds, end.time - start.time)

    def with_observation(self, observation: Observation) -> History:
        time, previous = observation.time, self.latest
        elapsed = time - previous.time
        running, waiting = observation.running, observation.waiting
        deltas = _compute_deltas(self.last_observation, observation)

        # A running request counts as half finished, here and in `offered_work`.
        decay = exp(-min(deltas.finished / AVERAGING_WINDOW_REQUESTS, _MAX_DECAY_PER_SAMPLE))
        averages = RequestAverages(
            work=decay * self.averages.work + deltas.work,
            requests=decay * self.averages.requests + deltas.finished + deltas.running / 2,
            request_seconds=decay * self.averages.request_seconds + running * elapsed,
        )
        arrivals = deltas.finished + deltas.running + deltas.waiting
        if self.last_observation.waiting_in_routers and observation.waiting_in_routers:
            # With a backlog, the completed work may have arrived long ago.
            offered_work = arrivals * averages.work_per_request
        else:  # The completed work, plus the growth in outstanding work.
            offered_work = deltas.work + (deltas.waiting + deltas.running / 2) * averages.work_per_request
        total_work = previous.total_work + offered_work

        queueing_budget = QUEUEING_BUDGET_RATIO * observation.targets.target_ttft_seconds
        window_starts = (self.get_sample(window - elapsed) for window in _DEMAND_WINDOWS_SECONDS)
        required_replicas = max(
            (total_work - start.total_work) / (time - start.time + queueing_budget) for start in window_starts
        )
        required_replicas = min(required_replicas, (running + waiting) / averages.full_batch_size)
        forecast = self.get_sample(observation.startup_seconds - elapsed).offered_load
        sample = Sample(
            time=time,
            running=running,
            waiting=waiting,
            kv_cache_usage=_update_ema(
                previous.kv_cache_usage, observation.total_kv_cache_usage, elapsed / KV_SMOOTHING_SECONDS
            ),
            offered_load=_update_ema(
                previous.offered_load, offered_work / elapsed, elapsed / LOAD_SMOOTHING_SECONDS
            ),
            required_replicas=required_replicas,
            forecast_error=required_replicas - forecast,
            total_work=total_work,
            total_arrivals=previous.total_arrivals + arrivals,
        )
        return History(observation, (*self.get_window(HISTORY_SECONDS), sample), averages)

    def _find_index(self, time: float) -> int:
        return max(0, bisect_right(self.samples, time, key=_get_time) - 1)


def _compute_deltas(before: Observation, after: Observation) -> _Deltas:
    """A pod that reports again after a failed scrape contributes no change."""
    elapsed = after.time - before.time
    has_backlog = bool(before.waiting_in_routers and after.waiting_in_routers)
    work, finished, running, waiting = 0.0, 0, 0, 0
    for name, current in after.replica_metrics.items():
        previous = before.replica_metrics.get(name)
        if previous is None or previous.busy_seconds > current.busy_seconds:
            previous = ReplicaMetrics() if current.busy_seconds < _NEW_REPLICA_BUSY_SECONDS else current
        # The counter advances when a step ends, so one long step can exceed the interval.
        busy_seconds = min(current.busy_seconds - previous.busy_seconds, 2 * elapsed)
        if has_backlog or min(previous.waiting, current.waiting) > 1:  # saturated
            work += busy_seconds
        else:
            work += _estimate_work(current, previous, busy_seconds)
        finished += max(0, current.finished - previous.finished)
        running += current.running - previous.running
        waiting += current.waiting - previous.waiting
    for name, queue in after.queue_metrics.items():
        waiting += queue.waiting - before.queue_metrics.get(name, queue).waiting
    return _Deltas(work, finished, running, waiting)


def _estimate_work(replica: ReplicaMetrics, previous: ReplicaMetrics, busy_seconds: float) -> float:
    steps, expert_seconds = replica.steps - previous.steps, replica.expert_seconds - previous.expert_seconds
    fixed_seconds = min(busy_seconds, steps * replica.seconds_per_step)
    compute_seconds = max(0, busy_seconds - fixed_seconds - expert_seconds)
    utilization = max(replica.kv_cache_usage, replica.running / replica.max_num_seqs)
    if utilization:
        active_experts = estimate_active_experts(replica.running / utilization, min(1, replica.expert_ratio))
        fixed_seconds += steps * replica.seconds_per_all_experts * active_experts
    work = max(compute_seconds / _MAX_PREFILL_FRACTION, compute_seconds + fixed_seconds * utilization)
    return min(busy_seconds, work)


def _update_ema(mean: float, value: float, weight: float) -> float:
    return mean + (value - mean) * min(1, weight)
