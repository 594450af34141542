import io
import json
from pathlib import Path

import psutil
import pytest

from benchmarks.context import BenchmarkContext
from benchmarks.results import format_markdown, store_section
from benchmarks.roofline import Roofline, compute_min_seconds
from benchmarks.servers import Server
from pagetide.bench.workloads import Workload
from pagetide.models.config import ModelConfig
from tests.support.checkpoints import SMALL
from tests.support.servers import has_exited, wait_until

MODEL = ModelConfig.from_dict(SMALL | {"model_type": "llama"})
LAYER_PARAMETERS = 2 * (2 * 96 * 96 + 2 * 96 * 32 + 3 * 96 * 176)
LM_HEAD_PARAMETERS = 301 * 96
ATTENTION_PAIR_FLOPS = 2 * 4 * 96


def test_roofline_reads_weights_once_per_step():
    load = Workload(4, 8, (10, 10), (6, 6)).build_load(0)
    assert compute_min_seconds(load, MODEL, Roofline(float("inf"), 1)) == 10 * 2 * (
        LAYER_PARAMETERS + LM_HEAD_PARAMETERS
    )


def test_roofline_computes_shared_prefix_once():
    load = Workload(2, 2, (1, 1), (2, 2), shared_prefix_tokens=3).build_load(0)
    tokens, pairs, sampled_tokens = 3 + 2 * 2, (1 + 2 + 3) + 2 * (4 + 5), 2 * 2
    flops = (
        2 * LAYER_PARAMETERS * tokens + ATTENTION_PAIR_FLOPS * pairs + 2 * LM_HEAD_PARAMETERS * sampled_tokens
    )
    assert compute_min_seconds(load, MODEL, Roofline(1, float("inf"))) == pytest.approx(flops)


def test_run_interleaved_alternates_shares_seeds_and_returns_medians():
    context, speeds = BenchmarkContext(Path(), num_rounds=3), iter([1, 10, 30, 9, 2, 11])
    medians = context.run_interleaved(dict.fromkeys("ab", lambda _seed: {"speed": next(speeds)}))
    assert medians == {"a": {"speed": 2}, "b": {"speed": 11}}
    assert "".join(sample["name"] for sample in context.samples) == "abbaab"
    seeds = [sample["seed"] for sample in context.samples]
    assert seeds[::2] == seeds[1::2]
    assert len(set(seeds)) == 3


def test_store_section_replaces_only_that_section(tmp_path):
    for section, record in ("chat", {"peer": 1}), ("memory", {"us": 2}), ("chat", {"us": 3}):
        store_section(tmp_path / "model.json", section, record)
    assert json.loads((tmp_path / "model.json").read_text()) == {"chat": {"us": 3}, "memory": {"us": 2}}


def test_server_and_children_are_suspended_between_trials():
    server = Server(psutil.Popen(["sh", "-c", "sleep 60 & wait"]), None, io.StringIO())

    def get_stopped_states():
        return {process.status() == psutil.STATUS_STOPPED for process in processes}

    try:
        wait_until(lambda: len(server.list_processes()) == 2, "the child")
        processes = server.list_processes()
        server.set_suspended(True)
        with server.resume_temporarily():
            with server.resume_temporarily():
                pass
            wait_until(lambda: get_stopped_states() == {False}, "both to run")
        wait_until(lambda: get_stopped_states() == {True}, "both to stop")
    finally:
        server.stop()
    wait_until(lambda: all(map(has_exited, processes)), "both to end")


def test_format_markdown_translates_stored_keys():
    row = {"gap_p99_ms": 1234.5, "first_token_p50_s": 0.12345, "share_of_ceiling": 1}
    assert format_markdown("title", [row]).splitlines()[2:] == [
        "| itl p99 ms | ttft p50 s | share of roofline |",
        "| --- | --- | --- |",
        "| 1,234 | 0.1235 | 1 |",
    ]
