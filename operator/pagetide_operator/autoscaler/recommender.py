"""Computes a replica count from each scaling signal. `policy` takes the maximum."""

from math import sqrt
from typing import NamedTuple

from pagetide_operator.autoscaler.history import HISTORY_SECONDS, History
from pagetide_operator.autoscaler.observation import Observation

NUM_OUTLIERS = 12  # The baseline ignores this many of the highest samples in a full history.
BURSTY_PEAK_RATIO = 1.5  # Traffic is bursty if `required_replicas` has exceeded this multiple of its mean.
MIN_RATE_WINDOW_SECONDS = 5
DRAIN_SECONDS = 20  # New replicas must drain a backlog within this time plus half the startup time.
COOLDOWN_SECONDS = 10  # The time after new replicas are ready until the metrics reflect them.


class Recommendation(NamedTuple):
    replicas: float = 0.0
    reason: str = ""  # Published in Events and `status.lastScale`.


class Recommender:
    def __init__(self, observation: Observation, history: History) -> None:
        self._observation, self._history, self._targets = observation, history, observation.targets
        self._num_ready = len(observation.replica_metrics)
        self._startup_seconds = observation.startup_seconds
        self._samples = history.get_window(self._targets.get_scale_down_delay(HISTORY_SECONDS))
        # A short history is unlikely to contain the true peak, so fewer of its samples are ignored.
        self._num_outliers = int(NUM_OUTLIERS * min(1, len(self._samples) / HISTORY_SECONDS) ** 2)

    def recommend_for_bursts(self) -> Recommendation:
        """The current load plus the recent peak forecast error, capped at the recent peak requirement."""
        peak_required = sorted([sample.required_replicas for sample in self._samples])[~self._num_outliers]
        peak_error = sorted([sample.forecast_error for sample in self._samples])[~self._num_outliers]
        replicas = min(peak_required, self._history.latest.offered_load + max(0, peak_error))
        return Recommendation(replicas, f"recent traffic needed {replicas:.1f} replicas to be on time")

    def recommend_for_kv_cache(self) -> Recommendation:
        if len(self._history.samples) < 2:  # The first sample can be too low, and cause a second scale-up.
            return Recommendation()
        latest = self._history.latest
        replicas = latest.kv_cache_usage * 100 / self._targets.target_kv_cache_utilization
        return Recommendation(min(replicas, latest.running), "KV use is over its target")

    def recommend_for_backlog(self, scale_up_time: float) -> Recommendation:
        """Enough for the arrival rate, and to drain the backlog projected for when new replicas are ready."""
        observation, target_ttft = self._observation, self._targets.target_ttft_seconds
        work_per_request = self._history.averages.work_per_request
        if not work_per_request or (backlog := self._estimate_backlog()) <= self._num_ready * target_ttft / 2:
            return Recommendation()
        offered_load = self._forecast_arrival_rate() * work_per_request
        seconds_until_ready = self._startup_seconds
        if observation.has_pending_replicas:
            seconds_until_ready = max(0, scale_up_time + self._startup_seconds - observation.time)
        projected_backlog = backlog + (offered_load - self._num_ready) * seconds_until_ready
        drain_seconds = DRAIN_SECONDS + self._startup_seconds / 2
        replicas = offered_load + projected_backlog / drain_seconds if projected_backlog > 0 else 0
        return Recommendation(
            max(1, min(replicas, observation.running + observation.waiting)),
            f"arrivals need {offered_load:.1f} replicas, and the queue is "
            f"{backlog / max(1, self._num_ready):.0f} s long (target {target_ttft:g} s)",
        )

    def recommend_for_queue_depth(self, cooldown_end: float) -> Recommendation:
        """The demand of closed-loop clients shows as a persistent queue, not in the arrival rate."""
        observation, latest = self._observation, self._history.latest
        target_depth = self._targets.target_queue_depth
        threshold = target_depth * observation.replicas
        if not self._num_ready or latest.waiting <= threshold or observation.has_pending_replicas:
            return Recommendation()
        may_be_transient = latest.time < cooldown_end or self._is_bursty()
        window_seconds = max(1, self._startup_seconds * may_be_transient)
        samples = self._history.get_window(window_seconds)
        min_waiting = min(sample.waiting for sample in samples)
        is_draining = latest.waiting < 0.9 * samples[0].waiting
        if is_draining or min_waiting <= threshold or latest.time - samples[0].time < window_seconds:
            return Recommendation()
        batch_size = max(1, *(replica.running for replica in observation.replica_metrics.values()))
        replicas = (latest.running + min_waiting) / (batch_size + target_depth)
        return Recommendation(replicas, f"the queue stands over its target of {target_depth} a replica")

    def recommend_for_cold_start(self) -> Recommendation:
        """Before any request has been measured, `max_num_seqs` is the only known limit on a replica."""
        observation, target_depth = self._observation, self._targets.target_queue_depth
        if (
            self._num_ready
            or self._history.averages.requests >= 1
            or observation.is_failing
            or not observation.max_num_seqs
        ):
            return Recommendation()
        return Recommendation(
            observation.waiting / (observation.max_num_seqs + target_depth),
            f"a replica runs at most {observation.max_num_seqs} at once, and {target_depth} may wait for it",
        )

    def recommend_for_queued_tokens(self) -> Recommendation:
        """Applies only to a pool with `target_queued_tokens`."""
        target = self._observation.target_queued_tokens
        if not target or not self._num_ready or not self._history.get_sample(min_age=1).waiting:
            return Recommendation()
        tokens, latest = self._observation.waiting_tokens, self._history.latest
        if tokens <= target * self._observation.replicas:
            return Recommendation()
        return Recommendation(
            min(tokens / target, latest.running + latest.waiting),
            f"{tokens:,} prompt tokens wait (target {target:,} a replica)",
        )

    def _estimate_backlog(self) -> float:
        """The queued work: from the request count, or from prompt tokens if prompts are unusually long."""
        observation = self._observation
        seconds_per_token = min(
            (replica.seconds_per_token for replica in observation.replica_metrics.values()), default=0
        )
        return max(
            observation.waiting * self._history.averages.work_per_request,
            observation.waiting_tokens * seconds_per_token,
        )

    def _forecast_arrival_rate(self) -> float:
        """The requests per second expected once new replicas are ready."""
        compute_rate = self._history.compute_arrival_rate
        # The window is long enough that no single request dominates it.
        window_seconds = max(MIN_RATE_WINDOW_SECONDS, 10 * self._history.averages.work_per_request)
        if self._is_bursty():
            return compute_rate(max(window_seconds, 2 * self._startup_seconds))
        # A shorter window counts at its lower confidence bound: three Poisson standard deviations.
        lower_bounds = (
            compute_rate(seconds) - 3 * sqrt(compute_rate(seconds) / seconds) for seconds in (2, 4, 8, 16)
        )
        return max(compute_rate(window_seconds), *lower_bounds)

    def _is_bursty(self) -> bool:
        """A burst in progress is excluded, because it may be a lasting increase."""
        first, last = self._samples[0], self._samples[-1]
        mean_load = (last.total_work - first.total_work) / max(1, last.time - first.time)
        threshold = BURSTY_PEAK_RATIO * max(1, mean_load)
        cutoff_time = last.time - self._startup_seconds - COOLDOWN_SECONDS
        num_peaks = sum(
            sample.required_replicas > threshold and sample.time < cutoff_time for sample in self._samples
        )
        return num_peaks > self._num_outliers
