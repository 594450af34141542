"""An endpoint that is only a table entry and a dialect module works directly and through a router."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec
import pytest

from pagetide.models.hub import locate_model
from pagetide.protocol import router as router_protocol
from tests.support.checkpoints import write_checkpoint
from tests.support.servers import MODEL, run_router, run_server, wait_until

PATH = "/toy/generate"
PROCESS_OPTIONS = {
    "command": (sys.executable, "-m", "tests.api.toy_endpoint"),
    "cwd": Path(__file__).parents[2],
}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    write_checkpoint(directory, vocab_size=49152, max_position_embeddings=32768)
    shutil.copy(locate_model(MODEL, weights=False) / "tokenizer.json", directory)
    return directory


@contextmanager
def run_targets(model_directory):
    flags = "--behind-router", "--dtype=float32", "--api-key=secret"
    router_flags = "--api-key=secret", "--max-retries=0"
    with (
        run_server(*flags, model=model_directory, **PROCESS_OPTIONS) as server,
        run_router("--backend", server.url, *router_flags, **PROCESS_OPTIONS) as router,
    ):
        server.http.headers["Authorization"] = router.http.headers["Authorization"] = "Bearer secret"
        wait_until(lambda: router.get_metric("pagetide_router_backends"), "the backend")
        yield {"direct": server, "routed": router}


@pytest.fixture(scope="module")
def targets(model_directory):
    with run_targets(model_directory) as targets:
        yield targets


@pytest.fixture(params=["direct", "routed"])
def target(request, targets):
    return targets[request.param]


def test_new_endpoint_generates_the_same_tokens_as_completions(target):
    body = {"prompt": "Hi", "max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    expected = target.http.post("/v1/completions", json=body).json()["choices"][0]["token_ids"]
    assert target.http.post(PATH, json={"input": "Hi"}).json() == {"output": expected}

    *events, last_event, _ = target.http.post(PATH, json={"input": "Hi", "stream": True}).text.split("\n\n")
    assert [token for event in events for token in json.loads(event.removeprefix("data: "))] == expected
    assert last_event == "event: end\ndata: []"


@pytest.mark.parametrize(
    "options, status, expected_message",
    [
        ({"json": {"prompt": "Hi"}}, 400, "input"),
        ({"json": []}, 400, "JSON object"),
        ({"content": b"{}"}, 400, "Content-Type"),
        ({"json": {"input": "Hi"}, "headers": {"Authorization": "Bearer wrong"}}, 401, "API key"),
        ({"json": {"input": "Hi", "model": "unknown"}}, 404, "not served"),
    ],
)
def test_new_endpoint_has_its_own_error_format(target, options, status, expected_message):
    response = target.http.post(PATH, **options)
    assert response.json().keys() == {"status", "detail"}
    assert response.status_code == response.json()["status"] == status
    assert expected_message in response.json()["detail"]


def test_new_endpoint_is_in_the_openapi_document(target):
    document = target.http.get("/openapi.json").json()
    operation = document["paths"][PATH]["post"]

    def get_property_names(definition):
        name = definition["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
        return document["components"]["schemas"][name]["properties"].keys()

    assert "input" in get_property_names(operation["requestBody"])
    assert get_property_names(operation["responses"]["200"]) == {"output"}
    assert get_property_names(operation["responses"]["400"]) == {"status", "detail"}


def test_new_endpoint_fails_streams_in_its_format_and_queues_by_its_prompt_field(model_directory):
    body = {"input": "Hi", "length": 30_000, "stream": True}
    with ThreadPoolExecutor() as pool, run_targets(model_directory) as targets, ExitStack() as stack:
        streams = {
            name: stack.enter_context(target.http.stream("POST", PATH, json=body)).iter_lines()
            for name, target in targets.items()
        }
        assert all(next(lines).startswith("data: [") for lines in streams.values())
        targets["direct"].engine_process.kill()
        for name, expected_status in ("direct", 500), ("routed", 502):
            *_, event_line, data_line, _ = streams[name]
            assert event_line == "event: failure"
            assert json.loads(data_line.removeprefix("data: "))["status"] == expected_status

        router = targets["routed"]  # It now has no backend, so a request stays in its queue.
        pool.submit(router.http.post, PATH, json={"input": "a" * 400})
        assert wait_until(lambda: router.get_metric("pagetide_router_waiting_tokens"), "the request") == 100


def post_routed_request(server, body, headers=None):
    content = msgspec.msgpack.encode(router_protocol.RoutedRequest(json.dumps(body).encode()))
    headers = {"Content-Type": router_protocol.MEDIA_TYPE} | (headers or {})
    return server.http.post(router_protocol.PATH_PREFIX + PATH, content=content, headers=headers)


@pytest.mark.parametrize("stream", [False, True])
def test_final_routed_frame_carries_usage(targets, stream):
    response = post_routed_request(targets["direct"], {"input": "Hello there", "stream": stream})
    *_, final_frame = router_protocol.FrameDecoder().feed(response.content)
    usage = msgspec.msgpack.decode(final_frame.metadata, type=router_protocol.Usage)
    assert usage == router_protocol.Usage(prompt_tokens=2, cached_tokens=0, output_tokens=4)


def test_routed_request_with_unsupported_version_is_rejected(targets):
    response = post_routed_request(targets["direct"], {"input": "Hi"}, {router_protocol.VERSION_HEADER: "99"})
    assert response.status_code == router_protocol.STATUS_UNSUPPORTED_VERSION
    assert "peer=99" in response.json()["detail"]
