"""The `pagetide` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import signal
import sys
from importlib import import_module
from typing import NamedTuple

from pagetide.errors import StartupError
from pagetide.protocol.exit_reasons import encode_startup_error


class Command(NamedTuple):
    module: str
    summary: str
    example: str


COMMANDS = {
    "serve": Command(
        "pagetide.api.command",
        "Serve a model over the OpenAI API",
        "HuggingFaceTB/SmolLM2-135M-Instruct --port 8000",
    ),
    "route": Command(
        "pagetide.router.command",
        "Queue and load-balance requests across servers, with failover",
        "--backend http://127.0.0.1:8001 --backend http://127.0.0.1:8002",
    ),
    "operator": Command(
        "pagetide_operator.command",
        "Run the Kubernetes operator",
        "--cpu-image server:cpu --cuda-image server:cuda --router-image control",
    ),
    "bench": Command(
        "pagetide.bench.command",
        "Benchmark an OpenAI-compatible server",
        "http://127.0.0.1:8000 --concurrency 1 4 16",
    ),
    "simulate": Command(
        "pagetide_operator.simulator.command",
        "Simulate autoscaling to predict cost and SLO attainment",
        "spikes --startup 45 --decisions",
    ),
}


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="pagetide", description="LLM serving on Kubernetes.")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=f"{command.summary}. For example:\n\n  pagetide {name} {command.example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        if arguments[:1] == [name]:  # Import only the selected command.
            module = import_module(command.module)
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    return parser.parse_args(arguments)


def main() -> None:
    args = parse_arguments(sys.argv[1:])
    try:
        sys.exit(args.run(args))
    except StartupError as error:
        sys.exit(f"pagetide: {encode_startup_error(error)}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
