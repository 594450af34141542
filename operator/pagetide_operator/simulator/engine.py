"""The simulated engine: the scheduler's rules applied to token counts. Compiled with numba, for speed.

An engine's requests form a queue, linked by `next`. The first `running` of them hold KV cache.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from pagetide.engine.cost_model import MAX_ITL_RATIO, MIN_EXPERT_ITL_RATIO, MIN_PREFILL_TOKENS, MIN_TARGET_ITL
from pagetide.protocol.engine import estimate_active_experts

NO_INDEX = -1
_BLOCK_SIZE = 16
_estimate_active_experts = njit(estimate_active_experts)

type Record = Any  # one element of a structured array


class Hardware(NamedTuple):
    """One replica's cost model, in seconds as in `StepCost`, and its limits."""

    per_step: float
    per_token: float
    per_kv_token: float
    per_attention_pair: float
    per_sequence: float
    per_all_experts: float
    expert_ratio: float
    kv_tokens: int
    max_num_seqs: int
    max_num_batched_tokens: int


class Engine(NamedTuple):
    id: int
    creation_time: float
    ready_time: float
    clock: float  # when the current step ends, or the last one ended
    is_stepping: bool = True  # Startup counts as a step.
    is_draining: bool = False
    head: int = NO_INDEX
    tail: int = NO_INDEX
    running: int = 0
    waiting: int = 0
    waiting_tokens: int = 0
    prompt_tokens: int = 0  # not yet computed, of running and waiting requests
    kv_tokens: int = 0
    step_seconds: float = 0.0
    step_expert_seconds: float = 0.0  # a part of `step_seconds`
    # Fast path: most steps only decode one token for each running request, so requests are updated lazily.
    remaining_fast_steps: int = 0
    unapplied_fast_steps: int = 0
    # Counters since the start.
    busy_seconds: float = 0.0
    expert_seconds: float = 0.0
    steps: int = 0
    finished: int = 0
    tokens_computed: int = 0
    cache_queries: int = 0
    cache_hits: int = 0
    request_seconds: float = 0.0  # since the last `collect_pool_metrics`


class Request(NamedTuple):
    arrival: float
    prompt_tokens: int
    output_tokens: int
    prefix_parent: int  # the latest earlier request that shares its longest known prefix
    prefix_tokens: int  # the length of that prefix
    length: int  # the prompt and the output so far
    computed: int = 0
    next: int = NO_INDEX
    first_token_time: float = np.inf
    engine_id: int = NO_INDEX  # of the engine that computed its prompt
    cached_at: int = 0  # that engine's `tokens_computed` at the time


class PoolMetrics(NamedTuple):
    """Sums over the ready engines."""

    ready: int
    kv_tokens: int
    running: int
    waiting: int
    waiting_tokens: int
    request_seconds: float  # since the last `collect_pool_metrics`


def to_structured_array(row_type: Any, rows: list[Any]) -> np.ndarray:
    """Converts named tuples to an array that compiled code can mutate."""
    return np.array(rows, np.dtype(list(row_type.__annotations__.items()), align=True))


@njit(cache=True)
def submit_request(
    engines: np.ndarray, requests: np.ndarray, hardware: np.ndarray, engine_index: int, index: int, now: float
) -> None:
    engine = engines[engine_index]
    if engine.head == NO_INDEX:
        engine.head = index
    else:
        requests[engine.tail].next = index
    engine.tail, engine.remaining_fast_steps = index, 0
    engine.waiting += 1
    engine.waiting_tokens += requests[index].prompt_tokens
    engine.prompt_tokens += requests[index].prompt_tokens
    if not engine.is_stepping:
        engine.clock = now
        _schedule_step(engine, requests, hardware[0])


@njit(cache=True)
def run_until(engines: np.ndarray, requests: np.ndarray, hardware: np.ndarray, end_time: float) -> None:
    for engine in engines:
        while engine.is_stepping and engine.clock <= end_time:
            _run_step(engine, requests, hardware[0])


@njit(cache=True)
def run_until_load_changes(
    engines: np.ndarray, requests: np.ndarray, hardware: np.ndarray, end_time: float
) -> float:
    """Like `run_until`, but stops as soon as an engine may have more capacity. Returns the time."""
    while True:
        earliest, now = NO_INDEX, end_time
        for index in range(len(engines)):
            if engines[index].is_stepping and engines[index].clock <= now:
                earliest, now = index, engines[index].clock
        if earliest == NO_INDEX:
            return end_time
        engine = engines[earliest]
        before = engine.running, engine.waiting
        _run_step(engine, requests, hardware[0])
        if not engine.is_stepping or before != (engine.running, engine.waiting):
            return now


