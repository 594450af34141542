"""One model's backends and queue: the dispatcher, with futures, limits and a clock around it."""

import asyncio
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import cast

from pagetide.config.router import RouterConfig
from pagetide.router.backend import Backend
from pagetide.router.dispatcher import Dispatcher
from pagetide.router.metrics import PoolMetrics
from pagetide.router.request import ParsedRequest


@dataclass(frozen=True, slots=True)
class Rejection:
    """Not an ApiError, whose traceback would keep the future, and so the request's body, in a cycle."""

    status: int
    message: str


QUEUED_BYTES_EXCEEDED = Rejection(503, "The queue is full (--max-queued-bytes). Retry later.")
_QUEUE_LENGTH_EXCEEDED = Rejection(503, "The queue is full (--max-num-queued-reqs). Retry later.")
_FINGERPRINT_MISMATCH = Rejection(
    502,
    "The stream's backend was lost, and it cannot be resumed: "
    "the other backends run different weights or another Pagetide version.",
)

# None means that the request was removed from the queue, for example to join another pool's.
type QueueOutcome = Backend | Rejection | None


@dataclass(slots=True)
class ByteBudget:
    """The memory for request bodies that are queued or being received, which all pools share."""

    limit: int
    used: int = 0
    pool_limit: int = 0  # One pool's share, so that its backlog leaves memory for the others.


@dataclass(slots=True)
class _Waiter:
    outcome: asyncio.Future[QueueOutcome]
    deadline: float
    is_retry: bool  # A request that a backend once accepted is exempt from the queue's size limits.


class BackendPool:
    def __init__(self, name: str, config: RouterConfig, budget: ByteBudget) -> None:
        self.name = name
        self.backends: list[Backend] = []
        self.metrics = PoolMetrics()
        self.last_dispatch_time = 0.0
        self._config = config
        self._budget = budget
        self._dispatcher = Dispatcher(config.target_ttft)
        self._waiters: dict[ParsedRequest, _Waiter] = {}
        self._num_queued_bytes = 0

    @property
    def queue(self) -> list[ParsedRequest]:
        """The waiting requests, in dispatch order."""
        return cast(list[ParsedRequest], self._dispatcher.queue)

    @property
    def serving_backends(self) -> list[Backend]:
        return [backend for backend in self.backends if backend.is_serving]

    @property
    def fingerprints(self) -> set[str]:
        return {backend.load.fingerprint for backend in self.serving_backends if backend.load}

    def set_backends(self, backends: Iterable[Backend]) -> None:
        self.backends = list(backends)
        self._dispatcher.replicas = list(self.backends)

    def enqueue_request(
        self, request: ParsedRequest, deadline: float, *, is_retry: bool
    ) -> asyncio.Future[QueueOutcome]:
        """If the outcome is a backend, the request has a reservation there, which the caller releases."""
        outcome: asyncio.Future[QueueOutcome] = asyncio.get_running_loop().create_future()
        self._waiters[request] = _Waiter(outcome, deadline, is_retry)
        self._add_queued_bytes(len(request.body))
        self._dispatcher.add_request(request)
        self.dispatch_requests()
        # A body larger than the pool's share may wait alone.
        exceeds_share = self._num_queued_bytes > max(self._budget.pool_limit, len(request.body))
        if exceeds_share and not is_retry and not outcome.done():
            self.reject_requests([request], QUEUED_BYTES_EXCEEDED)
        self._shed_excess_requests()
        return outcome

    def dispatch_requests(self) -> None:
        now = time.monotonic()
        for request, backend in self._dispatcher.assign_requests(now):
            self.last_dispatch_time = now
            self._set_outcome(cast(ParsedRequest, request), cast(Backend, backend))

    def remove_request(self, request: ParsedRequest) -> None:
        self._dispatcher.remove_request(request)
        self._set_outcome(request, None)

    def reject_requests(self, requests: Collection[ParsedRequest], rejection: Rejection) -> None:
        self.metrics.num_rejections += len(requests)
        for request in list(requests):
            self._dispatcher.remove_request(request)
            self._set_outcome(request, rejection)

    def expire_requests(self, now: float) -> None:
        """Reject the requests that are past their deadline, and the streams that no backend can resume."""
        if fingerprints := self.fingerprints:
            unresumable = [
                request
                for request in self.queue
                if request.fingerprint and request.fingerprint not in fingerprints
            ]
            self.reject_requests(unresumable, _FINGERPRINT_MISMATCH)
        expired = [request for request, waiter in self._waiters.items() if now >= waiter.deadline]
        message = f"No backend had capacity within {self._config.queue_timeout:g} s (--queue-timeout)."
        self.reject_requests(expired, Rejection(503, message))

    def _shed_excess_requests(self) -> None:
        """Reject from the tail, so that a high-priority request can enter a full queue."""
        queue = self.queue
        for index in reversed(range(len(queue))):
            if len(queue) <= self._config.max_num_queued_reqs:
                return
            if not self._waiters[request := queue[index]].is_retry:
                self.reject_requests([request], _QUEUE_LENGTH_EXCEEDED)

    def _set_outcome(self, request: ParsedRequest, outcome: QueueOutcome) -> None:
        self._add_queued_bytes(-len(request.body))
        self._waiters.pop(request).outcome.set_result(outcome)

    def _add_queued_bytes(self, num_bytes: int) -> None:
        self._num_queued_bytes += num_bytes
        self._budget.used += num_bytes
