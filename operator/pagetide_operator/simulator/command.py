"""`pagetide simulate`: its flags and entry point."""

import argparse
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from pagetide.config.options import build_range_parser, check_plot_path
from pagetide.errors import StartupError
from pagetide_operator.simulator import report
from pagetide_operator.simulator.comparison import NUM_JOBS, ResultRow, run_comparison
from pagetide_operator.simulator.inputs import build_default_spec, load_profile, load_spec, load_trace
from pagetide_operator.simulator.routers import LeastLoadedRouter, PagetideRouter
from pagetide_operator.simulator.scenario import Scenario
from pagetide_operator.simulator.shapes import SHAPES
from pagetide_operator.simulator.simulation import PagetideAutoscaler, run_simulation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s TRACE [options]"
    add = parser.add_argument
    add("trace", metavar="TRACE", help=f"An Azure CSV, a Mooncake JSONL, or a shape: {', '.join(SHAPES)}")
    add = parser.add_argument_group("scenario").add_argument
    add("--service", type=Path, metavar="FILE", help="An LLMService. Default: one with 1 to 64 replicas")
    add("--profile", default="l4", help="A replica's cost model: l4 (default), a YAML file, or a server URL")
    add(
        "--startup",
        type=build_range_parser(float, 0, 3600),
        default=20,
        metavar="SECONDS",
        help="A replica's startup time. Default: 20",
    )
    add(
        "--slo",
        type=build_range_parser(float, 0.001, 86400),
        metavar="SECONDS",
        help="The SLO for time to first token. Default: the target of --service, or else 5",
    )
    add(
        "--multiplier",
        type=build_range_parser(float, 0.001, 10000),
        default=1,
        metavar="X",
        help="Scale the request rate by this factor",
    )
    add("--seed", type=build_range_parser(int, 0, 2**63), default=0, help="Seeds a shape and --multiplier")
    add = parser.add_argument_group("results").add_argument
    add("--compare", action="store_true", help="Also tune HPA, Knative, llm-d WVA, KubeAI and fixed replicas")
    add("--decisions", action="store_true", help="Print each scaling event and its reason to standard error")
    add("--json", action="store_true", help="Print every run as JSON instead of the table")
    add("--plot", type=Path, metavar="FILE", help="Plot the run, or the comparison, as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    check_plot_path(args.plot)
    scenario = _build_scenario(args)
    autoscaler, console = PagetideAutoscaler(scenario), Console(stderr=True, markup=False, highlight=False)
    with Progress(
        console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task("Pagetide", total=scenario.duration)
        result = run_simulation(
            autoscaler,
            PagetideRouter if scenario.spec.router.enabled else LeastLoadedRouter,
            lambda now: progress.update(task, completed=now, refresh=now % 120 == 0),
        )
        setting = args.service.name if args.service else "defaults"
        pagetide = ResultRow.from_result("pagetide", setting, result, default=True)
        others = []
        if args.compare:
            progress.reset(task, description="Peers", total=NUM_JOBS)
            others = run_comparison(
                scenario, pagetide, lambda: progress.update(task, advance=1, refresh=True)
            )

    if args.decisions:
        for event in autoscaler.events:
            console.print(f"{event.time:6.0f} s  {event.reason}", soft_wrap=True)
    if args.json:
        print(report.format_json([pagetide, *others]))
    else:
        report.print_table(scenario, result, pagetide, others)
    try:
        if args.plot and args.compare:
            report.plot_comparison(args.plot, scenario, pagetide, others)
        elif args.plot:
            report.plot_run(args.plot, scenario, result)
    except OSError as error:
        raise StartupError(f"Cannot write {args.plot}: {error.strerror}.") from None
    return 0


def _build_scenario(args: argparse.Namespace) -> Scenario:
    spec = load_spec(args.service) if args.service else build_default_spec(args.slo or 5)
    hardware = load_profile(args.profile).to_hardware(spec)
    trace = load_trace(args.trace, args.multiplier, args.seed)
    return Scenario(trace, hardware, spec, args.startup, args.slo or spec.autoscaling.target_ttft_seconds)
