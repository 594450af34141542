"""The control loop of one LLMService. Each has its own task, so a slow one delays no other."""

import asyncio
import contextlib
import logging
import math
import time
from dataclasses import dataclass
from datetime import UTC, datetime

import aiohttp

from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.api.v1alpha1.spec import Spec
from pagetide_operator.api.v1alpha1.status import AutoscalerStatus, Status
from pagetide_operator.controllers.llmservice.pod_errors import ConditionReason
from pagetide_operator.controllers.llmservice.reconciler import Reconciler
from pagetide_operator.controllers.llmservice.scaler import PrefillScaler, Scaler
from pagetide_operator.controllers.llmservice.snapshot import Snapshot
from pagetide_operator.controllers.llmservice.status import build_status
from pagetide_operator.kube.client import TRANSIENT_ERRORS, KubeClient, post_event
from pagetide_operator.kube.watch_cache import get_key
from pagetide_operator.metrics import RECONCILE_SECONDS, ServiceMetrics
from pagetide_operator.settings import Settings

logger = logging.getLogger(__name__)

# In seconds.
AUTOSCALE_INTERVAL = 1
ZERO_REPLICAS_INTERVAL = 0.5  # At zero replicas, this adds to the cold start time.
PINNING_INTERVAL = 0.2
REQUEUE_INTERVAL = 60  # For unwatched objects: the user's claims, and the default ServiceAccount.
RETRY_INTERVAL = 5
LOAD_UPDATE_INTERVAL = 10  # Between status writes in which only _LOAD_FIELDS change.
_LOAD_FIELDS = {"kv_cache_utilization", "waiting_requests"}


@dataclass(frozen=True)
class Context:
    kube: KubeClient
    http: aiohttp.ClientSession
    settings: Settings


