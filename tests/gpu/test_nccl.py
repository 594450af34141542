"""NCCL. Each case is a script, so that a hang, at exit too, is a timeout."""

import os
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu import harness, models

# A dry run, on gloo, is too slow for every run.
CAN_RUN = harness.select_by_mode(
    torch.cuda.device_count() > 1, dry_run=bool(os.environ.get("PAGETIDE_ALL_VARIANTS"))
)

SETUP = """
import os, signal, sys
from pathlib import Path
from benchmarks.gpu import harness, models
from tests.support.engine import generate, create_greedy_params, create_random_prompts, get_token_ids

def create_engine(size):
    options = {"dtype": "float32", "num_gpu_blocks_override": 256, "tensor_parallel_size": size}
    return harness.create_engine(Path(sys.argv[1]), **options)

# The first step is too large for a graph, and the later ones are replayed.
prompts = create_random_prompts(models.QWEN_06B["vocab_size"], 1, 17, harness.select_by_mode(700, dry_run=2))
params = create_greedy_params(harness.select_by_mode(40, dry_run=3))
"""
SAME_TOKENS = """
expected = get_token_ids(generate(create_engine(1), prompts, params))
engine = create_engine(2)
assert get_token_ids(generate(engine, prompts, params)) == expected
"""
DEATH = """
import threading

engine = create_engine(2)
(worker_pid,) = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
os.kill(int(worker_pid), signal.SIGSTOP)  # so that rank 0's GPU is waiting for it when it dies
threading.Timer(1, os.kill, (int(worker_pid), signal.SIGKILL)).start()
try:
    generate(engine, prompts[:2], params)
except RuntimeError as error:
    assert "Rank 1 was killed" in str(error)
else:
    sys.exit("Generation continued without rank 1.")
"""
ONE_RANK = """
import sys, torch
from pathlib import Path
from pagetide.distributed.group import TorchGroup, bind_to_loopback
from pagetide_kernels.triton.graphs import GraphRecorder

with bind_to_loopback():
    group = TorchGroup(Path(sys.argv[1]), 0, 1, torch.device("cuda", 0))
x = torch.ones(4, device="cuda")

def launch():
    doubled = 2 * x
    group.all_reduce(doubled)
    group.broadcast(doubled)
    return doubled

replay = GraphRecorder()(launch)
x += 2
assert group.gather(replay())[0].tolist() == [6] * 4
assert group.all_reduce_min(5) == 5
"""


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_collectives_run_inside_a_cuda_graph_on_one_rank(tmp_path):
    harness.release_memory()
    subprocess.run([sys.executable, "-c", ONE_RANK, tmp_path], check=True, timeout=60)


@pytest.mark.skipif(not CAN_RUN, reason="needs two GPUs")
@pytest.mark.parametrize("script", [SAME_TOKENS, DEATH], ids=["give one rank's tokens", "fail as one"])
def test_two_ranks(tmp_path, script):
    harness.release_memory()
    directory = harness.write_config(tmp_path, models.QWEN_06B | {"num_hidden_layers": 2})
    subprocess.run([sys.executable, "-c", SETUP + script, directory], check=True, timeout=90)
