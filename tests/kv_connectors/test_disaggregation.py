"""Real NIXL between real servers. With or without a failure, the response equals the reference server's."""

import itertools
import json
import random
import socket
import threading

import openai
import psutil
import pytest

from pagetide.engine.kv_cache.block_hash import extend_block_hashes
from pagetide.engine.sequence import Sequence
from pagetide.protocol.engine import TokenParams
from pagetide_operator.autoscaler.scrape import parse_prefill_queue_metrics, parse_replica_metrics
from tests.kv_connectors.helpers import (
    connect_to_producer,
    count_unread_bytes,
    post_routed_request,
    run_disaggregated_router,
    suspend_process,
)
from tests.support.clients import collect_stream, run_in_background, send_request, wait_for_metric
from tests.support.servers import wait_until

BLOCK_SIZE = 16
KV_CACHE_USAGE = "vllm:kv_cache_usage_perc"

_seeds = itertools.count()


def create_prompt(length=300):
    return random.Random(next(_seeds)).choices(range(100, 49000), k=length)


def create_text(length=300):
    return " ".join(random.Random(next(_seeds)).choices(["red", "green", "blue", "gold"], k=length))


def generate_output(target, **fields):
    """Logprobs reveal a wrong block where the tokens alone might not."""
    defaults = {"logprobs": 1 if "prompt" in fields else True, "max_tokens": 8, "temperature": 0}
    return collect_stream(send_request(target, stream=True, **defaults | fields))


def assert_matches_reference(result, servers, **fields):
    choices, usage = generate_output(servers.reference, **fields)
    for choice in choices.values():
        choice["logprobs"] = pytest.approx(choice["logprobs"], abs=1e-3)
    assert result == (choices, usage)


@pytest.fixture
def count_transfers(servers):
    """Yield a function that counts the test's (pulled, failed) transfers. Afterwards, check for leaks."""

    def read_counters():
        return [
            servers.decode.get_metric("pagetide_kv_transfers_total", outcome=outcome)
            for outcome in ("pulled", "failed")
        ]

    before = read_counters()
    yield lambda: tuple(end - start for end, start in zip(read_counters(), before, strict=True))
    wait_for_metric(servers.decode, KV_CACHE_USAGE, 0)
    wait_for_metric(servers.prefill, KV_CACHE_USAGE, 0)


@pytest.mark.parametrize(
    ("fields", "num_prompts"),
    [
        ({"prompt": create_prompt(20 * BLOCK_SIZE)}, 1),
        ({"prompt": create_prompt(20 * BLOCK_SIZE + 1)}, 1),
        (
            {
                "prompt": [create_prompt(), create_prompt(3), create_prompt()],
                "n": 2,
                "temperature": 1,
                "seed": 5,
            },
            2,
        ),
        ({"messages": [{"role": "user", "content": create_text()}], "frequency_penalty": 1}, 1),
    ],
    ids=["full blocks", "full blocks and one token", "several prompts and choices", "chat"],
)
def test_disaggregated_response_matches_the_reference(servers, router, count_transfers, fields, num_prompts):
    assert_matches_reference(generate_output(router, **fields), servers, **fields)
    assert count_transfers() == (num_prompts, 0)


def test_decode_server_computes_only_the_last_partial_block(servers, router, count_transfers):
    metric_name = "vllm:iteration_tokens_total_sum"
    before = servers.decode.get_metric(metric_name)
    response = send_request(router, prompt=create_prompt(20 * BLOCK_SIZE + 5), max_tokens=1)
    assert servers.decode.get_metric(metric_name) - before == 5
    assert response.usage.prompt_tokens_details.cached_tokens == 0  # They were computed for this request.


def test_concurrent_requests_that_exceed_the_kv_cache_match_the_reference(servers, router, count_transfers):
    prompts = [create_prompt(600) for _ in range(8)]
    results = [run_in_background(generate_output, router, prompt=prompt) for prompt in prompts]
    for prompt, result in zip(prompts, results, strict=True):
        assert_matches_reference(result.result(60), servers, prompt=prompt)
    assert count_transfers()[0] > 0


def test_short_cached_and_prompt_logprobs_requests_skip_the_transfer(servers, router, count_transfers):
    send_request(router, prompt=create_text(50))
    echo_fields = {"prompt": create_prompt(), "echo": True}
    assert_matches_reference(generate_output(router, **echo_fields), servers, **echo_fields)
    assert count_transfers() == (0, 0)

    text = create_text()
    send_request(router, prompt=text)
    num_prefill_requests = router.get_metric("pagetide_router_prefill_requests_total")
    assert send_request(router, prompt=f"{text} and more").usage.prompt_tokens_details.cached_tokens > 250
    assert (
        count_transfers() == (1, 0)
        and router.get_metric("pagetide_router_prefill_requests_total") == num_prefill_requests
    )


