"""Formats runs as a table or a plot. A run has the fields of `RunSummary`, and a label under `load`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

type Run = Mapping[str, Any]

_TABLE_ROWS = {
    "requests": ("Requests", "{:,}"),
    "failed": ("Failed", "{:,}"),
    "duration": ("Duration (s)", "{:,.1f}"),
    "requests_per_second": ("Requests/s", "{:,.2f}"),
    "prompt_tokens_per_second": ("Prompt tokens/s", "{:,.0f}"),
    "output_tokens_per_second": ("Output tokens/s", "{:,.1f}"),
    "ttft_p50": ("TTFT, p50 (s)", "{:,.3f}"),
    "ttft_p99": ("TTFT, p99 (s)", "{:,.3f}"),
    "itl_p50": ("Inter-token latency, p50 (s)", "{:,.4f}"),
    "itl_p99": ("Inter-token latency, p99 (s)", "{:,.4f}"),
    "goodput": ("Goodput (requests/s)", "{:,.2f}"),
    "slo_attainment": ("SLO attainment", "{:.1%}"),
}


def print_table(title: str, runs: Sequence[Run]) -> None:
    table = Table("", box=box.SIMPLE_HEAD)
    for run in runs:
        table.add_column(run["load"], justify="right", overflow="fold")
    for key, (label, template) in _TABLE_ROWS.items():
        table.add_row(label, *("-" if run[key] is None else template.format(run[key]) for run in runs))
    console = Console()
    console.print(Text(title), soft_wrap=True)
    console.print(table)


def plot_latency_throughput(path: Path, curves: Mapping[str, Sequence[Run]]) -> None:
    """Plots one point for each run."""
    from matplotlib.figure import Figure  # slow to import
    from matplotlib.ticker import LogLocator, NullFormatter

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    panels = {"ttft": "Time to first token (s)", "itl": "Inter-token latency (s)"}
    for axes, (key, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for index, (name, runs) in enumerate(curves.items()):
            measured = [run for run in runs if run[f"{key}_p50"] is not None]
            throughputs = [run["output_tokens_per_second"] for run in measured]
            for percentile, style in ("p50", "o-"), ("p99", "x--"):
                latencies = [run[f"{key}_{percentile}"] for run in measured]
                legend = f"{name}, {percentile}".replace("$", r"\$")
                axes.plot(throughputs, latencies, style, color=f"C{index}", label=legend)
            for run, throughput in zip(measured, throughputs, strict=True):
                annotation = run["load"] + (f" ({run['failed']} failed)" if run["failed"] else "")
                axes.annotate(
                    annotation, (throughput, run[f"{key}_p50"]), (4, -10), textcoords="offset points", size=7
                )
        axes.set(xlabel="Output tokens per second", ylabel=label, yscale="log")
        axes.set_xlim(0, axes.get_xlim()[1] * 1.1)
        axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    figure.savefig(path, dpi=120)
