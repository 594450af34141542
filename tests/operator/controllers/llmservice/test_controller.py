"""One service's control loop, against a fake API server."""

import asyncio
import itertools

import pytest

from pagetide_operator.api.v1alpha1.spec import KIND
from pagetide_operator.api.v1alpha1.status import Status
from pagetide_operator.controllers.llmservice import controller, scaler
from pagetide_operator.controllers.llmservice.controller import Context, Controller
from pagetide_operator.kube.client import ApiError
from pagetide_operator.manifests.common import get_selector
from tests.support.llmservices import (
    SETTINGS,
    FakeCluster,
    build_running_pod,
    build_spec,
)

pytestmark = pytest.mark.unit
SPEC = {"autoscaling": {"minReplicas": 0}}


class FakeService(FakeCluster):
    """A service at zero replicas, behind a router that reports `queue_length` requests."""

    def __init__(self, **spec):
        super().__init__()
        self.queue_length, self.is_webhook_down, self.ports = 0, False, itertools.count(1024)
        self.edit(**spec)
        for pool in self.reconcile(**spec).pools.deployed:
            if pool.role != "router":
                asyncio.run(self.set_replicas(pool.deployment, 0))
        router = build_running_pod("router") | {"kind": "Pod"}
        router["metadata"] |= {"namespace": "team", "labels": get_selector(self.owner, "router")}
        self.cache.put(self._store(("Pod", "router"), router))

    def edit(self, **spec):
        self._update(spec=build_spec(spec).to_object())

    async def set_status(self, target, status):
        self._update(status=status)

    async def apply(self, manifest, live):
        if self.is_webhook_down:
            raise ApiError(500, f"failed calling webhook: read tcp :{next(self.ports)}: connection reset")
        return await super().apply(manifest, live)

    async def scrape(self, host, port):
        names = ("requests_in_flight", "requests_total", "waiting_tokens")
        return f"vllm:num_requests_waiting {self.queue_length}\n" + "".join(
            f"pagetide_router_{name} {self.queue_length}\n" for name in names
        )

    @property
    def status(self):
        return Status.model_validate(self.owner.get("status", {}))

    def has_reason(self, reason):
        return any(each.reason == reason for each in self.status.conditions)

    def _update(self, **parts):
        self.owner = self._store((KIND, "chat"), self.owner | parts)
        self.cache.put(self.owner)


@pytest.fixture(autouse=True)
def patch_controller(monkeypatch):
    for name in "AUTOSCALE_INTERVAL", "ZERO_REPLICAS_INTERVAL", "RETRY_INTERVAL":
        monkeypatch.setattr(controller, name, 0.01)
    monkeypatch.setattr(scaler, "post_event", lambda *_: None)
    monkeypatch.setattr(scaler, "scrape_metrics", FakeService.scrape)  # the service fakes the HTTP session


async def wait_until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.01)


def start_controller(service):
    loop = Controller(Context(service, service, SETTINGS), service.owner)
    return loop, asyncio.create_task(loop.run())


@pytest.mark.parametrize("is_restarted", [False, True])
def test_service_scales_from_zero_while_reconcile_fails(is_restarted):
    async def run_scenario():
        loop, task = start_controller(service)
        await wait_until(lambda: service.has_reason("ScaledToZero"))
        service.is_webhook_down = True
        service.edit(**SPEC, engine={"maxNumSeqs": 2})
        loop.request_reconcile()
        if is_restarted:
            task.cancel()
            loop, task = start_controller(service)
        await wait_until(lambda: loop.metrics.error_count > 1)
        for _ in range(2):  # The second time, another client has changed the count.
            await service.set_replicas(service.cache.get("Deployment", "team", "chat"), 0)
            service.queue_length += 1
            loop.request_reconcile()
            await wait_until(lambda: service.stored["Deployment", "chat"]["spec"]["replicas"] == 1)
        up_to_date = service.status.conditions[1]
        assert (up_to_date.reason, up_to_date.message[:22]) == ("ReconcileFailed", "failed calling webhook")
        assert not service.status.is_spec_applied(service.owner)

        service.is_webhook_down = False
        await wait_until(lambda: not service.has_reason("ReconcileFailed"))
        assert service.status.rollout.revision == 2

    service = FakeService(**SPEC)
    asyncio.run(run_scenario())


def test_prefill_scaling_sets_last_scale_but_is_not_counted():
    async def run_scenario():
        loop, _task = start_controller(service)
        await wait_until(lambda: service.status.desired_prefill_replicas == 2)
        assert service.status.last_scale.reason.startswith("prefill 0 -> 2")
        assert loop.metrics.scale_events == {"up": 0, "down": 0}

    service = FakeService(**SPEC, prefill={"minReplicas": 2})
    asyncio.run(run_scenario())
