import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import MODEL, PAGETIDE


def run_pagetide(*arguments):
    return subprocess.run([*PAGETIDE, *arguments], capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("arguments", [[], ["serve"], ["route"], ["operator"]])
def test_help_needs_no_heavy_library(arguments):
    program = [sys.executable, "-X", "importtime", *PAGETIDE[1:], *arguments, "--help"]
    result = subprocess.run(program, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "usage: pagetide" in result.stdout and "argparse" in imported
    assert not imported & {"torch", "numba", "tokenizers", "fastapi", "kopf", "msgspec", "pydantic"}


def assert_fails_in_one_line(result, message):
    assert result.returncode == 1
    (line,) = [line for line in result.stderr.splitlines() if " INFO " not in line]
    assert line.startswith("pagetide: ") and message in line


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "Specify exactly one model"),
        (["./no/such/directory", "--port", "0"], "neither a directory nor on the Hub"),
        ([str(Path(__file__).parent), "--port", "0"], "config.json (No such file"),
        ([MODEL, "--max-num-seqs", "many"], "--max-num-seqs cannot be 'many'"),
        ([MODEL, "--port", "70000"], "--port must be at least 0 and at most 65535"),
        ([MODEL, "--tensor-parallel-size", "2"], "use one of 1, 3, 9"),
        ([MODEL, "--quantization", "gguf"], "--quantization cannot be 'gguf'. Choose from int8, fp8, awq"),
        ([MODEL, "--kv-cache-dtype", "fp8_e5m2"], "cannot be 'fp8_e5m2'. Choose from auto, fp8,"),
        ([MODEL, "--api-key", ""], "The API key is empty"),
    ],
)
def test_invalid_arguments_fail_in_one_line(arguments, message):
    assert_fails_in_one_line(run_pagetide("serve", *arguments), message)


def test_port_in_use_fails_in_one_line():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run_pagetide("serve", MODEL, "--port", str(listener.getsockname()[1]))
    assert_fails_in_one_line(result, "already in use")


def test_engine_startup_error_fails_in_one_line():
    assert_fails_in_one_line(
        run_pagetide("serve", MODEL, "--block-size", "24", "--port", "0"), "a multiple of 16"
    )
