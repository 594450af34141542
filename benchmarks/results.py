"""Stores results, one JSON file per model, and formats them as Markdown and as a plot."""

import json
import platform
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import psutil

from benchmarks.context import Row
from benchmarks.roofline import measure_roofline
from pagetide.bench import report
from pagetide.config.host import count_usable_cores
from pagetide.errors import StartupError

# The keys of stored results are fixed, so headings translate them to standard terms.
_HEADING_TERMS = {
    "^gap": "itl",
    "^first_token": "ttft",
    "_a_second": "_per_second",
    "_of_ceiling": "_of_roofline",
}


def describe_machine() -> Row:
    name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    roofline = measure_roofline()
    return {
        "cpu": name[1] if name else platform.machine(),
        "cores": count_usable_cores(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "peak_bf16_gflop_per_second": roofline.flops_per_second / 1e9,
        "memory_gb_per_second": roofline.bytes_per_second / 1e9,
    }


def describe_versions(vllm_venv: Path | None, llama_cpp_venv: Path | None) -> dict[str, str]:
    interpreters = dict.fromkeys(["pagetide", "torch", "numba", "transformers"], Path(sys.executable))
    for package, venv in ("vllm", vllm_venv), ("llama-cpp-python", llama_cpp_venv):
        if venv:
            interpreters[package] = venv / "bin/python"
    versions = {package: _get_package_version(python, package) for package, python in interpreters.items()}
    return {"python": platform.python_version()} | versions


def _get_package_version(python: Path, package: str) -> str:
    script = "import importlib.metadata, sys; print(importlib.metadata.version(sys.argv[1]))"
    try:
        return subprocess.check_output(
            [python, "-c", script, package], text=True, stderr=subprocess.PIPE
        ).strip()
    except OSError, subprocess.CalledProcessError:
        raise StartupError(
            f"{python.parents[1]} is not a virtual environment with {package} installed."
        ) from None


def store_section(path: Path, section: str, record: Row) -> None:
    """Replaces the entire section, so that a ratio never mixes two runs."""
    sections = json.loads(path.read_bytes()) if path.exists() else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    rounded = json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.6g}"))
    path.write_text(json.dumps(sections | {section: rounded}, indent=1) + "\n")


def format_markdown(title: str, rows: list[Row]) -> str:
    lines = [[_format_heading(key) for key in rows[0]], ["---"] * len(rows[0])]
    lines += [[_format_cell(value) for value in row.values()] for row in rows]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _format_heading(key: str) -> str:
    for stored, standard in _HEADING_TERMS.items():
        key = re.sub(stored, standard, key)
    return key.replace("_", " ")


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return str(value)


def plot_sweeps(directory: Path, path: Path) -> None:
    curves = defaultdict(list)
    for file in sorted(directory.glob("*.json")):
        for row in json.loads(file.read_bytes()).get("sweep", {}).get("rows", []):
            curves[f"{row['name']}, {file.stem}"].append(row)
    report.plot_latency_throughput(path, curves)
