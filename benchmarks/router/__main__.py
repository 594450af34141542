"""Prints the router's figures as Markdown. It needs Linux and two idle cores."""

import argparse
import os
import sys

from benchmarks.results import format_markdown
from benchmarks.router import overhead, replicas
from pagetide.errors import StartupError
from pagetide.http.listener import raise_open_file_limit


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.router", description=__doc__)
    parser.add_argument("--only", choices=["relay", "replicas"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--replicas", type=int, choices=range(2, 9), default=4)
    args = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2:
        raise StartupError("This benchmark needs two cores.")
    raise_open_file_limit()
    if args.only != "replicas":
        print(format_markdown("Latency, synthetic backend", overhead.measure_latency()), flush=True)
        print(format_markdown("Streams, synthetic backend", overhead.measure_streaming()), flush=True)
    if args.only != "relay":
        with replicas.run_pool(args.model, args.replicas) as pool:
            print(
                format_markdown("Multi-turn chat, real servers", replicas.measure_multi_turn_chat(pool)),
                flush=True,
            )
            print(format_markdown("Latency, a real server", replicas.measure_latency(pool)), flush=True)
            print(format_markdown("Saturation, a real server", replicas.measure_saturation(pool)), flush=True)


if __name__ == "__main__":
    try:
        main()
    except StartupError as error:
        sys.exit(str(error))
