"""Decides a pool's replica count. Pure: the time and the state are arguments.

A burst shorter than the startup time ends before a new replica is ready. So the pool keeps a baseline that
would have met the target TTFT on recent traffic, and scales above it only for load that will outlast a
startup. Each recommendation is a total to compare with the desired count, so starting replicas are capacity.
"""

from dataclasses import dataclass, replace
from math import ceil, inf
from typing import NamedTuple

from pagetide_operator.autoscaler.history import HISTORY_SECONDS, History
from pagetide_operator.autoscaler.observation import Observation
from pagetide_operator.autoscaler.recommender import COOLDOWN_SECONDS, Recommender

SCALE_TO_ZERO_SECONDS = 300
MAX_OBSERVATION_INTERVAL = 10  # A longer interval could miss a burst, so it resets the history.
MIN_SAMPLE_INTERVAL = 0.5  # Rates over a shorter interval are noise.
# Hysteresis against flapping: scale down only to the baseline plus this headroom.
HEADROOM_FACTOR, HEADROOM_REPLICAS = 1.06, 0.22
STABILIZATION_SECONDS = 55  # The scale-down stabilization window is this plus the startup time.
SCALE_DOWN_COOLDOWN_SECONDS = 30
PENDING_SCALE_UP_RATIO = 1.2  # While replicas are starting, scale up again only by more than this ratio.


class Peak(NamedTuple):
    """A replica count within the stabilization window."""

    expiry_time: float
    replicas: int


@dataclass(frozen=True)
class State:
    history: History | None = None
    previous_observation: Observation | None = None
    peaks: tuple[Peak, ...] = ()  # largest first
    history_start_time: float = -inf
    initial_replicas: int = 0  # the replica count at `history_start_time`
    last_active_time: float = -inf
    scale_up_time: float = -inf  # when the first of the pending replicas was requested
    cooldown_end: float = -inf  # when the metrics will reflect the latest change


class Decision(NamedTuple):
    replicas: int
    reason: str  # Published in Events and `status.lastScale`.
    state: State


def compute_scaling_decision(observation: Observation, state: State) -> Decision:
    now, targets, current = observation.time, observation.targets, observation.replicas
    history, state = _record_observation(observation, state)
    recommender = Recommender(observation, history)
    baseline = max(recommender.recommend_for_bursts(), recommender.recommend_for_kv_cache())
    reactive = max(
        recommender.recommend_for_backlog(state.scale_up_time),
        recommender.recommend_for_queue_depth(state.cooldown_end),
        recommender.recommend_for_cold_start(),
        recommender.recommend_for_queued_tokens(),
    )
    required = max(baseline, reactive)
    state = _record_peak(observation, state, baseline.replicas)
    stabilized = _get_stabilized_replicas(observation, state)
    window_seconds = _get_stabilization_window(observation)
    idle_seconds = now - state.last_active_time
    is_idle = idle_seconds > 0 and idle_seconds >= targets.get_scale_down_delay(SCALE_TO_ZERO_SECONDS)
    scale_up_ratio = PENDING_SCALE_UP_RATIO if observation.has_pending_replicas else 1
    can_scale_down = (
        not reactive.replicas
        and observation.waiting <= targets.target_queue_depth * len(observation.replica_metrics)
        and now > state.cooldown_end
    )

    if current == 0:
        desired, reason = int(idle_seconds == 0), "woken by a request"
    elif targets.min_replicas == 0 and is_idle:
        desired, reason = 0, f"no request for {idle_seconds:.0f} s"
    elif _round_up(required.replicas / scale_up_ratio) > current:
        desired, reason = _round_up(required.replicas), f"{_format_signals(observation)}; {required.reason}"
    elif stabilized < current and can_scale_down:
        desired, reason = stabilized, f"spare for {window_seconds:.0f} s; now {_format_signals(observation)}"
    else:
        desired, reason = current, _format_signals(observation)

    replicas, reason = _clamp_replicas(observation, desired, reason)
    if replicas == 0 < current:  # Discard the history, or the next request would restore every replica.
        history = replace(history, samples=(history.latest,))
        state = replace(state, history=history, peaks=(), history_start_time=now, initial_replicas=0)
    elif replicas > current:
        state = replace(
            state,
            scale_up_time=state.scale_up_time if observation.has_pending_replicas else now,
            cooldown_end=now + observation.startup_seconds + COOLDOWN_SECONDS,
        )
    elif replicas < current:
        state = replace(state, cooldown_end=now + min(SCALE_DOWN_COOLDOWN_SECONDS, window_seconds))
    return Decision(replicas, reason if replicas == current else f"{current} -> {replicas}: {reason}", state)