class Controller:
    """Level-triggered: a watch event only requests a reconcile, so a burst of events costs one."""

    def __init__(self, context: Context, owner: Object) -> None:
        self._kube = context.kube
        self._key, self._uid = get_key(owner), owner["metadata"]["uid"]
        self._changed = asyncio.Event()
        self._reconciler = Reconciler(context.kube, context.http, context.settings, owner)
        self._scaler = Scaler(context.kube, context.http)
        self._prefill_scaler = PrefillScaler(context.kube, context.http)
        self._status_updated_at = self._retry_at = -math.inf
        self._last_error: ConditionReason | None = None
        self.metrics = ServiceMetrics(self._scaler.metrics)

    def request_reconcile(self) -> None:
        self._changed.set()

    async def run(self) -> None:
        """Return when the LLMService is deleted. The garbage collector then deletes its children."""
        failure_count = 0
        while owner := self._get_owner():
            self._changed.clear()
            try:
                await self._run_reconcile_loop(owner)
                failure_count = 0
            except Exception as error:
                self._record_error(error)
                failure_count += 1
                await self._wait_for_change(min(RETRY_INTERVAL, failure_count / 2))

    def _record_error(self, error: Exception) -> None:
        logger.warning("Retrying after %r", error, exc_info=not isinstance(error, TRANSIENT_ERRORS))
        self.metrics.error_count += 1

    def _get_owner(self) -> Object | None:
        owner = self._kube.cache.get_service(self._key)
        return owner if owner and owner["metadata"]["uid"] == self._uid else None

    async def _run_reconcile_loop(self, owner: Object) -> None:
        """Reconcile, then autoscale until an event arrives or the requeue delay expires."""
        spec = Spec.model_validate(owner["spec"])
        snapshot = await self._reconcile(owner, spec)
        self.metrics.spec, self.metrics.snapshot = spec, snapshot
        deadline = time.monotonic() + _get_requeue_after(snapshot)
        # Scale first, or the status would report one replica as rolled out when minReplicas is higher.
        await self._scale_pools(snapshot, spec)
        await self._update_status(snapshot)
        while (
            not await self._wait_for_change(_get_autoscale_interval(snapshot)) and time.monotonic() < deadline
        ):
            await self._scale_pools(snapshot, spec)
            if self.metrics.status and not _has_same_load(self.metrics.status, self._get_autoscaler_status()):
                await self._update_status(snapshot)

    async def _reconcile(self, owner: Object, spec: Spec) -> Snapshot:
        """On repeated failures, return a snapshot of the cached state, so that autoscaling continues."""
        if time.monotonic() >= self._retry_at:
            try:
                with RECONCILE_SECONDS.time():
                    snapshot = await self._reconciler.reconcile(owner, spec, _get_timestamp())
                self._last_error = None
                return snapshot
            except Exception as error:
                is_first = not self._last_error
                self._last_error = ConditionReason("ReconcileFailed", str(error) or repr(error))
                if is_first:  # A single failure, such as a conflict, is not reported in the status.
                    raise
                self._record_error(error)
                self._retry_at = time.monotonic() + RETRY_INTERVAL
        return self._reconciler.get_snapshot(owner, self._last_error, _get_timestamp())

    async def _scale_pools(self, snapshot: Snapshot, spec: Spec) -> None:
        if added := await self._scaler.reconcile_replicas(snapshot, spec, _get_timestamp()):
            self.metrics.scale_events["up" if added > 0 else "down"] += 1
            self.request_reconcile()
        if await self._prefill_scaler.reconcile_replicas(snapshot, spec, _get_timestamp()):
            self.request_reconcile()

    def _get_autoscaler_status(self) -> AutoscalerStatus:
        metrics = self._scaler.metrics
        scales = filter(None, (metrics.last_scale, self._prefill_scaler.metrics.last_scale))
        return AutoscalerStatus(
            kv_cache_utilization=None
            if metrics.kv_cache_usage is None
            else round(100 * metrics.kv_cache_usage),
            waiting_requests=metrics.waiting,
            startup_seconds=metrics.startup_seconds and round(metrics.startup_seconds, 1),
            last_scale=max(scales, key=lambda scale: scale.time, default=None),
        )

    async def _update_status(self, snapshot: Snapshot) -> None:
        owner = snapshot.owner
        previous = Status.model_validate(owner.get("status", {}))
        status = build_status(snapshot, self._get_autoscaler_status(), _get_timestamp())
        ignored = _LOAD_FIELDS if time.monotonic() - self._status_updated_at < LOAD_UPDATE_INTERVAL else set()
        if status.model_dump(exclude=ignored) == previous.model_dump(exclude=ignored):
            self.metrics.status = previous
            return
        await self._kube.set_status(owner, status.to_object())
        self.metrics.status, self._status_updated_at = status, time.monotonic()
        self.request_reconcile()  # The snapshot's status is now stale.
        _log_condition_changes(owner, previous, status)

    async def _wait_for_change(self, timeout: float) -> bool:
        """Return False on timeout."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._changed.wait()
        return self._changed.is_set()


def _has_same_load(status: Status, load: AutoscalerStatus) -> bool:
    return all(getattr(status, name) == getattr(load, name) for name in _LOAD_FIELDS)


def _log_condition_changes(owner: Object, previous: Status, status: Status) -> None:
    before = {(condition.type, condition.reason) for condition in previous.conditions}
    for condition in status.conditions:
        if (condition.type, condition.reason) not in before:
            fields = {"condition": condition.type, "status": condition.status, "reason": condition.reason}
            logger.info("%s is %s, %s: %s", *fields.values(), condition.message, extra=fields)
            if condition.reason == "RolledBack":
                post_event(owner, "Warning", condition.reason, condition.message)


def _get_requeue_after(snapshot: Snapshot) -> float:
    """Return the seconds until the next reconcile, unless an event arrives first."""
    if snapshot.is_pinning:
        return 0
    can_roll_back = snapshot.rollout and snapshot.rollout.can_roll_back
    if can_roll_back or any(pool.outdated or pool.draining for pool in snapshot.pools.deployed):
        return AUTOSCALE_INTERVAL
    return RETRY_INTERVAL if snapshot.error else REQUEUE_INTERVAL


def _get_autoscale_interval(snapshot: Snapshot) -> float:
    if snapshot.is_pinning:
        return PINNING_INTERVAL
    servers = snapshot.pools.servers
    return ZERO_REPLICAS_INTERVAL if servers.deployment and not servers.desired else AUTOSCALE_INTERVAL


def _get_timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
