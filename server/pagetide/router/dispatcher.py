"""Decides which queued request goes to which replica. It has no I/O and no clock, so it can be simulated."""

import itertools
import math
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from pagetide.protocol.prefix_index import PrefixHash, PrefixIndex
from pagetide.protocol.router import ReplicaLoad

# In a replica's cost, this many cached prompt tokens offset one running sequence.
CACHED_TOKENS_PER_SEQUENCE = 128
# In a replica's cost, this many pending prompt tokens count as one running sequence.
PENDING_TOKENS_PER_SEQUENCE = 512
# A request whose prefix is cached on a full replica is skipped at most this many times.
MAX_SKIPS = 8
AFFINITY_LOOKAHEAD = 16

# Deadline-aware scheduling. The first three are multiples of `target_ttft`.
MIN_WAIT_FACTOR = 0.1  # Reordering starts when the head of the queue has waited this long.
MAX_WAIT_FACTOR = 15  # After this long the head goes first, which prevents starvation.
OVERLOAD_RATIO = 0.3  # Serve the shortest prompt first when the queue's drain time exceeds this.
DEADLINE_LOOKAHEAD = 128
PREFILL_SLOWDOWN = 1.4  # Decodes share each step with a prompt.

_get_priority_and_arrival_time = attrgetter("priority", "arrival_time")


@dataclass(eq=False, slots=True)
class QueuedRequest:
    """What the dispatcher knows of a request."""

    priority: int = 0  # A lower value goes first.
    num_sequences: int = 1  # 0 for a request that generates nothing, and so needs no capacity
    num_prompt_tokens: int = 0
    prefix_hashes: Sequence[PrefixHash] = ()
    fingerprint: str | None = None  # of the replica that started its stream
    arrival_time: float = 0.0  # on the clock that `assign_requests` is given

    arrival_number: int = 0  # Counted from 1. A retried request keeps it, and so its queue position.
    num_skips: int = 0


class Reservations:
    """Requests that are assigned to a replica but not yet in its reported load. The sender removes them."""

    def __init__(self) -> None:
        self.requests: set[QueuedRequest] = set()
        self.num_sequences = self.num_prompt_tokens = 0

    def add(self, request: QueuedRequest) -> None:
        self.requests.add(request)
        self.num_sequences += request.num_sequences
        self.num_prompt_tokens += request.num_prompt_tokens

    def remove(self, request: QueuedRequest) -> None:
        self.requests.remove(request)
        self.num_sequences -= request.num_sequences
        self.num_prompt_tokens -= request.num_prompt_tokens


@dataclass(eq=False)
class Replica:
    load: ReplicaLoad | None = None  # None while it is unreachable or must get no requests
    prefix_index: PrefixIndex = field(default_factory=PrefixIndex)
    reservations: Reservations = field(default_factory=Reservations)
    last_assignment_number: int = -1  # breaks ties round-robin

    @property
    def num_sequences(self) -> int:
        return (self.load.num_sequences if self.load else 0) + self.reservations.num_sequences

    @property
    def cache_usage(self) -> float:
        return self.prefix_index.num_tokens / max(1, self.load.cache_capacity_tokens if self.load else 0)

    def is_eligible(self, request: QueuedRequest) -> bool:
        """Whether it would admit `request` if it had capacity."""
        load = self.load
        return load is not None and not load.is_draining and request.fingerprint in (None, load.fingerprint)

    def can_admit(self, request: QueuedRequest) -> bool:
        load, reserved = self.load, self.reservations
        if load is None or not self.is_eligible(request):
            return False
        if not request.num_sequences:
            return True
        # The index lookup is the costly part, and matters only if tokens are the sole limit reached.
        is_token_limited = (
            load.free_sequences > reserved.num_sequences and load.free_tokens <= reserved.num_prompt_tokens
        )
        num_cached_tokens = self.count_cached_tokens(request) if is_token_limited else 0
        return load.can_admit(
            request.priority, num_cached_tokens, reserved.num_sequences, reserved.num_prompt_tokens
        )

    def count_cached_tokens(self, request: QueuedRequest) -> int:
        return self.prefix_index.count_cached_tokens(request.prefix_hashes)

    def estimate_ttft(self, request: QueuedRequest) -> float:
        if (load := self.load) is None:
            return math.inf
        num_uncached_tokens = max(0, request.num_prompt_tokens - self.count_cached_tokens(request))
        num_tokens_ahead = load.num_pending_prompt_tokens + self.reservations.num_prompt_tokens
        return (num_tokens_ahead + num_uncached_tokens) * PREFILL_SLOWDOWN * load.prefill_seconds_per_token


def _get_priority_class(request: QueuedRequest) -> tuple[int, bool, str | None]:
    """Within a priority, interrupted streams go first, grouped by fingerprint."""
    return request.priority, request.fingerprint is None, request.fingerprint


def _get_sort_key(request: QueuedRequest) -> tuple[int, bool, str | None, int]:
    return *_get_priority_class(request), request.arrival_number


