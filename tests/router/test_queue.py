"""Requests wait in the router, within limits, until a server has capacity."""

import re
import socket

import msgspec
import openai
import pytest

from pagetide.protocol import router as protocol
from tests.router.fakes import NonPagetideServer, serve_in_thread
from tests.support.clients import (
    collect_stream,
    count_sequences,
    run_in_background,
    send_request,
    start_endless_stream,
    wait_for_metric,
)
from tests.support.servers import wait_until

WAITING = "vllm:num_requests_waiting"
SEQUENCE_LIMIT = 5  # of the base server: a batch of four, and one to keep it full


def test_two_routers_do_not_exceed_a_servers_capacity(servers, start_router):
    server = servers.base
    routers = [start_router([server]), start_router([server])]
    streams = [run_in_background(start_endless_stream, routers[index % 2]) for index in range(12)]
    wait_until(
        lambda: sum(router.get_metric(WAITING) for router in routers) == 12 - SEQUENCE_LIMIT,
        "the rest to wait",
    )
    wait_for_metric(server, "vllm:num_requests_running", 4)
    while streams:  # Each disconnect reaches the server, and admits one more request.
        assert count_sequences(server) <= SEQUENCE_LIMIT
        started = wait_until(lambda: [stream for stream in streams if stream.done()], "a stream to start")[0]
        started.result().close()
        streams.remove(started)
    wait_until(lambda: not count_sequences(server), "every abort")


def test_high_priority_bypasses_the_queue_and_a_new_backend_drains_it(
    servers, start_router, start_proxy, exit_stack
):
    new = start_proxy(servers.tuned, is_up=False)
    router = start_router([servers.base, new])
    exit_stack.enter_context(start_endless_stream(router, n=SEQUENCE_LIMIT))
    waiting = run_in_background(send_request, router)
    wait_for_metric(router, WAITING, 1)
    assert router.http.post("/tokenize", json={"prompt": "Hello"}).json()["count"] == 1
    assert send_request(router, priority=-1).usage.completion_tokens == 4 and not waiting.done()
    new.is_up = True
    assert waiting.result(10).usage.completion_tokens == 4 and new.num_requests == 1


def test_only_valid_requests_are_queued_at_zero_replicas(servers, start_router, start_proxy):
    backend = start_proxy(servers.base, is_up=False)
    router = start_router([backend], "--served-model-name", "tiny", "--max-body-bytes", "1000")
    http, body = router.http, {"prompt": "Hello"}
    assert [model.id for model in router.client.models.list()] == ["tiny"]
    assert all(http.get(path).is_success for path in ("/health", "/ready", "/metrics", "/version"))
    json_headers, msgpack_headers = (
        {"Content-Type": "application/json"},
        {"Content-Type": protocol.MEDIA_TYPE},
    )
    routed_request = msgspec.msgpack.encode(protocol.RoutedRequest(b"{}"))
    for status, path, request in [
        (401, "/v1/completions", {"json": body, "headers": {"Authorization": "Bearer wrong"}}),
        (404, "/v1/completions", {"json": body | {"model": "another"}}),
        (400, "/v1/completions", {"content": b"{", "headers": json_headers}),
        (400, "/v1/completions", {"content": b"[]", "headers": json_headers}),
        (413, "/v1/completions", {"json": {"prompt": "a" * 1000}}),
        (413, "/v1/completions", {"content": iter([b" " * 600] * 2), "headers": json_headers}),
        (400, "/v1/completions", {"content": routed_request, "headers": msgpack_headers}),
        (404, "/routed/v1/completions", {"content": routed_request, "headers": msgpack_headers}),
    ]:
        assert http.post(path, **request).json()["error"]["code"] == status
    assert router.get_metric("pagetide_router_requests_total", model_name="tiny") == 0

    queued = run_in_background(send_request, router, prompt="word " * 100)
    wait_for_metric(router, WAITING, 1)
    assert router.get_metric("pagetide_router_requests_total") == 1
    assert 100 <= router.get_metric("pagetide_router_waiting_tokens") <= 150
    assert router.get_metric("pagetide_router_queue_time_seconds_count") == 0
    backend.is_up = True
    assert queued.result(10).usage.completion_tokens == 4
    assert router.get_metric("pagetide_router_queue_time_seconds_count") == 1
    assert router.client.models.list().data[0].max_model_len == 32768
    assert router.get_metric(WAITING) == router.get_metric("pagetide_router_requests_in_flight") == 0


def test_queue_limits_length_bytes_and_time(servers, start_router, start_proxy):
    limits = "--max-num-queued-reqs", "2", "--max-queued-bytes", "3000", "--queue-timeout", "1.5"
    router = start_router([start_proxy(servers.base, is_up=False)], *limits)

    def assert_rejected(future, flag):
        error = future.exception(10)
        assert error.status_code == 503 and flag in error.message and error.response.headers["Retry-After"]

    with pytest.raises(openai.APITimeoutError):
        router.client.completions.create(model="tiny", prompt="a" * 2000, timeout=0.1)
    wait_for_metric(router, WAITING, 0)
    first = run_in_background(send_request, router, prompt="a" * 2000)
    wait_for_metric(router, WAITING, 1)
    assert_rejected(run_in_background(send_request, router, prompt="a" * 2000), "--max-queued-bytes")
    second = run_in_background(send_request, router)
    wait_for_metric(router, WAITING, 2)
    assert_rejected(run_in_background(send_request, router), "--max-num-queued-reqs")
    high_priority = run_in_background(send_request, router, priority=-1)
    assert_rejected(second, "--max-num-queued-reqs")
    assert_rejected(first, "--queue-timeout")
    assert_rejected(high_priority, "--queue-timeout")


