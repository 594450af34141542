"""The API calls that a reconcile makes. tests/cluster checks their effect on a real cluster."""

import asyncio

import pytest

from pagetide_operator.api.v1alpha1.spec import KIND
from pagetide_operator.kube.client import ApiError
from tests.support.llmservices import (
    FakeCluster,
)

pytestmark = pytest.mark.unit


def test_reconcile_applies_each_object_once_despite_scaling():
    cluster = FakeCluster()
    servers = cluster.reconcile().pools.servers
    reads = [call for call in cluster.calls if call[0] != "PATCH"]
    assert (len(cluster.calls), reads) == (11, [("GET", "ServiceAccount", "default")])
    asyncio.run(cluster.set_replicas(servers.deployment, 3))
    assert (cluster.reconcile().pools.servers.desired, cluster.calls) == (3, [])


@pytest.mark.parametrize(
    "conflicting", [("Service", "chat"), ("Service", "chat-kv"), ("Deployment", "chat-router")]
)
def test_name_conflict_is_only_polled_until_resolved(conflicting):
    cluster = FakeCluster(conflicting)
    for _ in range(2):
        assert cluster.reconcile(prefill={}).error.reason == "NameTaken"
    assert cluster.calls == [("GET", *conflicting)]
    del cluster.stored[conflicting]
    snapshot = cluster.reconcile(prefill={})
    assert (snapshot.error, len(snapshot.pools.deployed)) == (None, 3)


def test_cache_name_conflict_blocks_pod_updates():
    cluster = FakeCluster(("PersistentVolumeClaim", "chat-cache"))
    cluster.stored["PersistentVolumeClaim", "chat-cache"]["spec"] = {"accessModes": ["ReadWriteMany"]}
    before = cluster.reconcile().pools.servers.deployment
    snapshot = cluster.reconcile(cache={}, prefill={})
    assert snapshot.error.reason == "NameTaken"
    assert snapshot.pools.servers.deployment == before == cluster.stored["Deployment", "chat"]
    assert ("Deployment", "chat-prefill") not in cluster.stored
    assert cluster.reconcile(cache={"claimName": "chat-cache"}).pools.servers.deployment != before


def test_default_replica_count_does_not_overwrite_concurrent_update():
    cluster = FakeCluster()
    cluster._store((KIND, "chat"), cluster.owner | {"spec": {"replicas": 5}})
    with pytest.raises(ApiError, match="modified"):
        cluster.reconcile(autoscaling={"enabled": False})
    assert cluster.stored[KIND, "chat"]["spec"] == {"replicas": 5}
