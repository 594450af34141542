"""The Autoscaling dashboard: cost, replica counts, and each signal against its target."""

from dashboards.layout import Rows, build_stat, build_time_series
from dashboards.queries import query_operator_gauge, query_quantile, select_series, sum_rate, sum_series


def _integrate_hours(gauge: str) -> str:
    """A subquery, so that missing samples count as zero and not as the average."""
    return f"sum_over_time({query_operator_gauge(gauge)}[$__range:30s]) / 120"


_SCALING_EVENTS = f"increase({select_series('pagetide_service_scale_events_total')}[$__rate_interval])"

ROWS: Rows = {
    "Cost": [
        build_stat(
            "GPU-hours",
            "In the time range, including starting and draining pods.",
            "short",
            _integrate_hours("gpus"),
        ),
        build_stat(
            "Replica-hours",
            "Of desired replicas, in the time range.",
            "short",
            _integrate_hours("desired_replicas"),
        ),
        build_stat("GPUs allocated", "To scheduled pods.", "none", query_operator_gauge("gpus")),
    ],
    "Replicas": [
        build_time_series(
            "Desired and ready",
            "A difference that lasts longer than the startup time means that pods cannot start.",
            "none",
            {
                "desired": query_operator_gauge("desired_replicas"),
                "ready": query_operator_gauge("ready_replicas"),
                "lower limit": query_operator_gauge("min_replicas"),
                "upper limit": query_operator_gauge("max_replicas"),
            },
        ),
        build_time_series(
            "Scaling events",
            "`kubectl events` shows the reason for each.",
            "none",
            {"{{direction}}": sum_series(_SCALING_EVENTS, by="direction")},
        ),
        build_time_series(
            "Startup time",
            "From PodScheduled to Ready, including any download.",
            "s",
            {"startup": query_operator_gauge("startup_seconds")},
        ),
    ],
    "Signals and targets": [
        build_time_series(
            "KV cache utilization",
            "The mean over replicas.",
            "percentunit",
            {
                "utilization": query_operator_gauge("kv_cache_usage_ratio"),
                "target": query_operator_gauge("kv_cache_usage_target_ratio"),
            },
        ),
        build_time_series(
            "Queue depth",
            "The target is targetQueueDepth per desired replica.",
            "none",
            {
                "waiting": query_operator_gauge("waiting_requests"),
                "target": f"{query_operator_gauge('waiting_requests_target')} * "
                + query_operator_gauge("desired_replicas"),
            },
        ),
        build_time_series(
            "Time to first token",
            "A client's TTFT is the router's queue time plus the server's TTFT.",
            "s",
            {
                "p90 in the router": query_quantile(0.9, "pagetide_router_queue_time_seconds"),
                "p90 in the server": query_quantile(
                    0.9, "vllm:time_to_first_token_seconds", component="server"
                ),
                "target": query_operator_gauge("time_to_first_token_target_seconds"),
            },
        ),
        build_time_series(
            "Engine utilization",
            "The fraction of time that each engine spends in steps.",
            "percentunit",
            {"{{pod}}": sum_rate("pagetide_busy_seconds_total", by="pod")},
        ),
    ],
    "Operator": [
        build_time_series(
            "Reconcile errors",
            "Of this service. The operator's log has the errors.",
            "ops",
            {"errors": sum_rate("pagetide_service_reconcile_errors_total")},
        ),
        build_time_series(
            "Reconcile duration",
            "Of all services.",
            "s",
            {
                "p99": "histogram_quantile(0.99, sum by (le) "
                "(rate(pagetide_operator_reconcile_duration_seconds_bucket[$__rate_interval])))"
            },
        ),
    ],
}
