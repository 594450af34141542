"""The state that all sections share while one model is benchmarked, and the interleaving of their trials."""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.servers import (
    KV_CACHE_GIB,
    Server,
    ServerCommand,
    build_pagetide_command,
    build_vllm_command,
    run_server,
)
from pagetide.bench.workloads import LoadPattern, Workload, generate_seed
from pagetide.config.engine import EngineConfig
from pagetide.engine.core import Engine
from pagetide.models.config import ModelConfig
from pagetide.protocol.engine import NewSequence, TokenParams

PAGETIDE = "pagetide"

type Row = dict[str, Any]  # The keys are stored in benchmarks/results.
type Trial = Callable[[int], Row]  # takes a seed

# Together they exercise a full batch, a long prefill, a prefix cache hit, and greedy and random sampling.
_WARM_UP_WORKLOADS = (
    Workload(32, 32, (8, 32), (8, 24)),
    Workload(2, 4, (16, 32), (4, 4), shared_prefix_tokens=1024, temperature=0.7, top_p=0.9),
)


@dataclass
class BenchmarkContext:
    model_directory: Path
    num_rounds: int
    vllm_venv: Path | None = None
    llama_cpp_venv: Path | None = None
    vllm_dtype: str = "bfloat16"
    quantized_models: Path | None = None  # the output directory of `benchmarks.quantized_models`
    exit_stack: ExitStack = field(default_factory=ExitStack)
    samples: list[Row] = field(default_factory=list)  # every trial's results, for the JSON

    @cached_property
    def model_config(self) -> ModelConfig:
        return ModelConfig.from_directory(self.model_directory)

    @cached_property
    def pagetide_server(self) -> Server:
        return self.start_server(PAGETIDE, build_pagetide_command(self.model_directory))

    @cached_property
    def servers(self) -> dict[str, Server]:
        """Pagetide, and vLLM if `vllm_venv` is set."""
        peers = (
            {"vLLM": build_vllm_command(self.vllm_venv, self.model_directory, self.vllm_dtype)}
            if self.vllm_venv
            else {}
        )
        return {PAGETIDE: self.pagetide_server} | {
            name: self.start_server(name, command) for name, command in peers.items()
        }

    def start_server(self, name: str, command: ServerCommand) -> Server:
        """Returns a warmed-up server that runs until `exit_stack` closes."""
        log_progress(f"Starting {name}")
        server = self.exit_stack.enter_context(run_server(command))
        for workload in _WARM_UP_WORKLOADS:
            server.measure_load(workload.build_load(generate_seed()))
        return server

    def create_engine(self, dtype: Any = "bfloat16", **options: Any) -> Engine:
        options = {"device": "cpu", "kv_cache_memory_bytes": KV_CACHE_GIB * 2**30, **options}
        return Engine(EngineConfig(model=str(self.model_directory), dtype=dtype, **options))

    def run_interleaved(self, trials: Mapping[str, Trial]) -> dict[str, Row]:
        """Returns each trial's medians. A round shares one new seed, and reverses the previous order."""
        results: dict[str, list[Row]] = {name: [] for name in trials}
        for round_index in range(self.num_rounds):
            seed = generate_seed()
            for name in reversed(list(trials)) if round_index % 2 else trials:
                log_progress(f"  round {round_index + 1} of {self.num_rounds}: {name}")
                results[name].append(trials[name](seed))
                self.samples.append({"name": name, "seed": seed, **results[name][-1]})
        return {name: _compute_medians(rows) for name, rows in results.items()}


def run_load(engine: Engine, load: LoadPattern, temperature: float) -> None:
    """Submit all requests at once, in process, and run them to their ends."""
    for index, request in enumerate(load.requests):
        params = TokenParams(max_tokens=request.output_tokens, temperature=temperature, seed=index)
        engine.add_sequence(NewSequence(index, load.build_prompt(request), params))
    while engine.has_work:
        engine.step()


def _compute_medians(rows: list[Row]) -> Row:
    numeric_keys = [key for key, value in rows[0].items() if isinstance(value, int | float)]
    return {key: median(row[key] for row in rows) for key in numeric_keys}


def log_progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
