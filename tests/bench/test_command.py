"""`pagetide bench` against a real server, and against faulty ones."""

import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from pagetide import cli
from pagetide.bench.client import Target, send_load
from pagetide.bench.summary import summarize_run
from pagetide.bench.workloads import Workload
from tests.support.checkpoints import write_checkpoint
from tests.support.servers import MODEL, run_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    write_checkpoint(directory, vocab_size=49152, max_position_embeddings=1024)
    with run_server("--tokenizer", MODEL, "--served-model-name", MODEL, model=directory) as server:
        yield server


@pytest.fixture
def run_bench(monkeypatch, capsys):
    def run_bench(*arguments):
        monkeypatch.setattr(sys, "argv", ["pagetide", "bench", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, *capsys.readouterr()

    return run_bench


def test_bench_token_counts_match_server_metrics(server, run_bench):
    before = server.get_metric("vllm:generation_tokens_total")
    code, out, _ = run_bench(
        server.url, "--workload", "single", "--requests", 2, "--concurrency", 2, "--json"
    )
    result = json.loads(out)
    (run,) = result["runs"]
    assert (code, result["model"], run["load"], run["failed"]) == (0, MODEL, "2 clients", 0)
    assert run["output_tokens_per_second"] * run["duration"] == pytest.approx(256)
    assert server.get_metric("vllm:generation_tokens_total") - before == 256 + 4  # with the warm-up request
    assert 0 < run["ttft_p50"] <= run["ttft_p99"] < run["duration"]


def test_trace_replay_shares_prefixes_and_reports_failures(server, run_bench, tmp_path):
    rows = (0, 520, [0, 1]), (1000, 530, [0, 2]), (1000, 2000, []), (1000, 3000, [])
    lines = [{"timestamp": at, "input_length": n, "output_length": 3, "hash_ids": ids} for at, n, ids in rows]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    before = server.get_metric("vllm:prefix_cache_hits_total")
    code, out, err = run_bench(
        f"{server.url}/v1/", "--trace", trace, "--concurrency", 1, "--plot", tmp_path / "a.png"
    )
    assert code == 1
    assert ["Failed", "2"] in [line.split() for line in out.splitlines()]
    assert "2 failed with: HTTP 400" in err
    assert server.get_metric("vllm:prefix_cache_hits_total") - before == 512
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_send_load_follows_arrival_times(server):
    load = Workload(1, 4, (4, 4), (1, 1)).build_load(0).with_poisson_arrivals(10)
    records = send_load(Target(httpx.URL(f"{server.url}/v1"), MODEL), load)
    for record in records:
        assert record.send_time - records[0].send_time == pytest.approx(record.request.arrival, abs=0.01)
    assert not summarize_run(records).failed


def test_unknown_model_fails_warm_up(server, run_bench):
    assert "HTTP 404" in run_bench(server.url, "--model", "other")[0]


def test_bench_sends_api_key(run_bench, monkeypatch):
    class UnauthorizedHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(401, explain=keys.append(self.headers["Authorization"]))

    keys = []
    monkeypatch.setenv("PAGETIDE_API_KEY", "secret\n")
    with HTTPServer(("127.0.0.1", 0), UnauthorizedHandler) as http_server:
        threading.Thread(target=http_server.handle_request, daemon=True).start()
        assert "HTTP 401" in run_bench(f"127.0.0.1:{http_server.server_port}")[0]
    assert keys == ["Bearer secret"]


def test_bench_times_out_on_unresponsive_server(run_bench):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        message, _, _ = run_bench(
            f"127.0.0.1:{listener.getsockname()[1]}", "--model", "any", "--timeout", 0.1
        )
    assert "sent no data for 0.1 s" in message


@pytest.mark.parametrize(
    ("response", "failure"),
    [
        (b"", "no response received"),
        (b"SSH-2.0\r\n", "not HTTP"),
        (b'HTTP/1.1 200 OK\r\n\r\ndata: {"choices": [{"text": "a"}]}\n\n', "ended without usage"),
    ],
)
def test_bench_reports_invalid_response(run_bench, response, failure):
    def send_response():
        with listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(response)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=send_response, daemon=True).start()
        assert failure in run_bench(f"127.0.0.1:{listener.getsockname()[1]}", "--model", "any")[0]
