"""`make test-gpu` and `make bench-gpu`, as far as they go without a GPU."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
REQUIRED_PACKAGES = ["numpy", "pytest", "pytest-xdist", "safetensors", "torch", "transformers", "triton"]


def start_make(*arguments, **environment):
    command = ["make", "--directory", ROOT, f"PYTHON={sys.executable}", *arguments]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def resolve_dependencies(names):
    found = set()
    while names:
        if (name := canonicalize_name(names.pop())) not in found:
            found.add(name)
            requirements = map(Requirement, metadata.requires(name) or ())
            names += [
                requirement.name
                for requirement in requirements
                if not requirement.marker or requirement.marker.evaluate()
            ]
    return found


def test_gpu_targets_run_on_interpreter_with_only_required_packages(tmp_path):
    # Only some releases of transformers' dependencies bring pydantic.
    allowed = resolve_dependencies([*REQUIRED_PACKAGES]) - {"pydantic"} | {"pagetide"}
    absent = [
        module
        for module, owners in metadata.packages_distributions().items()
        if allowed.isdisjoint(map(canonicalize_name, owners))
    ]
    assert {"fastapi", "hypothesis", "msgspec", "numba", "psutil", "pydantic"} <= set(absent)
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    results = ROOT / "benchmarks/results/gpu.json"
    before = results.exists() and results.read_bytes()

    environment = {"TRITON_INTERPRET": "1", "PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"}
    tests = start_make("test-gpu-engine", "test-gpu-families", **environment)
    bench = start_make("bench-gpu", **environment)
    test_output, bench_output = tests.communicate()[0], bench.communicate()[0]
    assert tests.returncode == 0 and "8 passed, 6 skipped" in test_output, test_output
    assert "3 passed" in test_output, test_output
    assert bench.returncode == 0 and bench_output.count(": met (") + bench_output.count(": missed (") == 19, (
        bench_output
    )
    assert (results.exists() and results.read_bytes()) == before


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_gpu_targets_fail_without_gpu():
    for process in [start_make(target, TRITON_INTERPRET="0") for target in ("test-gpu", "bench-gpu")]:
        assert "No GPU" in process.communicate()[0]
        assert process.returncode


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_benchmark_runs_selected_rows_and_saves_each_despite_failure(tmp_path, monkeypatch):
    from benchmarks.gpu import __main__ as command

    output = tmp_path / "results/gpu.json"
    rows = {
        "unselected": command.Row("unselected", lambda _: [], [], 60),
        "reading": command.Row(
            "reading", lambda _: [{"saved": len(json.loads(output.read_text())["rows"])}], [], 60
        ),
        "failing": command.Row("failing", lambda _: 1 / 0, [], 60),
    }
    monkeypatch.setattr(command, "ROWS", rows)
    monkeypatch.setattr(command, "IS_DRY_RUN", False)
    monkeypatch.setattr(command, "_describe_machine", lambda _: [{"card": "fake"}])
    monkeypatch.setattr(sys, "argv", ["bench-gpu", "failing", "reading", f"--output={output}"])
    with pytest.raises(SystemExit, match="True"):
        command.main()
    failing, reading = json.loads(output.read_text())["rows"]
    assert (failing["verdict"], reading["figures"]) == ("failed", {"saved": 1})


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("final_step", "verdict", "error"),
    [
        (lambda: {"idle": 0.01}, "met", None),
        (lambda: {"idle": 0.03}, "missed", None),
        (lambda: {"idle": float("nan")}, "missed", None),
        (lambda: 1 / 0, "failed", "ZeroDivisionError: division by zero"),
        (lambda: os._exit(3), "failed", "its process died"),
        (lambda: os.read(os.pipe()[0], 1), "failed", "not done in 1 s"),
    ],
)
def test_benchmark_keeps_partial_results_on_failure(final_step, verdict, error):
    from benchmarks.gpu.__main__ import Row, evaluate_targets, run_isolated

    def measure(_):
        yield {"speed": 2}
        yield final_step()

    row = Row("", measure, [("speed", ">=", 2), ("idle", "<", 0.03)], 1 if "done" in (error or "") else 60)
    result = evaluate_targets(row, run_isolated(measure, row.timeout))
    assert (result["verdict"], result["figures"]["speed"]) == (verdict, 2)
    assert result["figures"].get("error") == error
