"""After SIGTERM, a client that reads slowly gets its complete response, or a transport error."""

import http.client
import json
import socket
import subprocess
import time
from contextlib import closing

import pytest

from pagetide.http.drain import FINAL_WRITE_SECONDS
from tests.support.clients import count_sequences
from tests.support.servers import wait_until

# Each choice echoes the prompt, so the response is several times what the kernel buffers for a socket.
LARGE_REQUEST = {"prompt": ("-" * 64 + " ") * 2000, "echo": True, "max_tokens": 2, "n": 128}
SMALL_REQUEST = LARGE_REQUEST | {"n": 4}  # It fits in the kernel's send buffer.
PAST_FINAL_WRITES_SECONDS = 2 * FINAL_WRITE_SECONDS + 2  # a process that does not wait has exited by then


@pytest.fixture
def start_request(exit_stack):
    def start_request(target, body, version="1.1"):
        """Return the response once its headers have arrived. Its body is left unread."""
        connection = exit_stack.enter_context(socket.socket())
        connection.settimeout(60)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        connection.connect(("127.0.0.1", target.http.base_url.port))
        content = json.dumps(body)
        connection.sendall(
            f"POST /v1/completions HTTP/{version}\r\nHost: test\r\nAuthorization: Bearer unused\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
        )
        response = exit_stack.enter_context(closing(http.client.HTTPResponse(connection)))
        response.begin()
        assert response.status == 200
        return response

    return start_request


def count_finished_choices(body):
    documents = body.split(b"data: ")[1:-1] if body.endswith(b"data: [DONE]\n\n") else [body]
    choices = [choice for document in documents for choice in json.loads(document)["choices"]]
    return sum(choice["finish_reason"] is not None for choice in choices)


def assert_keeps_running(*targets):
    with pytest.raises(subprocess.TimeoutExpired):
        targets[0].process.wait(PAST_FINAL_WRITES_SECONDS)
    assert all(target.process.poll() is None for target in targets)


def assert_exits_cleanly(*targets):
    for target in targets:
        assert target.process.wait(30) == 0 and "Traceback" not in target.log


def test_server_and_router_deliver_complete_responses_before_exiting(servers, start_router, start_request):
    server = servers.drained
    large_router, small_router = start_router([servers.tuned]), start_router([servers.tuned])
    cases = [
        (target, body | {"stream": is_streamed})
        for target, body in [
            (server, LARGE_REQUEST),
            (large_router, LARGE_REQUEST),
            (small_router, SMALL_REQUEST),
        ]
        for is_streamed in (False, True)
    ]
    responses = [start_request(*case) for case in cases]
    wait_until(lambda: not count_sequences(server), "generation to end")
    targets = server, large_router, small_router
    for target in targets:
        target.process.terminate()
    assert_keeps_running(*targets)
    for response, (_, body) in zip(responses, cases, strict=True):
        assert count_finished_choices(response.read()) == body["n"]
    assert_exits_cleanly(*targets)


def test_response_truncated_by_shutdown_timeout_is_a_transport_error(servers, start_router, start_request):
    targets = servers.expired, start_router([servers.tuned], "--shutdown-timeout", "0")
    # The streams echo all their prompts at once. Under HTTP/1.0, only the connection's end delimits one.
    responses = [
        start_request(target, LARGE_REQUEST | {"stream": is_streamed}, version)
        for target in targets
        for is_streamed, version in [(False, "1.1"), (True, "1.1"), (True, "1.0")]
    ]
    wait_until(
        lambda: not count_sequences(servers.expired) + count_sequences(servers.tuned), "generation to end"
    )
    for target in targets:
        target.process.terminate()
    assert_exits_cleanly(*targets)
    for response in responses:
        with pytest.raises(ConnectionResetError):
            response.read()


def test_stream_is_delivered_after_its_server_has_exited(servers, start_router, start_proxy, start_request):
    """The router is blocked on its client for longer than `--backend-timeout`, with the rest received."""
    backend = start_proxy(servers.tuned)
    router = start_router([backend], "--backend-timeout", "2")
    response = start_request(router, LARGE_REQUEST | {"stream": True, "max_tokens": 8, "ignore_eos": True})
    wait_until(lambda: not count_sequences(servers.tuned), "generation to end")
    backend.are_reports_up = False
    time.sleep(4)
    assert count_finished_choices(response.read()) == LARGE_REQUEST["n"]
    assert router.get_metric("pagetide_router_losses_total") == 0


def test_send_timeout_does_not_disconnect_a_slow_reader(servers, start_router, start_request):
    response = start_request(start_router([servers.tuned], "--send-timeout", "1.5"), LARGE_REQUEST)
    body = b""
    for _ in range(30):  # too little for the kernel to take more from the router
        body += response.read(2**14)
        time.sleep(0.1)
    assert count_finished_choices(body + response.read()) == LARGE_REQUEST["n"]