@njit(cache=True)
def dispatch_least_loaded(
    engines: np.ndarray, requests: np.ndarray, hardware: np.ndarray, index: int, end_time: float
) -> int:
    """Sends each request from `index` on to the least loaded ready engine. Returns the first unsent index."""
    first_ready_time = np.inf
    for engine in engines:
        if not engine.is_draining:
            first_ready_time = min(first_ready_time, engine.ready_time)
    while index < len(requests):
        now = max(requests[index].arrival, first_ready_time)
        if now > end_time:
            break
        run_until(engines, requests, hardware, now)
        best, min_load = NO_INDEX, np.inf
        for offset in range(len(engines)):
            candidate = (index + offset) % len(engines)  # Break ties round-robin.
            engine = engines[candidate]
            load = engine.running + engine.waiting
            if engine.ready_time <= now and not engine.is_draining and load < min_load:
                best, min_load = candidate, load
        submit_request(engines, requests, hardware, best, index, now)
        index += 1
    run_until(engines, requests, hardware, end_time)
    return index


@njit(cache=True)
def collect_pool_metrics(engines: np.ndarray, now: float) -> tuple[int, int, int, int, int, float]:
    """Returns the fields of `PoolMetrics`, and resets `request_seconds`."""
    ready = kv_tokens = running = waiting = waiting_tokens = 0
    request_seconds = 0.0
    for engine in engines:
        request_seconds += engine.request_seconds
        engine.request_seconds = 0.0
        if engine.ready_time <= now and not engine.is_draining:
            ready += 1
            kv_tokens += engine.kv_tokens
            running += engine.running
            waiting += engine.waiting
            waiting_tokens += engine.waiting_tokens
    return ready, kv_tokens, running, waiting, waiting_tokens, request_seconds


@njit(cache=True)
def collect_load_reports(
    engines: np.ndarray, last_reports: np.ndarray, kv_tokens: int, max_free_kv_tokens: int, now: float
) -> list[tuple[int, tuple[int, int, int, int]]]:
    """Returns (index, report) for each ready engine whose row of `last_reports` is stale, and updates it.

    A report is (sequences, free KV tokens up to `max_free_kv_tokens`, waiting tokens, prompt tokens).
    """
    changed = []
    for index in range(len(engines)):
        engine, last = engines[index], last_reports[index]
        free_kv_tokens = min(kv_tokens - engine.kv_tokens, max_free_kv_tokens)
        report = engine.running + engine.waiting, free_kv_tokens, engine.waiting_tokens, engine.prompt_tokens
        if (
            engine.ready_time <= now
            and not engine.is_draining
            and report != (last[0], last[1], last[2], last[3])
        ):
            last[0], last[1], last[2], last[3] = report
            changed.append((index, report))
    return changed


@njit(cache=True, inline="always")
def _run_step(engine: Record, requests: np.ndarray, hardware: Record) -> None:
    """Finishes the current step, and schedules the next."""
    if engine.running:
        engine.busy_seconds += engine.step_seconds
        engine.expert_seconds += engine.step_expert_seconds
        engine.request_seconds += engine.step_seconds * (engine.running + engine.waiting)
        engine.steps += 1
    if engine.remaining_fast_steps:
        engine.remaining_fast_steps -= 1
        engine.unapplied_fast_steps += 1
        engine.kv_tokens += engine.running
        engine.tokens_computed += engine.running
        engine.step_seconds += hardware.per_kv_token * engine.running
        engine.clock += engine.step_seconds
    else:
        _finish_step(engine, requests)
        _schedule_step(engine, requests, hardware)


@njit(cache=True)
def _finish_step(engine: Record, requests: np.ndarray) -> None:
    previous, index = NO_INDEX, engine.head
    fast_steps, engine.unapplied_fast_steps = engine.unapplied_fast_steps, 0
    for _ in range(engine.running):
        request = requests[index]
        request.computed += fast_steps
        request.length += fast_steps
        if request.computed == request.length:
            if request.length == request.prompt_tokens:
                request.first_token_time = engine.clock
                request.engine_id, request.cached_at = engine.id, engine.tokens_computed
            request.length += 1
        if request.length < request.prompt_tokens + request.output_tokens:
            previous = index
        else:
            engine.running -= 1
            engine.finished += 1
            if previous == NO_INDEX:
                engine.head = request.next
            else:
                requests[previous].next = request.next
            if engine.tail == index:
                engine.tail = previous
        index = request.next


