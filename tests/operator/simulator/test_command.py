"""`pagetide simulate`, through the CLI."""

import json
import math
from pathlib import Path

import pytest

from pagetide import cli

EXAMPLES = Path(__file__).parents[3] / "examples"
ROWS = [("TIMESTAMP", "ContextTokens", "GeneratedTokens")] + [
    (f"2024-05-01 10:00:{n / 4:06.3f}", str(900 + 7 * n), "30") for n in range(120)
]


@pytest.fixture
def simulate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("trace.csv").write_text("\n".join(map(",".join, ROWS)))

    def run_command(*arguments):
        """Returns the output, or the exit code and the error."""
        monkeypatch.setattr("sys.argv", ["pagetide", "simulate", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        out, err = capsys.readouterr()
        return f"{exit.value.code} {err}" if exit.value.code else out + err

    return run_command


def test_simulate_prints_table_and_decisions_and_writes_plot(simulate):
    output = simulate("trace.csv", "--multiplier", 3, "--decisions", "--plot", "run.png")
    assert "360 requests" in output and " 1 -> " in output
    assert Path("run.png").read_bytes().startswith(b"\x89PNG")


def test_simulate_reports_time_at_max_replicas(simulate):
    output = simulate("trace.csv", "--multiplier", 9, "--service", EXAMPLES / "gpu.yaml")
    assert "The pool peaks at 4 pods, and is at maxReplicas for" in output
    assert "maxReplicas" not in simulate("trace.csv")


def test_compare_prints_json_and_writes_plot(simulate):
    rows = json.loads(simulate("trace.csv", "--compare", "--json", "--plot", "peers.svg"))
    assert all(
        list(row) == ["policy", "setting", "default", "replica_hours", "slo_miss", "ttft_p99"] for row in rows
    )
    assert [row["policy"] for row in rows if row["default"]] == ["pagetide", "hpa", "kpa", "wva", "kubeai"]
    assert len({row["setting"] for row in rows if row["policy"] == "fixed"}) > 1
    assert "kubeai" in Path("peers.svg").read_text()


def test_spreadsheet_export_gives_same_result(simulate):
    exported = "\r\n".join(";".join(row).replace(".", ",") for row in ROWS) + "\r\n;;\r\n"
    for encoding in "utf-8-sig", "utf-16":
        Path("exported.csv").write_bytes(exported.encode(encoding))
        assert json.loads(simulate("exported.csv", "--json")) == json.loads(simulate("trace.csv", "--json"))


def test_service_and_profile_flags_change_result(simulate):
    Path("slow.yaml").write_text("perStep: 0.1\nperToken: 1e-3\nkvTokens: 1700\n")
    (default,) = json.loads(simulate("trace.csv", "--json"))
    (slow,) = json.loads(simulate("trace.csv", "--json", "--profile", "slow.yaml"))
    (scale_to_zero,) = json.loads(
        simulate("trace.csv", "--json", "--service", EXAMPLES / "scale-to-zero.yaml")
    )
    assert default["ttft_p99"] < 20 < scale_to_zero["ttft_p99"] < slow["ttft_p99"] == math.inf


@pytest.mark.parametrize(
    ("arguments", "text", "error"),
    [
        ("file", "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-05-01 10:00:00,x,1", "line 2: ContextTokens"),
        (
            "file",
            "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-05-01 10:00:00,1,1\n1970-01-01 00:00:00,1,1",
            "days",
        ),
        ("dayly", "", "neither a file nor a shape"),
        ("trace.csv --startup nan", "", "must be a number from 0"),
        ("steady --multiplier 10000", "", "Lower --multiplier"),
        ("trace.csv --plot nowhere/a.png", "", "--plot must be a .png"),
        ("trace.csv --profile file", "perStep: 1\nperToken: 1\nkvToken: 99", "kvToken: Extra inputs"),
        ("trace.csv --profile file", "a: [", "not YAML"),
        ("trace.csv --service file", "kind: Secret", "must contain one LLMService"),
        (
            "trace.csv --service file",
            "kind: LLMService\nspec: {model: {name: m}, autoscaling: {minReplicas: 9}}",
            "exceed",
        ),
    ],
)
def test_invalid_input_is_reported(simulate, arguments, text, error):
    Path("file").write_text(text)
    assert error in simulate(*arguments.split())
