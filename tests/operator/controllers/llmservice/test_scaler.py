import asyncio
import itertools
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from pagetide_operator.autoscaler.observation import ReplicaMetrics
from pagetide_operator.controllers.llmservice import scaler
from pagetide_operator.controllers.llmservice.pods import Pool, Pools
from pagetide_operator.controllers.llmservice.routing import Routing
from pagetide_operator.controllers.llmservice.scaler import PrefillScaler
from pagetide_operator.controllers.llmservice.snapshot import Snapshot
from tests.support.llmservices import OWNER, build_running_pod, build_spec

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("replicas", "tokens", "bounds", "expected"),
    [
        pytest.param(1, 1000, {}, 1, id="on target"),
        pytest.param(1, 2500, {}, 3, id="over target"),
        pytest.param(1, 2500, {"maxReplicas": 2}, 2, id="capped by maxReplicas"),
        pytest.param(0, 0, {"minReplicas": 0}, 1, id="from zero"),
    ],
)
def test_prefill_pool_scales_on_queued_tokens(monkeypatch, replicas, tokens, bounds, expected):
    async def scrape_metrics(session, host, port):
        values = {"waiting_requests": 3 * replicas, "waiting_tokens": tokens, "requests_in_flight": replicas}
        values["requests_total"] = next(requests)
        return "".join(f"pagetide_router_prefill_{name} {value}\n" for name, value in values.items())

    clock, requests, events = itertools.count(), itertools.count(), []
    monkeypatch.setattr(scaler, "scrape_metrics", scrape_metrics)
    monkeypatch.setattr(scaler, "parse_replica_metrics", lambda text: ReplicaMetrics(running=1))
    monkeypatch.setattr(scaler, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(scaler, "post_event", lambda owner, type, reason, message: events.append(message))
    decode, pool = {"spec": {"replicas": 1}}, {"spec": {"replicas": replicas}}
    prefill_pool = Pool("prefill", [build_running_pod("prefill")] * replicas, [], pool)
    pools = Pools(
        Pool("server", deployment=decode), Pool("router", [build_running_pod("router")]), prefill_pool
    )
    snapshot = Snapshot(OWNER, pools, routing=Routing(True, True, True))
    prefill_scaler, spec = (
        PrefillScaler(AsyncMock(), None),
        build_spec({"prefill": {"targetQueuedTokens": 1000} | bounds}),
    )
    for _ in range(3):
        asyncio.run(prefill_scaler.reconcile_replicas(snapshot, spec, "2027-01-01T00:00:00Z"))
    assert (decode["spec"]["replicas"], pool["spec"]["replicas"]) == (1, expected)
    expected_events = [] if replicas == expected else [f"prefill {replicas} -> {expected}"]
    assert [event.partition(":")[0] for event in events] == expected_events
