"""Shutdown and engine failure. Each test terminates a server of its own."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.servers import has_exited, run_server, wait_until


def create_completion(server, max_tokens, **fields):
    return server.client.completions.create(
        model="", prompt="Hello", max_tokens=max_tokens, extra_body={"ignore_eos": True}, **fields
    )


def test_sigterm_fails_readiness_and_drains_open_requests():
    with run_server(start_new_session=True) as server:
        engine = server.engine_process
        assert not any("libtorch" in region.path for region in engine.parent().memory_maps())
        stream = create_completion(server, 40, stream=True, stream_options={"include_usage": True})
        next(stream)
        engine.suspend()  # Keeps the request open during the checks below.
        os.killpg(server.process.pid, signal.SIGTERM)
        wait_until(lambda: server.http.get("/ready").status_code == 503, "the server to become unready")
        assert server.http.get("/health").status_code == 200
        with pytest.raises(openai.InternalServerError) as rejection:
            create_completion(server, 1)
        assert (rejection.value.status_code, rejection.value.response.headers["Retry-After"]) == (503, "1")
        engine.resume()
        assert list(stream)[-1].usage.completion_tokens == 40
        assert server.process.wait(timeout=30) == 0
        assert has_exited(engine)


@pytest.mark.parametrize(
    "flags, target, signal_number, expected_message, exit_code",
    [
        ([], "engine", signal.SIGKILL, "The engine died", 1),
        (["--step-timeout", "3"], "engine", signal.SIGSTOP, "stopped making progress", 1),
        (["--shutdown-timeout", "0.2"], "api", signal.SIGTERM, "shut down before", 0),
    ],
    ids=["engine dies", "engine hangs", "drain times out"],
)
def test_shutdown_fails_open_requests_and_leaves_no_process(
    flags, target, signal_number, expected_message, exit_code
):
    with ThreadPoolExecutor() as pool, run_server(*flags) as server:
        engine = server.engine_process
        non_streaming, stream = (
            pool.submit(create_completion, server, 8000),
            create_completion(server, 8000, stream=True),
        )
        wait_until(lambda: server.get_metric("vllm:num_requests_running") == 2, "both requests to run")
        (engine if target == "engine" else server.process).send_signal(signal_number)
        with pytest.raises(openai.APIError, match=expected_message):
            list(stream)
        with pytest.raises(openai.InternalServerError, match=expected_message):
            non_streaming.result()
        assert server.process.wait(timeout=30) == exit_code
        assert has_exited(engine)
        assert "Traceback" not in server.log


def test_engine_exits_with_the_api_process_even_while_starting():
    with run_server(wait=False) as server:
        engine = server.engine_process
        server.process.kill()
        wait_until(lambda: has_exited(engine), "the engine to exit")
