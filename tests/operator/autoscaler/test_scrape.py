import asyncio

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from pagetide_operator.autoscaler.observation import QueueMetrics, ReplicaMetrics
from pagetide_operator.autoscaler.scrape import parse_queue_metrics, parse_replica_metrics, scrape_metrics

pytestmark = pytest.mark.unit

METRICS_TEXT = """\
# TYPE vllm:kv_cache_usage_perc gauge
vllm:kv_cache_usage_perc{model_name="a b"} 0.25
vllm:num_requests_running{model_name="a b"} 3.0
vllm:num_requests_waiting{model_name="a b"} 7.0
vllm:num_requests_waiting_by_reason{reason="capacity"} 1.0
pagetide_queued_tokens{model_name="a b"} 900.0
pagetide_max_num_seqs{model_name="a b"} 32.0
vllm:iteration_tokens_total_count{model_name="a b"} 500.0
vllm:request_success_total{finished_reason="stop",model_name="a b"} 10.0
vllm:request_success_total{finished_reason="abort",model_name="a b"} 2.0
pagetide_busy_seconds_total{model_name="a b"} 20.5
pagetide_step_cost_seconds{model_name="a b",per="step"} 0.01
pagetide_step_cost_seconds{model_name="a b",per="token"} 0.002
vllm:prefix_cache_hits_total{model_name="a b"} 50.0
vllm:prefix_cache_queries_total{model_name="a b"} 100.0
vllm:time_to_first_token_seconds_bucket{le="0.1"} 9.0
"""
EXPECTED_METRICS = ReplicaMetrics(
    kv_cache_usage=0.25,
    running=3,
    waiting=7,
    waiting_tokens=900,
    max_num_seqs=32,
    seconds_per_step=0.01,
    seconds_per_token=0.001,
    busy_seconds=20.5,
    steps=500,
    finished=12,
)


@pytest.mark.parametrize(
    "text", ["", "<html>", *(METRICS_TEXT.replace("7.0", invalid) for invalid in ("NaN", "-1", "x"))]
)
def test_parse_returns_none_for_invalid_metrics(text):
    assert parse_replica_metrics(text) is None
    assert parse_queue_metrics(text) is None


def test_parse_reads_the_expert_series():
    text = """\
pagetide_step_cost_seconds{model_name="a b",per="all_experts"} 0.04
pagetide_expert_ratio{model_name="a b"} 0.0625
pagetide_expert_seconds_total{model_name="a b"} 9.5
"""
    assert parse_replica_metrics(METRICS_TEXT + text) == EXPECTED_METRICS._replace(
        seconds_per_all_experts=0.04, expert_ratio=0.0625, expert_seconds=9.5
    )


def test_parse_queue_metrics_reads_router_series():
    text = """\
vllm:num_requests_waiting{model_name="m"} 5.0
pagetide_router_requests_in_flight{model_name="m"} 2.0
pagetide_router_waiting_tokens{model_name="m"} 600.0
# TYPE pagetide_router_requests_total counter
pagetide_router_requests_total{model_name="m"} 90.0
"""
    assert parse_queue_metrics(text) == QueueMetrics(waiting=5, in_flight=2, accepted=90, waiting_tokens=600)


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ({"text": METRICS_TEXT}, EXPECTED_METRICS),
        ({"text": METRICS_TEXT, "status": 503}, None),
        ({"text": METRICS_TEXT + "#" * 2**20}, None),
    ],
)
def test_scrape_metrics_discards_failed_and_oversized_responses(response, expected):
    async def handle_request(_):
        return web.Response(**response)

    async def main():
        async with aiohttp.ClientSession() as session:
            async with RawTestServer(handle_request, host="127.0.0.1") as server:
                port = server.port
                assert parse_replica_metrics(await scrape_metrics(session, "127.0.0.1", port)) == expected
            assert await scrape_metrics(session, "127.0.0.1", port) == ""

    asyncio.run(main())
