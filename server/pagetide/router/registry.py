"""Groups backends into a pool for each model, and finds a request's pool.

Names that exactly the same backends serve are aliases, and share a pool. A backend whose names only overlap
another's is in several pools, which then share its load and reservations.
"""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Collection

import aiohttp

from pagetide.config.router import RouterConfig
from pagetide.http.errors import ApiError
from pagetide.http.requests import check_model, format_model_names
from pagetide.router.backend import Backend, BackendState
from pagetide.router.pool import QUEUED_BYTES_EXCEEDED, BackendPool, ByteBudget, Rejection
from pagetide.router.request import ParsedRequest


class PoolRegistry:
    def __init__(
        self, config: RouterConfig, session: aiohttp.ClientSession, tasks: asyncio.TaskGroup
    ) -> None:
        self.session = session
        self.is_synced = False  # The backends have been listed, even if there were none.
        self.budget = ByteBudget(config.max_queued_bytes)
        self._config = config
        self._tasks = tasks
        self._backends: dict[str, Backend] = {}  # by URL
        # It has no backends. Requests wait in it until the router knows enough to find their pool.
        self._pending_pool = BackendPool("", config, self.budget)
        self._pools: dict[str, BackendPool] = {}  # by their own name. None is deleted: counters only grow.
        self._pools_by_model: dict[str, BackendPool] = {}  # for every known name
        self._pools_by_backend: dict[Backend, list[BackendPool]] = {}
        self._last_served_names: list[str] = []
        self._default_pool: BackendPool | None = None
        self._arrival_numbers = itertools.count(1)  # shared, because a request can change pools
        self._regroup_backends()

    @property
    def model_names(self) -> list[str]:
        return list(self._pools_by_model)

    @property
    def active_pools(self) -> list[BackendPool]:
        """The pools that a model name leads to."""
        return list(dict.fromkeys(self._pools_by_model.values()))

    @property
    def all_pools(self) -> list[BackendPool]:
        return [*self._pools.values(), self._pending_pool]

    @property
    def exported_pools(self) -> list[BackendPool]:
        """The pools that have metrics. There is always one, since the autoscaler needs every metric."""
        active_pools = set(self.active_pools)
        pools = [
            pool
            for pool in self.all_pools
            if pool in active_pools or pool.queue or pool.metrics.has_counted_requests
        ]
        return pools or [self._pending_pool]

    def set_backend_urls(self, urls: Collection[str]) -> None:
        self.is_synced = True
        for url in sorted(urls):
            if url not in self._backends:
                self._backends[url] = backend = Backend(url)
                self._tasks.create_task(self._watch_backend(backend))
        for url, backend in self._backends.items():
            backend.is_listed = url in urls
            if not backend.is_listed:
                backend.load = None
        self._regroup_backends()

    def get_pool(self, model_name: str) -> BackendPool:
        """Return an empty pool if `model_name` is unknown. That pool is kept, so validate the name first."""
        return self._pools_by_model.get(model_name) or self._get_or_create_pool(model_name)

    def assign_pool(self, request: ParsedRequest) -> BackendPool:
        """Raise a 404 `ApiError` if the request's model is unknown, and a 400 one if it is ambiguous."""
        if (pool := self._find_pool(request)) is None:
            check_model(request.model_name, self.model_names)
            names = format_model_names(self.model_names)
            raise ApiError(400, f"model is required, because several are served: {names}.", "model")
        if pool is not self._pending_pool:
            pool.metrics.num_requests += not request.pool_name
            request.pool_name = pool.name
        return pool

    async def acquire_backend(self, request: ParsedRequest, deadline: float, *, is_retry: bool) -> Backend:
        """Wait for a backend with capacity. The caller must then call `release_reservation`."""
        if not request.arrival_number:
            request.arrival_number, request.arrival_time = next(self._arrival_numbers), time.monotonic()
        while True:
            pool = self.assign_pool(request)
            future = pool.enqueue_request(request, deadline, is_retry=is_retry)
            try:
                outcome = await (future if future.done() else asyncio.shield(future))
            except asyncio.CancelledError:
                if not future.done():
                    pool.remove_request(request)
                elif isinstance(backend := future.result(), Backend):
                    self.release_reservation(request, backend)
                raise
            if isinstance(outcome, Rejection):
                raise ApiError(outcome.status, outcome.message)
            if outcome is not None:
                if not is_retry:
                    pool.metrics.queue_time.observe(time.monotonic() - request.arrival_time)
                return outcome

    def release_reservation(self, request: ParsedRequest, backend: Backend) -> None:
        """Call it once `backend` has answered or failed: its own reports count the request from then on."""
        if request in backend.reservations.requests:
            backend.reservations.remove(request)
            self._dispatch_to_backend(backend)

    def check_budget(self) -> None:
        """Raise a 503 `ApiError` for a body that is being received, if `budget` is exceeded."""
        if self.budget.used > self.budget.limit:
            pools = self.active_pools  # The body's model is not known yet.
            (pools[0] if len(pools) == 1 else self._pending_pool).metrics.num_rejections += 1
            raise ApiError(QUEUED_BYTES_EXCEEDED.status, QUEUED_BYTES_EXCEEDED.message)

    def expire_requests(self, now: float) -> None:
        """Reject the requests that have waited too long, or that no backend will be able to serve."""
        unidentified = [backend for backend in self._get_listed_backends() if not backend.model_names]
        for pool in self.all_pools:
            if not pool.queue:
                continue
            candidates = pool.backends + unidentified
            if candidates and all(backend.is_misconfigured for backend in candidates):
                message = f"The router's backend {candidates[0].state_description}."
                pool.reject_requests(pool.queue, Rejection(502, message))
            pool.expire_requests(now)

    def _find_pool(self, request: ParsedRequest) -> BackendPool | None:
        if request.model_name:
            pool = self._pools_by_model.get(request.model_name)
        elif (previous_pool := self._pools_by_model.get(request.pool_name)) and previous_pool.backends:
            pool = previous_pool  # A model that appears later must not make an accepted request ambiguous.
        else:
            pool = self._default_pool
        if pool is None and self._may_discover_model(request):
            return self._pending_pool
        return pool

    def _may_discover_model(self, request: ParsedRequest) -> bool:
        """Whether a load report that is still to come could give the request a pool."""
        # Only a backend can tell whether several known names are aliases of one model.
        has_known_model = bool(self._pools_by_model if request.model_name else self._pools_by_backend)
        return (
            not has_known_model
            or not self.is_synced
            or any(backend.state is BackendState.CONNECTING for backend in self._get_listed_backends())
        )

    def _get_listed_backends(self) -> list[Backend]:
        return [backend for backend in self._backends.values() if backend.is_listed]

    def _get_or_create_pool(self, name: str) -> BackendPool:
        if name not in self._pools:
            self._pools[name] = BackendPool(name, self._config, self.budget)
        return self._pools[name]

    def _regroup_backends(self) -> None:
        backends_by_model: dict[str, list[Backend]] = defaultdict(list)
        for backend in self._get_listed_backends():
            for name in dict.fromkeys(backend.model_names):
                backends_by_model[name].append(backend)
        # At zero replicas, the names that were served last stay valid.
        self._last_served_names = list(backends_by_model) or self._last_served_names

        for pool in self._pools.values():
            pool.set_backends(())
        self._pools_by_model, self._pools_by_backend = {}, {}
        pools_by_backend_set: dict[frozenset[Backend], BackendPool] = {}
        for name in dict.fromkeys([*self._last_served_names, *self._config.served_model_name]):
            backends = backends_by_model.get(name, [])
            backend_set = frozenset(backends)
            if not backends or backend_set not in pools_by_backend_set:
                pool = pools_by_backend_set[backend_set] = self._get_or_create_pool(name)
                pool.set_backends(backends)
                for backend in backends:
                    self._pools_by_backend.setdefault(backend, []).append(pool)
            self._pools_by_model[name] = pools_by_backend_set[backend_set]
        self._default_pool = self._select_default_pool()
        self.budget.pool_limit = self.budget.limit // max(1, len(self.active_pools))

        for pool in self.all_pools:
            for request in [request for request in pool.queue if self._find_pool(request) is not pool]:
                pool.remove_request(request)  # `acquire_backend` assigns it again.
            pool.dispatch_requests()

    def _select_default_pool(self) -> BackendPool | None:
        """Return the pool for requests that name no model, or None if there are several models."""
        pools, num_backends = self.active_pools, len(self._pools_by_backend)
        if not num_backends:
            return pools[0] if len(pools) == 1 else None
        if len(self._config.served_model_name) == 1:
            # This keeps such requests working during a rollout that renames the model.
            (configured_name,) = self._config.served_model_name
            if (pool := self._pools_by_model[configured_name]).backends:
                return pool
        return next((pool for pool in pools if len(pool.backends) == num_backends), None)

    def _dispatch_to_backend(self, backend: Backend) -> None:
        """Pools that share `backend` get its capacity by priority, and then round-robin."""
        pools = [pool for pool in self._pools_by_backend.get(backend, ()) if pool.queue]
        pools.sort(key=lambda pool: (pool.queue[0].priority, pool.last_dispatch_time))
        for pool in pools:
            pool.dispatch_requests()

    async def _watch_backend(self, backend: Backend) -> None:
        await backend.watch_reports(
            self.session, self._config.backend_timeout, self._regroup_backends, self._dispatch_to_backend
        )
        del self._backends[backend.url]