def test_transfer_skips_cached_blocks(servers, router, count_transfers):
    prefix = create_prompt(20 * BLOCK_SIZE)
    send_request(router, prompt=[*prefix, 7])
    before, longer_prompt = (
        servers.decode.get_metric("pagetide_kv_transfer_tokens_total"),
        prefix + create_prompt(321),
    )
    assert_matches_reference(generate_output(router, prompt=longer_prompt), servers, prompt=longer_prompt)
    assert servers.decode.get_metric("pagetide_kv_transfer_tokens_total") - before == 320


def test_invalid_request_gets_the_usual_error(router, count_transfers):
    with pytest.raises(openai.BadRequestError, match="2048"):
        send_request(router, prompt=create_prompt(3000))


def test_stalled_transfer_neither_blocks_decoding_nor_corrupts_the_cache(servers, router, count_transfers):
    producer, is_suspended, prompt = servers.prefill.engine_process, threading.Event(), create_prompt()
    send_request(router, prompt=create_prompt())  # connects the NIXL agents
    servers.proxies.prefill.before_read = lambda: (suspend_process(producer), is_suspended.set())
    try:
        stalled = run_in_background(generate_output, router, prompt=prompt)
        assert is_suspended.wait(30)
        assert send_request(router, prompt="Hello").choices and not stalled.done()
        assert_matches_reference(stalled.result(30), servers, prompt=prompt)
        assert count_transfers() == (1, 1)
        assert servers.decode.get_metric(KV_CACHE_USAGE) > 0  # NIXL may still write to the reserved blocks.
    finally:
        producer.resume()
    wait_for_metric(servers.decode, KV_CACHE_USAGE, 0)
    assert_matches_reference(generate_output(router, prompt=prompt), servers, prompt=prompt)


def test_producer_killed_during_a_transfer_falls_back_to_local_prefill(servers, count_transfers):
    producer, consumer = servers.disposable.engine_process, servers.decode.engine_process
    is_suspended, prompt = threading.Event(), create_prompt(1000)
    with run_disaggregated_router(servers.decode, servers.disposable) as router:
        send_request(router, prompt=create_prompt())
        servers.proxies.disposable.before_read = lambda: (suspend_process(producer), is_suspended.set())
        result = run_in_background(generate_output, router, prompt=prompt)
        assert is_suspended.wait(30)
        wait_until(lambda: count_unread_bytes(producer), "NIXL to request the blocks")
        suspend_process(consumer)
        try:
            producer.resume()
            wait_until(lambda: count_unread_bytes(consumer) > 2**15, "the start of the 31 MiB to arrive")
            servers.disposable.process.kill()
            producer.kill()
        finally:
            consumer.resume()
        assert_matches_reference(result.result(30), servers, prompt=prompt)
        assert count_transfers() == (1, 1)

        wait_for_metric(router, "pagetide_router_prefill_backends", 0)
        prompt = create_prompt()
        assert_matches_reference(generate_output(router, prompt=prompt), servers, prompt=prompt)
        assert count_transfers() == (1, 1)


def test_client_disconnect_during_a_transfer_leaks_no_blocks(servers, router, count_transfers):
    has_started, has_disconnected = threading.Event(), threading.Event()
    servers.proxies.prefill.before_read = lambda: (has_started.set(), has_disconnected.wait(30))
    body = json.dumps({"prompt": create_prompt(), "max_tokens": 1500, "ignore_eos": True})
    headers = f"Host: router\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    num_generated_tokens = servers.decode.get_metric("vllm:generation_tokens_total")
    with socket.create_connection(("127.0.0.1", router.http.base_url.port)) as client:
        client.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        assert has_started.wait(30)
    wait_for_metric(servers.decode, "vllm:num_requests_waiting", 0)
    has_disconnected.set()
    wait_until(lambda: count_transfers() == (1, 0), "the transfer to end")
    assert servers.decode.get_metric(KV_CACHE_USAGE) == 0
    assert servers.decode.get_metric("vllm:generation_tokens_total") == num_generated_tokens