class Dispatcher:
    def __init__(self, target_ttft: float) -> None:
        self.replicas: list[Replica] = []
        self.queue: list[QueuedRequest] = []  # sorted by priority class, then arrival
        self._target_ttft = target_ttft
        self._arrival_numbers = itertools.count(1)
        self._assignment_numbers = itertools.count()
        self._assignment_times: deque[float] = deque(maxlen=2**16)  # within the `OVERLOAD_RATIO` window

    def add_request(self, request: QueuedRequest) -> None:
        request.arrival_number = request.arrival_number or next(self._arrival_numbers)
        insort(self.queue, request, key=_get_sort_key)

    def remove_request(self, request: QueuedRequest) -> None:
        del self.queue[bisect_left(self.queue, _get_sort_key(request), key=_get_sort_key)]

    def assign_requests(self, now: float) -> Iterator[tuple[QueuedRequest, Replica]]:
        """Dequeue every request that a replica can admit. Call it whenever the queue or a load changes."""
        window_start = now - OVERLOAD_RATIO * self._target_ttft
        while self._assignment_times and self._assignment_times[0] <= window_start:
            self._assignment_times.popleft()
        index = 0
        while index < len(self.queue):
            request = self.queue[index]
            if (replica := self._select_replica(request)) is None:
                if request.fingerprint is None:
                    return  # The requests behind it wait too.
                index = bisect_right(self.queue, _get_priority_class(request), index, key=_get_priority_class)
                continue
            promoted = self._select_by_deadline(index, replica, now)
            if promoted and promoted is not request and (promoted_replica := self._select_replica(promoted)):
                request, replica = promoted, promoted_replica
            elif assignment := self._select_by_affinity(index, replica):
                request.num_skips += 1
                request, replica = assignment
            self.remove_request(request)
            self._assignment_times.append(now)
            replica.reservations.add(request)
            replica.last_assignment_number = next(self._assignment_numbers)
            yield request, replica

    def _select_replica(self, request: QueuedRequest) -> Replica | None:
        """Of the replicas with capacity, return the least loaded, after a credit for cached tokens."""
        candidates = [replica for replica in self.replicas if replica.can_admit(request)]
        # Light traffic with one system prompt would otherwise thrash one cache and never use the others.
        has_spare_cache = any(replica.cache_usage < 0.25 for replica in candidates)

        def compute_cost(replica: Replica) -> tuple[float, int]:
            ignores_cache = has_spare_cache and replica.cache_usage > 0.9
            num_cached_tokens = 0 if ignores_cache else replica.count_cached_tokens(request)
            num_pending_tokens = replica.load.num_pending_prompt_tokens if replica.load else 0
            cost = (
                replica.num_sequences
                + num_pending_tokens / PENDING_TOKENS_PER_SEQUENCE
                - num_cached_tokens / CACHED_TOKENS_PER_SEQUENCE
            )
            return cost, replica.last_assignment_number

        return min(candidates, key=compute_cost, default=None)

    def _select_by_deadline(self, index: int, replica: Replica, now: float) -> QueuedRequest | None:
        """Return the first request that can still meet `target_ttft`, or under overload the shortest."""
        head, target_ttft = self.queue[index], self._target_ttft
        wait_time = now - head.arrival_time
        if head.fingerprint or not MIN_WAIT_FACTOR * target_ttft < wait_time < MAX_WAIT_FACTOR * target_ttft:
            return None
        start = bisect_left(
            self.queue, (head.priority, now - target_ttft), index, key=_get_priority_and_arrival_time
        )
        is_overloaded = len(self.queue) > len(self._assignment_times)
        selected, selected_ttft = None, math.inf
        for request in self.queue[start : start + DEADLINE_LOOKAHEAD]:
            if request.priority != head.priority:
                continue
            ttft = replica.estimate_ttft(request)
            if ttft < selected_ttft and ttft < request.arrival_time + target_ttft - now:
                if not is_overloaded:
                    return request
                selected, selected_ttft = request, ttft
        return selected

    def _select_by_affinity(self, index: int, replica: Replica) -> tuple[QueuedRequest, Replica] | None:
        """Skip the head of the queue if its prefix is cached on another replica than the one that is free."""
        head, *others = self.queue[index : index + AFFINITY_LOOKAHEAD]
        if not others or head.num_skips >= MAX_SKIPS or not self._is_cached_elsewhere(head, replica):
            return None
        for request in others:
            selected = self._select_replica(request) if request.priority == head.priority else None
            if selected and not self._is_cached_elsewhere(request, selected):
                return request, selected
        return None

    def _is_cached_elsewhere(self, request: QueuedRequest, replica: Replica) -> bool:
        threshold = replica.count_cached_tokens(request) + CACHED_TOKENS_PER_SEQUENCE
        return any(
            other.is_eligible(request) and other.count_cached_tokens(request) >= threshold
            for other in self.replicas
        )
