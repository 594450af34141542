"""Pool selection and per-pool queues, with load reports from an in-memory session."""

import asyncio
import functools
import gc
import json
import math
import weakref
from collections import defaultdict
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import msgspec
import pytest
from prometheus_client import generate_latest

from pagetide.config.router import RouterConfig
from pagetide.http.auth import ANONYMOUS
from pagetide.http.errors import ApiError
from pagetide.protocol import router as protocol
from pagetide.protocol.endpoints import ENDPOINTS
from pagetide.router.metrics import RouterCollector
from pagetide.router.registry import PoolRegistry
from pagetide.router.request import parse_request
from pagetide_operator.autoscaler.scrape import parse_queue_metrics

pytestmark = pytest.mark.unit


class FakeSession:
    """Each URL's report stream is a queue of encoded frames and exceptions."""

    def __init__(self):
        self.streams = defaultdict(asyncio.Queue)

    @asynccontextmanager
    async def get(self, url, timeout):
        async def read_data():
            item = await self.streams[url.removesuffix(protocol.REPORTS_PATH)].get()
            if isinstance(item, Exception):
                raise item
            return item

        yield SimpleNamespace(ok=True, headers={}, content=SimpleNamespace(readany=read_data))


class Harness:
    def __init__(self, *urls, **options):
        self._session = FakeSession()
        config = RouterConfig(service="pods", namespace="team", **options)
        self.registry = PoolRegistry(config, self._session, asyncio.get_running_loop())
        self.registry.set_backend_urls(urls)

    async def send_report(self, url, *model_names, free_sequences=100):
        report = protocol.LoadReport(protocol.ReplicaLoad(0, free_sequences, 10**6), model_names)
        self._session.streams[url].put_nowait(protocol.encode_frame(msgspec.msgpack.encode(report)))
        await run_ready_tasks()

    async def disconnect_backend(self, url):
        self._session.streams[url].put_nowait(aiohttp.ClientError())
        await run_ready_tasks()

    async def set_backend_urls(self, *urls):
        self.registry.set_backend_urls(urls)
        await run_ready_tasks()

    async def submit_request(self, model=None, **fields):
        """Return a task whose result is the selected backend's URL, or an `ApiError`."""
        body = json.dumps({"model": model} | fields).encode()
        request = parse_request(body, ANONYMOUS, ENDPOINTS["/v1/completions"])

        async def acquire_url():
            try:
                return (await self.registry.acquire_backend(request, math.inf, is_retry=False)).url
            except ApiError as error:
                return error

        task = asyncio.create_task(acquire_url())
        await run_ready_tasks()
        return task

    async def route_request(self, model=None, **fields):
        return (await self.submit_request(model, **fields)).result()

    def get_metrics(self):
        return generate_latest(RouterCollector(self.registry, None)).decode()


async def run_ready_tasks():
    for _ in range(10):
        await asyncio.sleep(0)


