"""Prints the autoscaler's figures as Markdown: against its peers, and the simulator against a real server."""

import argparse
import sys

from benchmarks.autoscaling import peers, validation
from benchmarks.results import format_markdown
from pagetide.errors import StartupError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.autoscaling", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("peers").add_argument
    add("traffic", nargs="+", help="Traces or shapes")
    add("--startup", nargs="+", type=float, default=[10, 20, 60])
    add("--multiplier", type=float, default=1)
    add("--seed", type=int, default=0)
    commands.add_parser("reality").add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    if args.command == "reality":
        print(
            format_markdown("The simulator against a real server", validation.validate_simulator(args.model))
        )
    else:
        for line in peers.generate_table_lines(args.traffic, args.startup, args.multiplier, args.seed):
            print(line, flush=True)


if __name__ == "__main__":
    try:
        main()
    except StartupError as error:
        sys.exit(str(error))