@njit(cache=True)
def _schedule_step(engine: Record, requests: np.ndarray, hardware: Record) -> None:
    """Schedules decodes, then chunked prefills in queue order until the token budget is spent."""
    kv_tokens = decodes = 0
    tokens_before = engine.tokens_computed
    seconds, index, fast_steps = hardware.per_step, engine.head, hardware.kv_tokens
    while decodes < engine.running:
        request = requests[index]
        if request.length - request.computed > 1 or kv_tokens + request.length > hardware.kv_tokens:
            break
        kv_tokens += request.length
        seconds += _compute_tokens(engine, request, 1, hardware)
        remaining = request.prompt_tokens + request.output_tokens - request.length
        fast_steps = min(fast_steps, remaining - 1 if remaining < request.output_tokens else 0)
        decodes, index = decodes + 1, request.next

    budget = hardware.max_num_batched_tokens - decodes
    if decodes and index != NO_INDEX:
        decode_seconds = seconds + _compute_expert_seconds(decodes, hardware)
        fixed_seconds = seconds + hardware.per_all_experts  # a chunk reads nearly every expert
        target_itl = max(MAX_ITL_RATIO * decode_seconds, MIN_EXPERT_ITL_RATIO * fixed_seconds, MIN_TARGET_ITL)
        prefill_seconds = target_itl - fixed_seconds
        per_token = hardware.per_token + hardware.per_attention_pair * requests[index].computed
        budget = min(budget, max(int(prefill_seconds / per_token), MIN_PREFILL_TOKENS))

    running, was_running, engine.prompt_tokens = decodes, engine.running, 0
    while index != NO_INDEX and running < hardware.max_num_seqs:
        request, is_new = requests[index], running >= was_running
        reserved = _BLOCK_SIZE * running if is_new else 0
        if kv_tokens + request.length + reserved > hardware.kv_tokens or (is_new and budget <= 0):
            break
        if is_new:
            engine.waiting -= 1
            engine.waiting_tokens -= request.prompt_tokens
            request.computed = _count_cached_tokens(engine, requests, request, hardware)
            engine.cache_queries += request.length
            engine.cache_hits += request.computed
        num_tokens = max(0, min(budget, request.length - request.computed))
        seconds += _compute_tokens(engine, request, num_tokens, hardware) if num_tokens else 0.0
        engine.prompt_tokens += request.length - request.computed
        kv_tokens += request.length
        budget -= num_tokens
        running, index = running + 1, request.next

    for _ in range(running, was_running):  # The KV cache is full: preempt the last running requests.
        engine.waiting += 1
        engine.waiting_tokens += requests[index].prompt_tokens
        index = requests[index].next
    engine.prompt_tokens += engine.waiting_tokens
    engine.running, engine.kv_tokens, engine.is_stepping = running, kv_tokens, running > 0
    if running:
        is_decode_only = running == decodes == was_running
        steps_until_full = (hardware.kv_tokens - kv_tokens) // running
        engine.remaining_fast_steps = min(fast_steps, steps_until_full) if is_decode_only else 0
        engine.step_expert_seconds = _compute_expert_seconds(engine.tokens_computed - tokens_before, hardware)
        engine.step_seconds = seconds + engine.step_expert_seconds
        engine.clock += engine.step_seconds


@njit(cache=True, inline="always")
def _compute_expert_seconds(num_tokens: int, hardware: Record) -> float:
    return hardware.per_all_experts * _estimate_active_experts(num_tokens, hardware.expert_ratio)


@njit(cache=True, inline="always")
def _compute_tokens(engine: Record, request: Record, num_tokens: int, hardware: Record) -> float:
    """Advances `request` by `num_tokens`, and returns their cost in seconds."""
    start, end = request.computed, request.computed + num_tokens
    request.computed = end
    engine.tokens_computed += num_tokens
    pairs = (num_tokens - 1) * (start + end) // 2
    attention_seconds = hardware.per_kv_token * end + hardware.per_attention_pair * pairs
    return hardware.per_sequence + hardware.per_token * num_tokens + attention_seconds


@njit(cache=True)
def _count_cached_tokens(engine: Record, requests: np.ndarray, request: Record, hardware: Record) -> int:
    """Approximates LRU: a prefix is evicted once its engine has computed `kv_tokens` more tokens."""
    parent = requests[request.prefix_parent]  # With no parent, `prefix_tokens` is 0.
    is_cached = (
        parent.engine_id == engine.id and engine.tokens_computed - parent.cached_at < hardware.kv_tokens
    )
    return request.prefix_tokens if is_cached else 0