def run_in_event_loop(test):
    @functools.wraps(test)
    def run_test(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run_test


@run_in_event_loop
async def test_overlapping_names_reach_exactly_the_backends_that_serve_them():
    harness = Harness("a", "b")
    await harness.send_report("a", "chat", "only-a")
    await harness.send_report("b", "chat", "only-b")
    for model, expected in ("chat", {"a", "b"}), (None, {"a", "b"}), ("only-a", {"a"}), ("only-b", {"b"}):
        assert {await harness.route_request(model) for _ in range(4)} == expected


@run_in_event_loop
async def test_aliases_share_one_queue():
    harness = Harness("a")
    await harness.send_report("a", "chat", "alias", free_sequences=0)
    first, second = await harness.submit_request("alias"), await harness.submit_request("chat")
    assert 'vllm:num_requests_waiting{model_name="chat"} 2.0' in harness.get_metrics()
    assert "alias" not in harness.get_metrics()
    await harness.send_report("a", "chat", "alias", free_sequences=1)
    assert first.result() == "a" and not second.done()


@run_in_event_loop
async def test_pools_that_share_a_backend_get_its_capacity_by_priority_then_round_robin():
    harness = Harness("a", "b")
    await harness.send_report("a", "busy", "quiet", free_sequences=0)
    await harness.send_report("b", "busy", free_sequences=0)
    busy = [await harness.submit_request("busy") for _ in range(3)]
    quiet = [await harness.submit_request("quiet") for _ in range(2)]
    high_priority = await harness.submit_request("quiet", priority=-1)
    for count, expected in enumerate([high_priority, busy[0], quiet[0], busy[1], quiet[1]], 1):
        assert not expected.done()
        await harness.send_report("a", "busy", "quiet", free_sequences=count)
        assert expected.result() == "a"
    assert not busy[2].done()


@pytest.mark.parametrize("limit", [{"max_num_queued_reqs": 2}, {"max_queued_bytes": 5000}])
@run_in_event_loop
async def test_full_queue_of_one_model_rejects_no_request_of_another(limit):
    harness = Harness("a", served_model_name=("absent", "present"), **limit)
    await harness.send_report("a", "present", free_sequences=0)
    backlog = [await harness.submit_request("absent", prompt="a" * 1000) for _ in range(6)]
    assert [task.done() and task.result().status for task in backlog] == [False] * 2 + [503] * 4
    waiting = await harness.submit_request("present", prompt="a" * 1000)
    harness.registry.check_budget()
    await harness.send_report("a", "present")
    assert waiting.result() == "a"


@run_in_event_loop
async def test_unknown_model_is_rejected_only_after_every_backend_has_been_tried():
    harness = Harness("a", "b", "c")
    await harness.send_report("a", "first")
    second, unknown = await harness.submit_request("second"), await harness.submit_request("typo")
    await harness.send_report("b", "second")
    assert second.result() == "b" and not unknown.done()
    await harness.disconnect_backend("c")
    assert unknown.result().status == 404 and "'first', 'second'" in str(unknown.result())
    assert "typo" not in harness.get_metrics()


@run_in_event_loop
async def test_model_whose_backend_is_down_stays_known():
    harness = Harness("a", "b")
    await harness.send_report("a", "first")
    await harness.send_report("b", "second")
    await harness.disconnect_backend("b")
    assert not (await harness.submit_request("second")).done()
    assert await harness.route_request("first") == "a"
    assert (await harness.route_request()).status == 400


@run_in_event_loop
async def test_scale_from_zero_without_a_known_name():
    harness = Harness()
    named, unnamed, unknown = [await harness.submit_request(model) for model in ("chat", None, "typo")]
    assert parse_queue_metrics(harness.get_metrics()).waiting == 3
    await harness.set_backend_urls("a")
    await harness.send_report("a", "chat")
    assert named.result() == unnamed.result() == "a" and unknown.result().status == 404
    assert 'model_name=""' not in harness.get_metrics()

    await harness.set_backend_urls()
    assert (await harness.route_request("typo")).status == 404
    named, unnamed = [await harness.submit_request(model) for model in ("chat", None)]
    await harness.set_backend_urls("b")
    await harness.send_report("b", "chat")
    assert named.result() == unnamed.result() == "b"
    assert 'pagetide_router_requests_total{model_name="chat"} 4.0' in harness.get_metrics()


@run_in_event_loop
async def test_rollout_that_renames_the_model():
    harness = Harness("a", served_model_name=("new",))
    await harness.send_report("a", "old")
    early = await harness.submit_request("new")
    assert await harness.route_request("old") == await harness.route_request() == "a"

    await harness.set_backend_urls("a", "b")
    await harness.send_report("b", "new")
    assert early.result() == await harness.route_request() == "b"
    assert await harness.route_request("old") == "a"

    await harness.send_report("a", "old", free_sequences=0)
    queued = await harness.submit_request("old")
    await harness.set_backend_urls("b")
    assert queued.result().status == 404 and harness.registry.model_names == ["new"]
    # The autoscaler's total must not decrease when a name disappears.
    assert parse_queue_metrics(harness.get_metrics()).accepted == 6


@run_in_event_loop
async def test_queued_request_without_a_model_keeps_its_pool_when_another_model_appears():
    harness = Harness("a")
    await harness.send_report("a", "first", free_sequences=0)
    unnamed = await harness.submit_request()
    await harness.set_backend_urls("a", "b")
    await harness.send_report("b", "second")
    await harness.send_report("a", "first")
    assert unnamed.result() == "a"


@run_in_event_loop
async def test_autoscaler_reads_totals_over_all_models():
    harness = Harness("a", "b")
    await harness.send_report("a", "chat", "only-a", free_sequences=0)
    await harness.send_report("b", "chat", "only-b", free_sequences=0)
    tasks = [await harness.submit_request(model, prompt="a" * 398) for model in ("chat", "only-a", "only-b")]
    tasks[0].cancel()
    await run_ready_tasks()
    metrics = parse_queue_metrics(harness.get_metrics())
    assert (metrics.waiting, metrics.waiting_tokens, metrics.accepted) == (2, 200, 3)


@run_in_event_loop
async def test_rejected_request_is_freed_without_garbage_collection():
    """Its body no longer counts against `--max-queued-bytes`, so it must not wait for the collector."""

    class Body:
        pass

    async def handle_request(body):
        request = parse_request(b"{}", ANONYMOUS, ENDPOINTS["/v1/completions"])
        await Harness(max_num_queued_reqs=0).registry.acquire_backend(request, math.inf, is_retry=False)

    async def get_rejected_body():
        try:
            await handle_request(body := Body())
        except ApiError as error:
            assert error.status == 503
            return weakref.ref(body)

    gc.disable()
    try:
        assert (await get_rejected_body())() is None
    finally:
        gc.enable()
