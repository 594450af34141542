"""Routers and servers of this release and the previous one, side by side as during an upgrade."""

import itertools
import signal
import threading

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
from tests.support.previous_release import PREVIOUS_VERSION, extract_previous_release
from tests.support.servers import run_server, wait_until

LONG_PROMPT = "straightforward " * 250  # long enough for prefix affinity to outweigh four sequences
LONG_STREAM_TOKENS = 1000


class LoadGenerator:
    """Two clients for each router, which alternate streaming and non-streaming requests."""

    def __init__(self, routers, prompt):
        self._prompt = prompt
        self._stopped = threading.Event()
        self._counts = [0] * (2 * len(routers))
        self._clients = [run_in_background(self._run_client, *args) for args in enumerate(routers * 2)]

    def _run_client(self, index, router):
        for is_streaming in itertools.cycle([True, False]):
            if self._stopped.is_set():
                return
            response = send_request(
                router, stream=is_streaming, prompt=self._prompt, max_tokens=8, ignore_eos=True
            )
            usage = collect_stream(response)[1] if is_streaming else response.usage.model_dump()
            assert usage["completion_tokens"] == 8
            self._counts[index] += 1

    def wait_for_responses(self):
        """Wait until each client has four more responses, or raise the error that stopped one."""
        targets = [count + 4 for count in self._counts]

        def has_reached_targets():
            for client in self._clients:
                if client.done():
                    client.result()
            return all(count >= target for count, target in zip(self._counts, targets, strict=True))

        wait_until(has_reached_targets, "responses")

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self._stopped.set()
        for client in self._clients:
            client.result(30)


def test_draining_the_last_previous_server_loses_no_request(
    servers, model_directory, start_router, start_proxy, exit_stack, tmp_path
):
    previous_environment = extract_previous_release(tmp_path) | {"OMP_NUM_THREADS": "1"}
    flags = "--behind-router", "--served-model-name", "tiny", "--dtype", "float32"
    previous_server = exit_stack.enter_context(
        run_server(*flags, model=model_directory, env=previous_environment)
    )
    current_server = start_proxy(servers.base)
    backends = [previous_server, current_server]
    current_router, previous_router = routers = [
        start_router(backends),
        start_router(backends, env=previous_environment),
    ]
    for process in previous_server, previous_router:
        assert process.http.get("/version").json()["version"] == PREVIOUS_VERSION

    def wait_for_backends(expected):
        for router in routers:
            wait_for_metric(router, "pagetide_router_backends", expected)

    with LoadGenerator(routers, "Hello") as load:
        load.wait_for_responses()
    assert current_server.num_requests > 0 and previous_server.get_metric("vllm:generation_tokens_total") > 0

    # Start streams on the previous server, and suspend its engine so that they are open at the SIGTERM.
    current_server.is_up = False
    wait_for_backends(1)
    endless_streams = [start_endless_stream(router, prompt=LONG_PROMPT) for router in routers]
    long_streams = [
        send_request(router, prompt=LONG_PROMPT, stream=True, max_tokens=LONG_STREAM_TOKENS, ignore_eos=True)
        for router in routers
    ]
    previous_server.engine_process.suspend()
    assert count_sequences(previous_server) == 4
    current_server.is_up = True
    wait_for_backends(2)
    with LoadGenerator(routers, LONG_PROMPT) as load:
        wait_until(lambda: count_sequences(previous_server) > 4, "requests to follow their prefix")
        previous_server.process.terminate()
        wait_for_backends(1)
        previous_server.engine_process.resume()
        load.wait_for_responses()
        # A stream cannot move to another version, so it finishes on the draining server.
        for stream in long_streams:
            assert collect_stream(stream)[1]["completion_tokens"] == LONG_STREAM_TOKENS

        # One that outlasts --shutdown-timeout, which SIGINT cuts short, ends with an error.
        previous_server.process.send_signal(signal.SIGINT)
        messages = "another Pagetide version", "different weights"
        for stream, message in zip(endless_streams, messages, strict=True):
            with pytest.raises(openai.APIError, match=message):
                collect_stream(stream)
        assert previous_server.process.wait(30) == 0
        load.wait_for_responses()
    assert current_router.get_metric("pagetide_tenant_tokens_total", type="output") > 0
    for process in *routers, previous_server:
        assert "Traceback" not in process.log


def test_server_states_its_versions_and_rejects_a_router_with_none_in_common(servers):
    server = servers.tuned
    with server.http.stream("GET", protocol.REPORTS_PATH) as reports:
        assert reports.headers[protocol.VERSION_HEADER] == "1,2"
    response = server.http.post(
        "/routed/v1/completions",
        content=msgspec.msgpack.encode(protocol.RoutedRequest(b'{"prompt": "a"}')),
        headers={protocol.VERSION_HEADER: "98,99", "Content-Type": protocol.MEDIA_TYPE},
    )
    assert response.status_code == protocol.STATUS_UNSUPPORTED_VERSION
    assert "local=1,2, peer=98,99" in response.text and "local=1,2, peer=98,99" in server.log


def test_router_states_its_versions(start_router, exit_stack):
    backend = exit_stack.enter_context(serve_in_thread(NonPagetideServer(status=404)))
    start_router([backend])
    assert wait_until(lambda: backend.last_request_headers)[protocol.VERSION_HEADER] == "1,2"
