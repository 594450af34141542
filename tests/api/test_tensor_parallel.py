"""`--tensor-parallel-size` end to end, in a server and in a script."""

import ipaddress
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from pagetide import LLM, SamplingParams
from pagetide.models.hub import locate_model
from tests.support.checkpoints import write_checkpoint
from tests.support.servers import MODEL, has_exited, run_server, wait_until

PROMPT = "Repeat this: one fish, two fish, red fish, blue fish. One fish, two fish,"
SCRIPT = f"""
import sys
from pagetide import LLM, SamplingParams

llm = LLM({MODEL!r}, tensor_parallel_size=3, quantization="int8", device="cpu")
(result,) = llm.generate("The capital of France is", SamplingParams(temperature=0, max_tokens=2))
print(result.outputs[0].text, flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """It can be sharded over two or three ranks. Only the script needs real weights."""
    model_directory = tmp_path_factory.mktemp("tiny_model")
    write_checkpoint(model_directory, vocab_size=49152, num_key_value_heads=6)
    shutil.copy(locate_model(MODEL, weights=False) / "tokenizer.json", model_directory)
    return str(model_directory)


def wait_for_workers(parent, count=2):
    wait_until(lambda: len(parent.children()) == count, "the ranks to start", timeout=120)
    return sorted(parent.children(), key=lambda process: process.cmdline()[-2:])


def get_cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def test_three_ranks_match_one_rank_and_exit_together(tiny_model, tmp_path):
    single_rank = LLM(tiny_model, dtype="float32", device="cpu")
    (expected,) = single_rank.generate(PROMPT, SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)

    flags = ["--tensor-parallel-size=3", "--dtype=float32", "--device=cpu"]
    # By default gloo binds to this interface, or to the host name's address.
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "absent0", "TMPDIR": str(tmp_path)}
    with run_server(*flags, model=tiny_model, env=environment) as server:
        ranks = [server.engine_process, *wait_for_workers(server.engine_process)]
        for rank in ranks:
            rank.send_signal(signal.SIGTERM)  # as a supervisor may, while the server drains
            listening = [c.laddr.ip for c in rank.net_connections() if c.status == psutil.CONN_LISTEN]
            assert listening and all(ipaddress.ip_address(ip).is_loopback for ip in listening)

        response = server.client.completions.create(model="", prompt=PROMPT, temperature=0, max_tokens=8)
        assert response.choices[0].text == expected.outputs[0].text

        before = get_cpu_seconds(ranks)
        time.sleep(0.5)
        assert get_cpu_seconds(ranks) - before < 0.1  # No rank busy-waits.

        ranks[2].kill()
        assert server.process.wait(timeout=30) == 1
        assert "Rank 2 was killed" in server.log
        assert "Traceback" not in server.log
        wait_until(lambda: all(map(has_exited, ranks)), "every rank to exit")
    assert not list(tmp_path.glob("pagetide-*"))


def test_hung_rank_stops_the_server_after_all_clients_disconnect(tiny_model):
    flags = ["--tensor-parallel-size=2", "--dtype=float32", "--device=cpu", "--step-timeout=1"]
    with run_server(*flags, model=tiny_model) as server:
        (rank,) = wait_for_workers(server.engine_process, 1)
        rank.suspend()
        try:
            server.client.completions.create(model="", prompt=PROMPT, stream=True).close()
            assert server.process.wait(timeout=30) == 1
            assert "--step-timeout" in server.log.splitlines()[-1]
            wait_until(lambda: has_exited(rank), "the hung rank to be killed")
        finally:
            with suppress(psutil.NoSuchProcess):
                rank.kill()


@pytest.mark.parametrize(
    ("killed_rank", "expected_message"), [(0, "The engine was killed"), (1, "Rank 1 was killed")]
)
def test_rank_death_during_startup_stops_all_ranks(tiny_model, killed_rank, expected_message):
    with run_server("--tensor-parallel-size=3", "--device=cpu", model=tiny_model, wait=False) as server:
        ranks = [server.engine_process, *wait_for_workers(server.engine_process)]
        ranks[killed_rank].kill()
        assert server.process.wait(timeout=30) == 1
        assert expected_message in server.log.splitlines()[-1]
        assert "Traceback" not in server.log
        wait_until(lambda: all(map(has_exited, ranks)), "every rank to exit")


def test_script_needs_no_main_guard_and_leaks_no_process_or_file(tmp_path):
    (path := tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, path], env=environment, **pipes) as script:
        assert "Paris" in script.stdout.readline()
        ranks = wait_for_workers(psutil.Process(script.pid))
        script.kill()
    wait_until(lambda: all(map(has_exited, ranks)), "every rank to exit")
    assert not list(tmp_path.glob("pagetide-*"))
