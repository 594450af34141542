"""Compares P/D disaggregation with two aggregated servers. Each server has one core, and each pair a router.

In the stored results, "split" is the disaggregated pair, "ordinary" the aggregated one, and "gap" is ITL.
"""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from benchmarks.context import BenchmarkContext, Row, log_progress
from benchmarks.processes import PinnedProcess, run_pinned
from pagetide.bench.summary import summarize_run
from pagetide.bench.workloads import LoadPattern, PromptSegment, Workload, generate_seed
from pagetide.errors import StartupError

DURATION_SECONDS = 15
CHAT = Workload(0, DURATION_SECONDS, (32, 128), (64, 192))
LONG_PROMPTS = Workload(0, DURATION_SECONDS // 3, (1500, 2500), (32, 64))
SATURATING_WORKLOADS = {
    "chat": Workload(32, 64, (32, 128), (64, 192)),
    "long prompts": replace(LONG_PROMPTS, num_clients=4, num_requests=8),
}
LOW_ITL_FLAGS = "--target-itl-ms", "20"


class _ServerSpec(NamedTuple):
    router_flag: str  # the flag that passes this server's URL to the router
    server_flags: tuple[str, ...]


class _ServerPair(NamedTuple):
    router: PinnedProcess
    servers: list[PinnedProcess]


def measure_mixed_traffic(context: BenchmarkContext) -> list[Row]:
    """Every pair gets the same arrivals. The third lowers its ITL with very small prefill chunks."""
    with (
        _run_aggregated(context) as aggregated,
        _run_disaggregated(context) as disaggregated,
        _run_aggregated(context, *LOW_ITL_FLAGS) as low_itl,
    ):
        pairs = {
            "ordinary": aggregated,
            "split": disaggregated,
            f"ordinary, {' '.join(LOW_ITL_FLAGS)}": low_itl,
        }
        trials = {name: partial(_run_trial, pair, _build_mixed_load) for name, pair in pairs.items()}
        rows = context.run_interleaved(trials)
    baseline = rows["ordinary"]["gap_p99_ms"]
    return [
        {"name": name, **row, "gap_p99_ratio": row["gap_p99_ms"] / baseline} for name, row in rows.items()
    ]


def measure_saturated(context: BenchmarkContext) -> list[Row]:
    """Each workload is mostly decode or mostly prefill, which leaves one disaggregated server idle."""
    with _run_aggregated(context) as aggregated, _run_disaggregated(context) as disaggregated:
        trials = {
            f"{workload_name}, {pair_name}": partial(_run_trial, pair, workload.build_load)
            for workload_name, workload in SATURATING_WORKLOADS.items()
            for pair_name, pair in {"ordinary": aggregated, "split": disaggregated}.items()
        }
        return [{"name": name, **row} for name, row in context.run_interleaved(trials).items()]


def _build_mixed_load(seed: int) -> LoadPattern:
    chat_requests, long_requests = (
        workload.build_load(seed).with_poisson_arrivals(workload.num_requests / DURATION_SECONDS).requests
        for workload in (CHAT, LONG_PROMPTS)
    )
    requests = list(chat_requests)
    for request in long_requests:  # Offset the keys, so that no prefix is shared with a chat request.
        segment = PromptSegment(len(chat_requests) + request.segments[0].key, request.prompt_tokens)
        requests.append(request._replace(segments=(segment,)))
    return LoadPattern(sorted(requests, key=attrgetter("arrival")), seed)


def _run_trial(pair: _ServerPair, build_load: Callable[[int], LoadPattern], seed: int) -> Row:
    def sum_transfer_metric(name: str) -> float:
        return sum(server.get_metric(f"pagetide_kv_transfer_{name}_total") for server in pair.servers)

    tokens_before, seconds_before = sum_transfer_metric("tokens"), sum_transfer_metric("seconds")
    summary = summarize_run(pair.router.send_load(build_load(seed)))
    assert summary.itl_p50 and summary.itl_p99
    return {
        "gap_p50_ms": 1000 * summary.itl_p50,
        "gap_p99_ms": 1000 * summary.itl_p99,
        "first_token_p50_s": summary.ttft_p50,
        "first_token_p99_s": summary.ttft_p99,
        "requests_a_second": summary.requests_per_second,
        "tokens_moved": sum_transfer_metric("tokens") - tokens_before,
        "seconds_moving": sum_transfer_metric("seconds") - seconds_before,
    }


def _run_aggregated(context: BenchmarkContext, *flags: str) -> AbstractContextManager[_ServerPair]:
    return _run_pair(context, [_ServerSpec("--backend", flags)] * 2)


def _run_disaggregated(context: BenchmarkContext) -> AbstractContextManager[_ServerPair]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        peer_flags = "--kv-peer", "127.0.0.1", "--kv-port", str(probe.getsockname()[1])
    decode = _ServerSpec("--backend", ("--kv-role", "decode", *peer_flags))
    prefill = _ServerSpec("--prefill-backend", ("--kv-role", "prefill", *peer_flags))
    return _run_pair(context, [decode, prefill])


@contextmanager
def _run_pair(context: BenchmarkContext, specs: list[_ServerSpec]) -> Iterator[_ServerPair]:
    """Starts the servers and their router, and warms them up."""
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        raise StartupError("This benchmark needs two cores.")
    log_progress("Starting a pair of servers")
    os.environ.setdefault("UCX_TLS", "tcp")  # as between machines, and not through shared memory
    serve = (
        "pagetide",
        "serve",
        str(context.model_directory),
        "--port",
        "0",
        "--behind-router",
        "--device",
        "cpu",
    )
    with ExitStack() as stack:
        servers, router_flags = [], []
        for core, spec in zip(cores, specs, strict=False):
            servers.append(stack.enter_context(run_pinned(*serve, *spec.server_flags, cores=[core])))
            router_flags += [spec.router_flag, servers[-1].url]
        router = stack.enter_context(
            run_pinned("pagetide", "route", "--port", "0", *router_flags, cores=cores)
        )
        router.send_load(Workload(4, 4, (600, 600), (32, 32)).build_load(generate_seed()))
        yield _ServerPair(router, servers)