def test_producer_unpins_unread_blocks_at_its_timeout(servers):
    prompt = create_prompt()
    post_routed_request(servers.prefill, {"prompt": prompt}, prefill_only=True)
    assert servers.prefill.get_metric(KV_CACHE_USAGE) == 0
    with connect_to_producer(servers.prefill) as connection:
        connection.receive_handshake()
        connection.send_message(
            extend_block_hashes(
                [], prompt, BLOCK_SIZE, Sequence(0, TokenParams(max_tokens=1), prompt).extra_keys
            )
        )
        assert len(connection.receive_message(list[int])) == len(prompt) // BLOCK_SIZE
        wait_until(lambda: servers.prefill.get_metric(KV_CACHE_USAGE), "the blocks to be pinned")
        with pytest.raises(ConnectionError, match="closed the connection"):
            connection.receive_message(bool)
    wait_for_metric(servers.prefill, KV_CACHE_USAGE, 0)


@pytest.mark.parametrize(
    ("name", "salt", "expected_message"),
    [
        ("tuned", "salt-a", "KV transfer rejected: fingerprint mismatch"),
        ("bfloat16", "salt-a", "KV transfer rejected: KV layout mismatch"),
        ("prefill", "salt-b", "not in the KV producer's prefix cache"),
    ],
)
def test_transfer_fails_across_weights_dtypes_or_salts(
    servers, count_transfers, name, salt, expected_message
):
    body = {"prompt": create_prompt(), "cache_salt": "salt-a", "max_tokens": 8, "temperature": 0}
    engine_id = post_routed_request(getattr(servers, name), body | {"cache_salt": salt}, prefill_only=True)
    response = json.loads(post_routed_request(servers.decode, body, kv_producer=engine_id))
    assert response["choices"][0]["text"] == send_request(servers.reference, **body).choices[0].text
    assert count_transfers() == (0, 1) and expected_message in servers.decode.log.splitlines()[-1]


def test_transferred_blocks_are_isolated_by_api_key(servers, count_transfers):
    prompt = create_prompt()
    with run_disaggregated_router(servers.decode, servers.prefill, "--api-key", "alice", "bob") as router:

        def count_cached_tokens(key):
            router.client.api_key = key
            return send_request(router, prompt=prompt).usage.prompt_tokens_details.cached_tokens

        prefill_hit_count = servers.prefill.get_metric("vllm:prefix_cache_hits_total")
        assert count_cached_tokens("alice") == count_cached_tokens("bob") == 0
        assert servers.prefill.get_metric("vllm:prefix_cache_hits_total") == prefill_hit_count
        assert count_cached_tokens("alice") == len(prompt) // BLOCK_SIZE * BLOCK_SIZE
    assert count_transfers() == (2, 0)


def test_router_skips_a_prefill_server_with_different_weights(servers, count_transfers):
    with run_disaggregated_router(servers.decode, servers.tuned) as router:
        send_request(router, prompt=create_prompt())
    assert count_transfers() == (0, 0)


def test_request_cannot_choose_the_producer_address(servers, count_transfers):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        assert post_routed_request(
            servers.decode, {"prompt": create_prompt(), "max_tokens": 1}, kv_producer=address
        )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert count_transfers() == (0, 1)


@pytest.mark.parametrize(("name", "min_port_count"), [("prefill", 2), ("decode", 1)])
def test_transfer_ports_accept_only_peers(servers, name, min_port_count):
    sockets = getattr(servers, name).engine_process.net_connections("inet")
    ports = [tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN]
    assert len(ports) >= min_port_count and {host for host, _ in ports} == {"127.0.0.1"}
    for port in ports:
        socket.create_connection(port, 10, source_address=("127.0.0.1", 0)).close()
        with pytest.raises(TimeoutError):
            socket.create_connection(port, 0.1, source_address=("127.0.0.2", 0))


def test_operator_scrapes_the_tokens_queued_for_the_prefill_pool(servers, router, count_transfers):
    def get_queued_tokens():
        queue, load = (target.http.get("/metrics").text for target in (router, servers.prefill))
        return parse_prefill_queue_metrics(queue).waiting_tokens, parse_replica_metrics(load).waiting_tokens

    producer = servers.prefill.engine_process
    suspend_process(producer)
    try:
        responses = [run_in_background(send_request, router, prompt=create_prompt(600)) for _ in range(3)]
        wait_until(lambda: all(get_queued_tokens()), "a queue in the router and in the server")
    finally:
        producer.resume()
    assert all(response.result(30) for response in responses) and not any(get_queued_tokens())