def _record_observation(observation: Observation, state: State) -> tuple[History, State]:
    now, history = observation.time, state.history
    is_reset = history is None or now - history.latest.time > MAX_OBSERVATION_INTERVAL
    if history is None or is_reset:
        history = History.from_observation(observation)
        state = replace(state, history_start_time=now, initial_replicas=observation.replicas)
    elif now - history.latest.time >= MIN_SAMPLE_INTERVAL:
        history = history.with_observation(observation)
    # The first replica is never idle while it starts. Otherwise a model whose startup time exceeds the
    # clients' timeout would never serve.
    is_first_starting = not observation.replica_metrics and not observation.is_failing
    may_be_active = observation.replicas > 0 and (
        is_reset or observation.has_missing_metrics or is_first_starting
    )
    is_active = may_be_active or _has_traffic(observation, state.previous_observation)
    return history, replace(
        state,
        history=history,
        previous_observation=observation,
        last_active_time=now if is_active else state.last_active_time,
    )


def _record_peak(observation: Observation, state: State, baseline: float) -> State:
    """Maintains `state.peaks` as a sliding-window maximum of the baseline plus headroom."""
    replicas = ceil(baseline * HEADROOM_FACTOR + HEADROOM_REPLICAS) if baseline > 1 else 1
    if observation.has_missing_metrics:
        replicas = max(replicas, observation.replicas)
    expiry_time = observation.time + _get_stabilization_window(observation)
    higher_peaks = (
        Peak(min(peak.expiry_time, expiry_time), peak.replicas)
        for peak in state.peaks
        if observation.time < peak.expiry_time and peak.replicas > replicas
    )
    return replace(state, peaks=(*higher_peaks, Peak(expiry_time, replicas)))


def _get_stabilized_replicas(observation: Observation, state: State) -> int:
    """The lower bound for a scale-down. It includes `initial_replicas` until the history is full."""
    history_seconds = observation.time - state.history_start_time
    is_history_full = history_seconds >= observation.targets.get_scale_down_delay(HISTORY_SECONDS)
    return max(state.peaks[0].replicas, 0 if is_history_full else state.initial_replicas)


def _get_stabilization_window(observation: Observation) -> float:
    return observation.targets.get_scale_down_delay(STABILIZATION_SECONDS + observation.startup_seconds)


def _clamp_replicas(observation: Observation, desired: int, reason: str) -> tuple[int, str]:
    current, targets = observation.replicas, observation.targets
    replicas = min(max(desired, targets.min_replicas), targets.max_replicas)
    if current < replicas and desired < replicas:
        return replicas, f"minReplicas is {replicas}"
    if current > replicas and desired > replicas:
        return replicas, f"maxReplicas is {replicas}"
    if replicas == 0 and not observation.is_routed:
        return 1, "no router could hold a request"
    return replicas, reason


def _format_signals(observation: Observation) -> str:
    kv_cache_usage = observation.total_kv_cache_usage / max(len(observation.replica_metrics), 1)
    target = observation.targets.target_kv_cache_utilization
    return f"KV {kv_cache_usage:.0%} (target {target}%), {observation.waiting} waiting"


def _has_traffic(observation: Observation, previous: Observation | None) -> bool:
    """Whether any request is running or waiting, or a router accepted one since `previous`."""
    previous_queues = previous.queue_metrics if previous else {}
    return bool(observation.running or observation.waiting) or any(
        queue.in_flight or queue.accepted not in (0, previous_queues.get(name, queue).accepted)
        for name, queue in observation.queue_metrics.items()
    )


def _round_up(replicas: float) -> int:
    """`ceil`, ignoring floating-point error."""
    return ceil(round(replicas, 6))
