import asyncio
import itertools
import socket

import aiohttp
import pytest

from pagetide_operator import monitoring
from pagetide_operator.kube.watch_cache import NamespacedName, WatchCache
from pagetide_operator.manifests.common import SERVICE_LABEL


def build_pod(version, name="a", service="chat"):
    metadata = {"name": name, "namespace": "team", "resourceVersion": str(version)}
    return {"kind": "Pod", "metadata": metadata | {"labels": {SERVICE_LABEL: service}}}


def list_pods(cache, service="chat"):
    return cache.list_by_service("Pod", NamespacedName("team", service))


@pytest.mark.parametrize("length", [2, 3, 4])
def test_cache_updates_are_order_independent(length):
    history = [
        ("put", build_pod(8)),
        ("put", build_pod(9, service="other")),
        ("delete", build_pod(10)),
        ("put", build_pod(11)),
    ][:length]
    action, last = history[-1]
    for order in itertools.permutations(history):
        cache = WatchCache()
        for step, target in order:
            getattr(cache, step)(target)
        assert list_pods(cache) + list_pods(cache, "other") == ([last] if action == "put" else [])


def test_resync_removes_deleted_objects_and_keeps_newer_ones():
    cache = WatchCache()
    cache.resync("Pod", [build_pod(1, "missed"), build_pod(2, "deleted")], 2)
    cache.put(build_pod(7, "new", "other"))
    cache.delete(build_pod(8, "deleted"))
    assert cache.resync("Pod", [build_pod(2, "deleted")], 5) == {("team", "chat")}
    assert (list_pods(cache), list_pods(cache, "other"), cache.list_stalled_kinds(0)) == (
        [],
        [build_pod(7, "new", "other")],
        [],
    )


def test_health_fails_while_a_watch_misses_changes(monkeypatch):
    monkeypatch.setattr(monitoring, "STALL_TIMEOUT", 0)
    cache = WatchCache()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    async def main():
        async with monitoring.serve_monitoring(cache, "127.0.0.1", port), aiohttp.ClientSession() as http:

            async def get_health_status():
                async with http.get(f"http://127.0.0.1:{port}/health") as response:
                    return response.status

            for _ in range(2):  # A watch with no events is not stalled.
                cache.resync("Pod", [build_pod(1)], 1)
            assert await get_health_status() == 200
            synced_at = dict(cache.synced_at)
            for _ in range(2):
                cache.resync("Pod", [build_pod(2)], 2)
            assert (await get_health_status(), cache.synced_at) == (503, synced_at)
            cache.apply_event(build_pod(2), is_deleted=False)
            assert await get_health_status() == 200

    asyncio.run(main())
