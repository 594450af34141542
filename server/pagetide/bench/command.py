"""`pagetide bench`: its flags and entry point."""

import argparse
import json
import os
import sys
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import httpx
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from pagetide.bench import report
from pagetide.bench.client import Target, fetch_first_model, send_load
from pagetide.bench.summary import DEFAULT_SLO, RunSummary, Slo, summarize_run
from pagetide.bench.workloads import (
    DEFAULT_VOCAB_SIZE,
    WORKLOADS,
    LoadPattern,
    Workload,
    build_trace_load,
    generate_seed,
)
from pagetide.config.options import build_range_parser, check_plot_path
from pagetide.errors import StartupError
from pagetide.http.listener import raise_open_file_limit
from pagetide.protocol.traces import read_trace

_WARM_UP = Workload(num_clients=1, num_requests=1, prompt_range=(16, 16), output_range=(4, 4))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parse_count, parse_positive = (
        build_range_parser(int, 1, 1_000_000),
        build_range_parser(float, 0.000001, 1_000_000),
    )
    parser.usage = "%(prog)s URL [options]"
    parser.add_argument("url", metavar="URL", help="An OpenAI-compatible server, with or without /v1")
    add = parser.add_argument_group("server").add_argument
    add("--model", help="Default: the first that the server lists")
    add("--api-key", help="Default: $PAGETIDE_API_KEY")
    add(
        "--timeout",
        type=parse_positive,
        default=600,
        help="Fail a request after this many seconds without data (default: 600)",
    )

    traffic = parser.add_argument_group("traffic")
    add = traffic.add_mutually_exclusive_group().add_argument
    add("--workload", choices=WORKLOADS, help="Default: chat")
    add("--trace", type=Path, metavar="FILE", help="Replay an Azure CSV or a Mooncake JSONL trace")
    add = traffic.add_mutually_exclusive_group().add_argument
    add(
        "--concurrency",
        type=parse_count,
        nargs="+",
        metavar="N",
        help="Concurrent clients. Several values run a sweep",
    )
    add("--rate", type=parse_positive, nargs="+", metavar="R", help="Poisson arrivals per second")
    add(
        "--speed",
        type=parse_positive,
        nargs="+",
        metavar="X",
        help="Replay the trace this many times as fast",
    )
    add = traffic.add_argument
    add("--requests", type=parse_count, metavar="N", help="Default: the workload's, or the whole trace")
    add(
        "--seed",
        type=build_range_parser(int, 0, 2**63),
        help="Seeds the prompts' token ids. Default: random",
    )
    add(
        "--vocab-size",
        type=build_range_parser(int, 2, 2**31),
        default=DEFAULT_VOCAB_SIZE,
        metavar="N",
        help="Prompts use token ids below this (default: %(default)s)",
    )

    add = parser.add_argument_group("results").add_argument
    for name, metric in ("ttft", "time to first token"), ("tpot", "a request's mean time per output token"):
        help = f"The SLO for {metric} (default: %(default)s)"
        add(
            f"--slo-{name}",
            type=parse_positive,
            default=getattr(DEFAULT_SLO, name),
            metavar="SECONDS",
            help=help,
        )
    add("--json", action="store_true", help="Print JSON instead of the table")
    add("--plot", type=Path, metavar="FILE", help="Plot latency against throughput, as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    check_plot_path(args.plot)
    seed = generate_seed() if args.seed is None else args.seed
    loads, target, slo = _build_loads(args, seed), _resolve_target(args), Slo(args.slo_ttft, args.slo_tpot)
    raise_open_file_limit()

    warm_up = replace(_WARM_UP.build_load(generate_seed()), vocab_size=args.vocab_size)
    for failure in summarize_run(send_load(target, warm_up)).failures:
        raise StartupError(f"The warm-up request to {target.url} failed. {failure}.")
    runs = [{"load": label, **asdict(_run_load(target, label, load, slo))} for label, load in loads]

    traffic = args.trace.name if args.trace else args.workload or "chat"
    if args.json:
        metadata = {"model": target.model, "traffic": traffic, "seed": seed, "slo": slo._asdict()}
        print(json.dumps(metadata | {"runs": runs}, indent=2))
    else:
        limits = f"TTFT {slo.ttft:g} s, time per output token {slo.tpot:g} s"
        report.print_table(f"{traffic} on {target.model}, seed {seed}\nSLO: {limits}", runs)
    for result in runs:
        for failure, count in result["failures"].items():
            print(f"{result['load']}: {count} failed with: {failure}.", file=sys.stderr)
    if args.plot:
        try:
            report.plot_latency_throughput(args.plot, {traffic: runs})
        except OSError as error:
            raise StartupError(f"Cannot write {args.plot}: {error.strerror}.") from None
    return int(any(result["failed"] for result in runs))


def _resolve_target(args: argparse.Namespace) -> Target:
    api_key = (args.api_key or os.environ.get("PAGETIDE_API_KEY", "")).strip()
    if not api_key.isprintable():
        raise StartupError("The API key contains a control character. Check --api-key.")
    target = Target(_parse_base_url(args.url), api_key=api_key, timeout=args.timeout)
    return replace(target, model=args.model or fetch_first_model(target))


def _parse_base_url(text: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(text if "://" in text else f"http://{text}")
        has_extras = url.userinfo or url.query or url.fragment
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 2**16 and not has_extras:
            return httpx.URL(str(url).rstrip("/?#").removesuffix("/v1") + "/v1")
    raise StartupError("URL must be like http://127.0.0.1:8000, with no query or password. See --api-key.")


def _build_loads(args: argparse.Namespace, seed: int) -> list[tuple[str, LoadPattern]]:
    if args.trace:
        trace = read_trace(args.trace)[: args.requests]
        base = build_trace_load(trace, seed)
    elif args.speed:
        raise StartupError("--speed requires --trace. For a workload, use --rate.")
    else:
        workload = WORKLOADS[args.workload or "chat"]
        # With fewer requests than clients, the concurrency would never be reached.
        num_requests = args.requests or max(workload.num_requests, 2 * max(args.concurrency or [0]))
        base = replace(workload, num_requests=num_requests).build_load(seed)

    if args.rate:
        loads = [(f"{rate:g} requests/s", base.with_poisson_arrivals(rate)) for rate in args.rate]
    elif args.trace and not args.concurrency:
        loads = [(f"{speed:g}x speed", build_trace_load(trace, seed, speed)) for speed in args.speed or [1]]
    else:
        counts = args.concurrency or [base.concurrency]
        loads = [(format_client_count(count), replace(base, concurrency=count)) for count in counts]
    return [
        (label, replace(load, seed=seed + index, vocab_size=args.vocab_size))
        for index, (label, load) in enumerate(loads)
    ]


def format_client_count(count: int) -> str:
    return "1 client" if count == 1 else f"{count} clients"


def _run_load(target: Target, label: str, load: LoadPattern, slo: Slo) -> RunSummary:
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=1) as progress:
        task = progress.add_task(label, total=len(load.requests))
        records = send_load(target, load, on_done=lambda: progress.advance(task))
    return summarize_run(records, slo)
