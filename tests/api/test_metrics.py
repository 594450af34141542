"""The server's metrics, and the resources that they show being released."""

import http.client
import json
import socket
from contextlib import ExitStack, closing

import pytest

from tests.support.servers import wait_until


def read_gauges(server):
    names = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
    return [server.get_metric(f"vllm:{name}", model_name="smol") for name in names]


@pytest.mark.parametrize("stream", [False, True])
def test_gauges_track_a_request_until_disconnect_aborts_it(server, stream):
    num_aborts = server.get_metric("vllm:request_success_total", finished_reason="abort")
    body = {"prompt": "Hello", "n": 11, "max_tokens": 2000, "ignore_eos": True, "stream": stream}
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        wait_until(lambda: read_gauges(server)[:2] == [8, 3], "a full batch and a queue")
        assert 0 < read_gauges(server)[2] < 1
        assert (
            server.get_metric("pagetide_batch_utilization"),
            server.get_metric("pagetide_queued_tokens"),
        ) == (
            1,
            3,
        )
    wait_until(lambda: read_gauges(server) == [0, 0, 0], "the blocks to be freed", timeout=10)
    assert server.get_metric("vllm:request_success_total", finished_reason="abort") == num_aborts + 11


def test_low_open_file_soft_limit_rejects_no_connection(server):
    with ExitStack() as clients:
        for _ in range(100):
            client = socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=30)
            clients.enter_context(client).sendall(b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n")
            assert client.recv(12) == b"HTTP/1.1 200"


def test_stop_string_aborts_the_sequence(server):
    server.client.completions.create(
        model="smol", prompt="1, 2, 3,", temperature=0, stop="5", max_tokens=2000
    )
    num_steps = server.get_metric("vllm:iteration_tokens_total_count")
    wait_until(lambda: read_gauges(server) == [0, 0, 0], "the blocks to be freed")
    assert server.get_metric("vllm:iteration_tokens_total_count") < num_steps + 100


def test_counters_and_histograms_count_a_request(server):
    expected = {
        "prompt_tokens_total": 3,
        "generation_tokens_total": 4,
        "prefix_cache_queries_total": 3,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 3,
        "request_time_per_output_token_seconds_count": 1,
        "e2e_request_latency_seconds_count": 1,
        "request_queue_time_seconds_count": 1,
        "request_prompt_tokens_sum": 3,
        "request_generation_tokens_sum": 4,
        "iteration_tokens_total_sum": 6,
    }

    def read_metrics():
        values = {name: server.get_metric(f"vllm:{name}") for name in expected}
        return values | {
            le: server.get_metric("vllm:request_generation_tokens_bucket", le=le) for le in buckets
        }

    buckets = {"2.0": 0, "5.0": 1, "+Inf": 1}
    before = read_metrics()
    server.http.post("/v1/completions", json={"prompt": [7, 8, 9], "max_tokens": 4, "ignore_eos": True})
    assert {name: value - before[name] for name, value in read_metrics().items()} == expected | buckets
    assert server.get_metric("vllm:cache_config_info", block_size="16", cache_dtype="float32") == 1
    assert server.get_metric("pagetide_busy_seconds_total") > 0
    assert sum(server.get_metric("pagetide_step_cost_seconds", per=per) for per in ("step", "token")) > 0
