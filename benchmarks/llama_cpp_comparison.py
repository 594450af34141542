"""Compares the engine with llama.cpp's batch API, both in process, with no HTTP."""

import dataclasses
import itertools
import json
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.context import PAGETIDE, BenchmarkContext, Row
from pagetide.bench.workloads import Workload
from pagetide.engine.core import Engine
from pagetide.errors import StartupError
from pagetide.protocol.engine import NewSequence, TokenParams

# Prefills prompts, then decodes them together. Returns `prefill` and `decode` seconds, and `first_tokens`.
type Driver = Callable[[list[list[int]], int], Row]


class Case(NamedTuple):
    num_sequences: int
    prompt_tokens: int
    decode_steps: int


_CASES = {
    "decode alone": Case(1, 128, 128),
    "decode in a batch of 32": Case(32, 128, 64),
    "prefill": Case(8, 300, 0),
}
_sequence_ids = itertools.count()


def compare_llama_cpp(context: BenchmarkContext, quantization: str | None = None) -> list[Row]:
    engine = context.create_engine(quantization=quantization)
    return _compare_engine(context, engine, "Q8_0" if quantization else "BF16", min_agreement=1 / 2)


def compare_llama_cpp_q4(context: BenchmarkContext, checkpoint_directory: Path) -> list[Row]:
    """`checkpoint_directory` is a 4-bit checkpoint of the model, whose bf16 weights llama.cpp quantizes."""
    engine = dataclasses.replace(context, model_directory=checkpoint_directory).create_engine()
    # Two independent 4-bit roundings often disagree on the token that follows a random prompt.
    return _compare_engine(context, engine, "Q4_0", min_agreement=1 / 8)


def _compare_engine(
    context: BenchmarkContext, engine: Engine, gguf_type: str, min_agreement: float
) -> list[Row]:
    assert context.llama_cpp_venv
    script = Path(__file__).with_name("llama_cpp_driver.py")
    command = context.llama_cpp_venv / "bin/python", "-P", script, context.model_directory, gguf_type
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
    ) as process:
        drivers: dict[str, Driver] = {
            "llama.cpp": partial(_run_llama_cpp_batch, process),
            PAGETIDE: partial(_run_engine_batch, engine),
        }
        # This warms up both, and checks that the converted weights are the same model.
        expected, actual = (
            driver(_build_prompts(32, 32, seed=0), 4)["first_tokens"] for driver in drivers.values()
        )
        if sum(a == b for a, b in zip(expected, actual, strict=True)) < min_agreement * len(actual):
            raise StartupError(
                "llama.cpp's first tokens differ from Pagetide's: the GGUF conversion is wrong."
            )
        rows = []
        for case_name, case in _CASES.items():
            medians = context.run_interleaved(
                {name: partial(_run_trial, drivers[name], case) for name in drivers}
            )
            rates = {name: result["tokens_per_second"] for name, result in medians.items()}
            rows += [
                {
                    "name": name,
                    "case": case_name,
                    "tokens_per_second": rate,
                    "our_speedup": rates[PAGETIDE] / rate,
                }
                for name, rate in rates.items()
            ]
    return rows


def _build_prompts(count: int, length: int, seed: int) -> list[list[int]]:
    load = Workload(count, count, (length, length), (1, 1)).build_load(seed)
    return [load.build_prompt(request) for request in load.requests]


def _run_trial(driver: Driver, case: Case, seed: int) -> Row:
    seconds = driver(_build_prompts(case.num_sequences, case.prompt_tokens, seed), case.decode_steps)
    rate = (
        case.decode_steps / seconds["decode"]
        if case.decode_steps
        else case.prompt_tokens / seconds["prefill"]
    )
    return {"tokens_per_second": case.num_sequences * rate}


def _run_llama_cpp_batch(process: subprocess.Popen[str], prompts: list[list[int]], steps: int) -> Row:
    assert process.stdin and process.stdout
    print(json.dumps([prompts, steps]), file=process.stdin)
    if not (line := process.stdout.readline()):
        raise StartupError("llama.cpp's driver exited. Its error is above.")
    return json.loads(line)


def _run_engine_batch(engine: Engine, prompts: list[list[int]], steps: int) -> Row:
    """Early sequences start decoding while later ones prefill, so the contexts are a little longer."""
    params = TokenParams(max_tokens=1024 if steps else 1, temperature=0)
    sequences = [NewSequence(next(_sequence_ids), prompt, params) for prompt in prompts]
    first_tokens: dict[int, int] = {}
    start = time.perf_counter()
    for sequence in sequences:
        engine.add_sequence(sequence)
    while len(first_tokens) < len(prompts):
        for output in engine.step().outputs:
            first_tokens.setdefault(output.id, output.token_ids[0])
    prefill_end = time.perf_counter()
    num_decoded = sum(len(engine.step().outputs) for _ in range(steps))
    end = time.perf_counter()
    assert num_decoded == steps * len(prompts)
    for sequence in sequences:
        engine.abort_sequence(sequence.id)
    ordered_tokens = [first_tokens[sequence.id] for sequence in sequences]
    return {"prefill": prefill_end - start, "decode": end - prefill_end, "first_tokens": ordered_tokens}