def test_misconfigured_backend_is_reported_and_logged_once(start_router, exit_stack):
    backend = exit_stack.enter_context(serve_in_thread(NonPagetideServer(status=404)))
    router = start_router([backend])
    for response_fields, cause in [
        ({"status": 404}, "--behind-router"),
        ({"status": 401}, "rejected the router's API key"),
        ({"text": "<html>Welcome</html>"}, "is not a Pagetide server"),
        ({"headers": {protocol.VERSION_HEADER: "3"}}, "peer=3"),
    ]:
        backend.response_fields = response_fields
        wait_until(lambda cause=cause: cause in router.log, cause)
        with pytest.raises(openai.InternalServerError, match=cause):
            send_request(router)
    assert router.log.count(backend.url) == 4


def test_prefix_affinity_holds_across_routers(servers, start_router):
    def send_turn(router, messages):
        messages.append({"role": "user", "content": "Go on. " * 30})
        response = send_request(router, messages=messages)
        messages.append({"role": "assistant", "content": "Yes."})
        return response.usage

    backends = [servers.base, servers.tuned]
    routers = [start_router(backends), start_router(backends)]
    conversations = [[{"role": "system", "content": f"You are {name}. " * 40}] for name in "ABC"]
    lengths = [send_turn(routers[0], messages).prompt_tokens for messages in conversations]
    for router in routers[1], routers[0], start_router(backends):
        for index in 1, 0, 2:
            usage = send_turn(router, conversations[index])
            assert usage.prompt_tokens_details.cached_tokens > lengths[index] - 16
            lengths[index] = usage.prompt_tokens


def test_responses_and_errors_pass_through_unchanged(servers, start_router):
    router = start_router([servers.tuned])
    for path, body in [
        ("/v1/completions", {"prompt": "Hello", "seed": 1, "stream": True, "max_tokens": 1}),
        ("/v1/completions", {"prompt": "Hello", "seed": 1, "priority": "3", "n": 2.0}),
        ("/v1/completions", {"prompt": "Hello", "model": "another"}),
        ("/v1/completions", {"prompt": "Hello", "journal": "[0,[5]]"}),
        ("/v1/completions", {"prompt": "Hello", "priority": 2**70, "n": "many", "model": 7}),
        ("/v1/chat/completions", {"messages": [], "stream": True}),
        ("/detokenize", {"tokens": [81, 82]}),
    ]:
        routed, direct = (
            target.http.post(path, json=body, headers={"X-Request-Id": "r1"})
            for target in (router, servers.tuned)
        )
        assert routed.status_code == direct.status_code
        assert routed.headers["Content-Type"] == direct.headers["Content-Type"]
        assert re.sub(r'"created":\d+', "", routed.text) == re.sub(r'"created":\d+', "", direct.text)
    assert router.http.get("/openapi.json").json() == servers.tuned.http.get("/openapi.json").json()

    with pytest.raises(openai.APITimeoutError):  # A non-streaming request is aborted too.
        router.client.completions.create(
            model="tiny", prompt="a", max_tokens=32000, extra_body={"ignore_eos": True}, timeout=0.2
        )
    wait_until(lambda: not count_sequences(servers.tuned), "the abort", timeout=3)


def test_draining_router_finishes_open_and_new_requests(servers, start_router, start_proxy):
    proxy = start_proxy(servers.tuned)
    router = start_router([proxy])
    stream = send_request(router, stream=True, max_tokens=1000, ignore_eos=True)
    proxy.is_stalled = True
    router.process.terminate()
    wait_until(lambda: router.http.get("/ready").status_code == 503, "/ready to fail")
    assert router.http.get("/health").is_success
    proxy.is_stalled = False
    new_response = router.http.post("/v1/completions", json={"prompt": "Hello"})
    assert new_response.is_success and new_response.headers["Connection"] == "close"
    assert collect_stream(stream)[1]["completion_tokens"] == 1000
    assert router.process.wait(10) == 0 and "Traceback" not in router.log


def test_shutdown_timeout_ends_a_stream_with_an_error(servers, start_router):
    router = start_router([servers.tuned], "--shutdown-timeout", "0")
    stream = start_endless_stream(router)
    router.process.terminate()
    with pytest.raises(openai.APIError, match="router shut down"):
        collect_stream(stream)
    assert router.process.wait(10) == 0 and "Traceback" not in router.log


def test_malformed_request_is_not_quoted_in_the_log(servers, start_router):
    router = start_router([servers.tuned])
    with socket.create_connection(("127.0.0.1", router.http.base_url.port)) as client:
        client.sendall(b"GET /v1/models HTTP/1.1\r\nAuthorization: Bearer secret\x01\r\n\r\n")
        assert b" 400 " in client.recv(100)
    assert "secret" not in router.log
