"""Downloading a model from a mock Hub on loopback that rejects, fails or is unreachable."""

import hashlib
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from pagetide.errors import ExitReason, StartupError
from pagetide.models.download import MAX_ATTEMPTS, MAX_RETRY_DELAY
from pagetide.models.hub import locate_model
from pagetide.models.shards import INDEX_FILE, find_shards
from tests.models.configs import SMALL_CONFIG

COMMIT = "0123456789abcdef0123456789abcdef01234567"
CONFIG = json.dumps(SMALL_CONFIG).encode()
FILES = {"config.json": CONFIG, "model.safetensors": b"weights", "pytorch_model.bin": b"pickle"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server, self.path.partition(f"/resolve/{COMMIT}/")[2]
        hub.requests.append(request := f"{self.command} {self.path}")
        fault = hub.fault if hub.fault_pattern in request and hub.fault_count else None
        hub.fault_count -= fault is not None
        if fault == "timeout":
            hub.released.wait()
        elif isinstance(fault, int):
            self.respond(fault, headers=hub.fault_headers)
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        elif fault == "disconnect":
            pass
        elif "/acme/model/" not in self.path:
            self.respond(401, headers={"X-Error-Code": "RepoNotFound"})
        elif "/revision/" in self.path and not self.path.endswith(("/main", COMMIT)):
            self.respond(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif name and fault == "gated":  # The Hub lists a gated model's files to anyone.
            self.respond(401, headers={"X-Error-Code": "GatedRepo"})
        elif name:
            self.respond(200, hub.files[name], truncate=fault == "truncate")
        elif "/tree/" in self.path:
            tree = [{"type": "file", "path": p, "size": len(b), "oid": COMMIT} for p, b in hub.files.items()]
            self.respond(200, json.dumps(tree).encode())
        else:
            self.respond(200, json.dumps({"id": "acme/model", "sha": COMMIT}).encode())

    do_HEAD = do_GET

    def respond(self, status, body=b"", *, headers=(), truncate=False):
        self.send_response(status)
        etag = f'"{hashlib.sha1(body).hexdigest()}"'
        for name, value in dict(headers, ETag=etag).items():
            self.send_header(name, value)
        self.send_header("Content-Length", len(body))
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET" and not truncate:
            self.wfile.write(body)


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.requests, self.delays = dict(FILES), [], []
        self.released = threading.Event()
        self.inject_fault(None)

    def inject_fault(self, fault, *, pattern="", count=sys.maxsize, headers=()):
        """Fail the next `count` requests whose method and path contain `pattern`."""
        self.fault, self.fault_pattern, self.fault_count, self.fault_headers = fault, pattern, count, headers


def record_delays(monkeypatch, delays):
    """Daemon threads of earlier tests still poll, so only this thread and new ones skip their sleeps."""
    sleep, other_threads = time.sleep, set(threading.enumerate()) - {threading.current_thread()}
    monkeypatch.setattr(
        time,
        "sleep",
        lambda seconds: (sleep if threading.current_thread() in other_threads else delays.append)(seconds),
    )


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with MockHub() as server:
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_ETAG_TIMEOUT": 1,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        record_delays(monkeypatch, server.delays)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.released.set()
        server.shutdown()


def list_files(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


def build_index(*shard_names):
    return json.dumps({"weight_map": {f"tensor{n}": name for n, name in enumerate(shard_names)}}).encode()


def locate_in_subprocess(cache_directory, revision, **variables):
    """huggingface_hub reads its environment once, at import."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": constants.ENDPOINT, "HF_HOME": str(cache_directory), **variables}
    program = "import sys, pagetide.models.hub as hub; hub.locate_model('acme/model', *sys.argv[1:])"
    subprocess.run([sys.executable, "-c", program, revision, cache_directory], env=environment, check=True)


@pytest.mark.parametrize("fault", [None, "timeout", 503, 429, "disconnect"])
def test_cached_model_starts_without_the_hub(hub, fault):
    directory = locate_model("acme/model")
    assert list_files(directory) == {"config.json", "model.safetensors"}
    hub.inject_fault(fault)
    assert locate_model("acme/model") == directory
    assert not hub.delays


def test_modelopt_config_downloads_with_the_metadata(hub):
    hub.files["hf_quant_config.json"] = json.dumps({"quantization": {"quant_algo": "W4A16_AWQ"}}).encode()
    with pytest.raises(StartupError, match="quant_algo=W4A16_AWQ"):
        locate_model("acme/model")
    assert not any("model.safetensors" in request for request in hub.requests)


def test_cached_commit_sends_no_request(hub, tmp_path):
    locate_model("acme/model")
    hub.requests.clear()
    locate_in_subprocess(tmp_path, COMMIT)  # With telemetry on, which has requests of its own.
    assert hub.requests == []


@pytest.mark.parametrize("has_listing", [True, False])
def test_partly_cached_commit_is_completed(hub, has_listing):
    directory = locate_model("acme/model", weights=False)
    if not has_listing:
        shutil.rmtree(directory.parents[1] / "trees")
    hub.inject_fault(503, count=1)
    assert list_files(locate_model("acme/model", COMMIT)) == {"config.json", "model.safetensors"}


def test_offline_mode_uses_the_cache_and_does_not_retry(hub, monkeypatch):
    directory = locate_model("acme/model", weights=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate_model("acme/model", weights=False) == directory
    with pytest.raises(StartupError, match="HF_HUB_OFFLINE is set"):
        locate_model("acme/model")
    assert not hub.delays


@pytest.mark.parametrize("fault", [429, 500, 503, "reset"])
@pytest.mark.parametrize(
    "pattern", ["/revision/", "/tree/", "HEAD /acme", f"GET /acme/model/resolve/{COMMIT}/model.safetensors"]
)
def test_transient_failure_is_retried(hub, fault, pattern):
    hub.inject_fault(fault, pattern=pattern, count=2, headers={"Retry-After": "1"})
    assert (locate_model("acme/model") / "model.safetensors").read_bytes() == b"weights"
    assert hub.fault_count == 0


@pytest.mark.parametrize(
    "headers, expected_delays",
    [
        ({}, [1, 2, 4, 8]),
        ({"Retry-After": "7"}, [7] * 4),
        ({"Retry-After": "86400"}, [MAX_RETRY_DELAY] * 4),
        ({"RateLimit": '"api";r=0;t=55'}, [55] * 4),
    ],
)
def test_retries_are_bounded_and_follow_the_response_headers(hub, headers, expected_delays):
    hub.inject_fault(429, headers=headers)
    with pytest.raises(StartupError, match=r"HTTP 429\): try again later"):
        locate_model("acme/model")
    assert (hub.delays, len(hub.requests)) == (expected_delays, MAX_ATTEMPTS)


@pytest.mark.parametrize(
    "fault, model, revision, message, is_retried",
    [
        ("gated", "acme/model", None, "is gated: accept its license", False),
        (None, "acme/modle", None, "is neither a directory nor on the Hub: check its spelling", False),
        (None, "/no/such/directory", COMMIT, "is neither a directory nor on the Hub", False),
        (None, "acme/model", "mian", "has no revision 'mian'", False),
        ("timeout", "acme/model", None, "the Hub did not answer in 1 s", True),
        (503, "acme/model", None, "HTTP 503", True),
        ("disconnect", "acme/model", None, "could not be downloaded", True),
        ("truncate", "acme/model", None, "could not be downloaded", True),
    ],
)
def test_one_line_names_the_cause(hub, monkeypatch, fault, model, revision, message, is_retried):
    monkeypatch.setattr("pagetide.models.download.MAX_ATTEMPTS", 2)
    hub.inject_fault(fault)
    with pytest.raises(StartupError, match=message) as raised:
        locate_model(model, revision)
    assert "\n" not in str(raised.value)
    assert bool(hub.delays) == is_retried


@pytest.mark.parametrize(
    "fault, model, revision, expected",
    [
        ("gated", "acme/model", None, ExitReason.MODEL_GATED),
        (None, "acme/modle", None, ExitReason.MODEL_NOT_FOUND),
        (None, "/no/such/directory", COMMIT, ExitReason.MODEL_NOT_FOUND),
        (None, "acme/model", "mian", ExitReason.MODEL_NOT_FOUND),
        (503, "acme/model", None, None),
    ],
)
def test_download_error_has_exit_reason(hub, fault, model, revision, expected):
    hub.inject_fault(fault)
    with pytest.raises(StartupError) as raised:
        locate_model(model, revision)
    assert raised.value.reason == expected


def test_only_the_shards_in_the_index_are_downloaded(hub):
    shards = ["pytorch_model-1.safetensors", "weights/pytorch_model-2.safetensors"]
    expected = ["config.json", INDEX_FILE, "additional_chat_templates/tool_use.jinja", *shards]
    unused = [
        "model_fp8/model.safetensors",
        "model_fp8/config.json",
        "data/train.json",
        "model-9.safetensors",
    ]
    hub.files = {name: name.encode() for name in expected + unused}
    hub.files |= {"config.json": CONFIG, INDEX_FILE: build_index(*shards)}
    directory = locate_model("acme/model")
    assert list_files(directory) == set(expected)
    assert find_shards(directory) == [directory / name for name in shards]


def test_single_file_takes_precedence_over_a_stale_index(hub):
    hub.files[INDEX_FILE] = build_index("deleted.safetensors")
    assert [path.read_bytes() for path in find_shards(locate_model("acme/model"))] == [b"weights"]


@pytest.mark.parametrize(
    "files, message",
    [
        (
            {"config.json": b'{"architectures": ["BloomForCausalLM"], "model_type": "bloom"}'},
            "BloomForCausalLM is not supported",
        ),
        (
            {
                "config.json": b'{"model_type": "falcon", "alibi": true, "num_hidden_layers": 1}',
                "model.safetensors": b"weights",
            },
            "falcon is not supported .*ALiBi",
        ),
        ({}, "has no file model.safetensors"),
        ({INDEX_FILE: build_index("a.safetensors", "b.safetensors")}, "has no file b.safetensors"),
        ({INDEX_FILE: build_index("*.safetensors")}, r"has no file \*.safetensors"),
        ({INDEX_FILE: build_index("a.safetensors", "../a.safetensors")}, "in the model directory"),
        ({INDEX_FILE: build_index("/a.safetensors")}, "in the model directory"),
        ({INDEX_FILE: build_index(7)}, "is malformed"),
    ],
)
def test_unusable_model_is_rejected_before_its_weights_are_downloaded(hub, files, message):
    hub.files = {"config.json": CONFIG, "a.safetensors": b"weights"} | files
    with pytest.raises(StartupError, match=message):
        locate_model("acme/model")
    assert not [request for request in hub.requests if request.endswith(".safetensors")]


def test_local_index_cannot_escape_the_model_directory(tmp_path):
    (tmp_path / INDEX_FILE).write_bytes(build_index("shards/../../model.safetensors"))
    with pytest.raises(StartupError, match="in the model directory"):
        find_shards(tmp_path)


@pytest.mark.parametrize("variable", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
@pytest.mark.parametrize("seconds", ["1500000000", "10000000000"])
def test_download_accepts_a_timeout_that_overflows_the_socket_api(hub, tmp_path, variable, seconds):
    locate_in_subprocess(tmp_path, "main", **{variable: seconds})
    assert [path.read_bytes() for path in tmp_path.rglob("model.safetensors")] == [b"weights"]
