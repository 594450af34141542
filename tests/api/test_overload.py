"""Authentication, admission, preemption and log privacy, on a server with little capacity."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import psutil
import pytest

from tests.support.servers import wait_until

PRIVATE_PROMPT = "My diary says that"


def create_completion(server, max_tokens, *, priority=0, **fields):
    extra_body = {"ignore_eos": True, "priority": priority}
    fields = {"prompt": PRIVATE_PROMPT} | fields
    return server.client.completions.create(model="", max_tokens=max_tokens, extra_body=extra_body, **fields)


@contextmanager
def suspend_engine(server):
    server.engine_process.suspend()
    try:
        yield
    finally:
        server.engine_process.resume()


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer secre", "Basic secret", "secret", b"Bearer \xff"])
def test_only_probes_and_metrics_need_no_key(small_server, header):
    def get_status(method, path):
        return small_server.http.request(method, path, headers={"Authorization": header}).status_code

    paths = small_server.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]]
    routes += [("get", "/openapi.json"), ("get", "/health/"), ("get", "/nothing")]
    statuses = {path: code for method, path in routes if (code := get_status(method, path)) != 401}
    assert statuses == {"/health": 200, "/ready": 200, "/metrics": 200}


def test_seeded_output_is_unchanged_by_batching_and_preemption(small_server):
    fields = {"seed": 5, "temperature": 1.2, "frequency_penalty": 0.5}
    (unbatched,) = create_completion(small_server, 30, **fields).choices
    batch = create_completion(small_server, 30, n=4, **fields).choices
    assert batch[0].text == unbatched.text and len({choice.text for choice in batch}) == 4

    # Four sequences of higher priority fill the batch.
    num_preemptions = small_server.get_metric("vllm:num_preemptions_total")
    other_prompts = [[token] * 62 for token in (100, 200, 300)]
    with ThreadPoolExecutor() as pool, suspend_engine(small_server):
        competing_stream = create_completion(small_server, 30, prompt=other_prompts[:2], stream=True)
        preempted = pool.submit(create_completion, small_server, 30, priority=1, **fields)
        wait_until(lambda: small_server.get_metric("vllm:num_requests_waiting") == 3, "the requests to queue")
        small_server.engine_process.resume()
        wait_until(lambda: small_server.get_metric("vllm:num_requests_running") == 3, "the requests to run")
        create_completion(small_server, 8, prompt=other_prompts[2], n=2)
        assert preempted.result().choices[0].text == unbatched.text
        competing_stream.close()
    assert small_server.get_metric("vllm:num_preemptions_total") > num_preemptions


def test_full_queue_rejects_new_requests_and_completes_admitted_ones(small_server):
    wait_until(lambda: small_server.get_metric("vllm:kv_cache_usage_perc") == 0, "an idle engine")
    with suspend_engine(small_server):
        streams = [create_completion(small_server, 2, stream=True) for _ in range(8)]
        assert small_server.get_metric("pagetide_queued_tokens") == 8 * 4
        with pytest.raises(openai.InternalServerError, match="queue is full") as rejection:
            create_completion(small_server, 1, stream=True)
    assert (rejection.value.status_code, rejection.value.response.headers["Retry-After"]) == (503, "1")
    assert [list(stream)[-1].choices[0].finish_reason for stream in streams] == ["length"] * 8
    assert small_server.get_metric("pagetide_requests_refused_total") == 1


def test_send_timeout_resets_a_stalled_client(small_server):
    body = json.dumps({"tokens": [1] * 1_000_000})  # 12 MB of text, which exceeds the socket buffers.
    head = "POST /detokenize HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer secret\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    api = psutil.Process(small_server.process.pid)
    with socket.create_connection(("127.0.0.1", small_server.http.base_url.port)) as client:
        client.sendall((head + body).encode())
        assert client.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: client.getsockname() not in [c.raddr for c in api.net_connections()], "the reset")


def test_prompts_are_not_logged(small_server):
    create_completion(small_server, 1)
    chat = {"messages": [{"role": "user", "content": PRIVATE_PROMPT}], "max_tokens": 1}
    tool = {"function": {"name": "f", "parameters": {"type": PRIVATE_PROMPT}}}
    invalid_completion_fields = [
        {"max_tokens": PRIVATE_PROMPT},
        {"model": PRIVATE_PROMPT},
        {PRIVATE_PROMPT: 1},
        {"prompt": PRIVATE_PROMPT * 100},
        {"prompt": PRIVATE_PROMPT + "\ud800"},
        {"guided_regex": "diary("},
        {"guided_grammar": "root ::= diary ("},
        {"guided_json": {"$ref": "#/diary"}},
    ]
    invalid_chat_fields = [
        {"messages": [{"role": "user", "content": [{"type": PRIVATE_PROMPT}]}]},
        {"messages": [{"role": "assistant", "tool_calls": PRIVATE_PROMPT}]},
        {"tools": [tool], "tool_choice": "required"},
    ]
    requests = [
        ("/v1/completions", json.dumps({"prompt": PRIVATE_PROMPT} | fields))
        for fields in invalid_completion_fields
    ]
    requests += [("/v1/chat/completions", json.dumps(chat | fields)) for fields in invalid_chat_fields]
    requests += [("/tokenize", PRIVATE_PROMPT), ("/diary?prompt=diary", "{}")]
    for path, body in requests:
        response = small_server.http.post(path, content=body, headers={"Content-Type": "application/json"})
        assert response.is_client_error, body
    with socket.create_connection(("127.0.0.1", small_server.http.base_url.port)) as client:
        client.sendall(f"{PRIVATE_PROMPT}\r\n\r\n".encode())
        assert client.recv(12) == b"HTTP/1.1 400"
    assert "diary" not in small_server.log and "secret" not in small_server.log


def test_unexpected_exception_is_logged_without_its_message(small_server):
    response = small_server.http.post("/tokenize", json={"prompt": " diary", "return_token_strs": True})
    assert (response.status_code, response.json()["error"]["code"]) == (500, 500)
    wait_until(lambda: "ValueError" in small_server.log, "the error to be logged")
    assert "tokenize.py" in small_server.log and "diary" not in small_server.log
