"""A real Prometheus scrapes the demo, and evaluates every query of the dashboards and alerts."""

import io
import json
import re
from string import Template

from rich.console import Console

from tests.cluster import demo
from tests.cluster.chart import render_chart
from tests.cluster.kubectl import ROOT, run_command
from tests.cluster.prometheus import run_prometheus

VALUES = {
    "podMonitor": {"enabled": True, "interval": "1s"},
    "prometheusRule": {"enabled": True},
    "dashboards": {"enabled": True},
}
SELECTOR = re.compile(r"\b(?:vllm:\w+|pagetide_\w+|up)\b(?:\{[^}]*\})?")


def test_alert_rules_pass_promtool_tests():
    run_command("promtool", "test", "rules", ROOT / "tests/chart/alerts.test.yaml")


def test_demo_scales_and_every_query_has_data(namespace, tmp_path):
    (rule,) = render_chart(VALUES, "PrometheusRule")
    dashboards = [
        json.loads(text) for each in render_chart(VALUES, "ConfigMap") for text in each["data"].values()
    ]
    assert {dashboard["uid"] for dashboard in dashboards} == {"pagetide-serving", "pagetide-autoscaling"}
    variables = {"namespace": namespace.name, "service": demo.NAME, "__rate_interval": "8s", "__range": "1h"}
    screen = io.StringIO()

    with run_prometheus(tmp_path, render_chart(VALUES, "PodMonitor"), rule) as prometheus:
        load = demo.run_demo(namespace, Console(file=screen, width=160))
        print(screen.getvalue())
        assert not load.failures
        assert len(load.responses) >= demo.CLIENTS
        assert re.search(r"none +none .* burst +● ● .* none +none ", screen.getvalue(), re.DOTALL)

        def query_values(query):
            return prometheus.query_values(Template(query).substitute(variables))

        panels = [
            panel for dashboard in dashboards for panel in dashboard["panels"] if panel["type"] != "row"
        ]
        queries = {target["expr"] for panel in panels for target in panel["targets"]}
        # A healthy stack fires no alert, so their series are queried individually.
        (group,) = rule["spec"]["groups"]
        queries |= {selector for alert in group["rules"] for selector in SELECTOR.findall(alert["expr"])}
        assert [query for query in queries if not query_values(query)] == []

        peaks = {panel["title"]: max(query_values(panel["targets"][0]["expr"])) for panel in panels}
        assert 1 < peaks["Ready replicas"] <= demo.MAX_REPLICAS
        assert peaks["Batch utilization"] == 1
        assert (
            min(peaks[title] for title in ("Waiting requests", "Output tokens per second", "Replica-hours"))
            > 0
        )
        assert peaks["GPU-hours"] == peaks["Errors"] == 0
        for dashboard in dashboards:
            for variable in dashboard["templating"]["list"][1:]:
                query = Template(variable["query"]).substitute(variables)
                match, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
                assert variables[label] in prometheus.get(f"label/{label}/values", **{"match[]": match})
        (loaded,) = prometheus.get("rules")["groups"]
        assert {alert["health"] for alert in loaded["rules"]} == {"ok"}
