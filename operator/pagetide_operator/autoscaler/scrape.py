"""Fetches and parses the /metrics of replicas and routers."""

import math

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from pagetide_operator.autoscaler.observation import QueueMetrics, ReplicaMetrics, compute_miss_rate

# The text after a slash is the value of the label `per`.
_REPLICA_SERIES = {
    "kv_cache_usage": "vllm:kv_cache_usage_perc",
    "running": "vllm:num_requests_running",
    "waiting": "vllm:num_requests_waiting",
    "waiting_tokens": "pagetide_queued_tokens",
    "max_num_seqs": "pagetide_max_num_seqs",
    "steps": "vllm:iteration_tokens_total_count",
    "finished": "vllm:request_success_total",
    "busy_seconds": "pagetide_busy_seconds_total",
    "seconds_per_step": "pagetide_step_cost_seconds/step",
    "seconds_per_token": "pagetide_step_cost_seconds/token",
    "cache_hits": "vllm:prefix_cache_hits_total",
    "cache_queries": "vllm:prefix_cache_queries_total",
}
_EXPERT_SERIES = {  # which the previous release's servers lack
    "seconds_per_all_experts": "pagetide_step_cost_seconds/all_experts",
    "expert_ratio": "pagetide_expert_ratio",
    "expert_seconds": "pagetide_expert_seconds_total",
}
_KV_TRANSFER_SERIES = {"tokens": "pagetide_kv_transfer_tokens_total"}  # only with --kv-role
_TIMEOUT = aiohttp.ClientTimeout(total=2)
_MAX_RESPONSE_BYTES = 1 << 20


async def scrape_metrics(session: aiohttp.ClientSession, host: str, port: int) -> str:
    """Returns the response body, or "" on an error, a timeout or an oversized response."""
    url = URL.build(scheme="http", host=host, port=port, path="/metrics")
    body = bytearray()
    try:
        async with session.get(
            url, timeout=_TIMEOUT, allow_redirects=False, raise_for_status=True
        ) as response:
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > _MAX_RESPONSE_BYTES:
                    return ""
    except aiohttp.ClientError, TimeoutError:
        return ""
    return body.decode(errors="replace")


def parse_replica_metrics(text: str) -> ReplicaMetrics | None:
    if not (values := _parse_series(text, _REPLICA_SERIES)):
        return None
    # A transferred token needs no prefill, so it counts as a cache hit.
    transfers = _parse_series(text, _KV_TRANSFER_SERIES)
    hits = values["cache_hits"] + (transfers["tokens"] if transfers else 0)
    miss_rate = compute_miss_rate(min(hits, values["cache_queries"]), values["cache_queries"])
    experts = _parse_series(text, _EXPERT_SERIES) or {}
    return ReplicaMetrics(
        kv_cache_usage=values["kv_cache_usage"],
        running=int(values["running"]),
        waiting=int(values["waiting"]),
        waiting_tokens=int(values["waiting_tokens"]),
        max_num_seqs=max(1, int(values["max_num_seqs"])),
        seconds_per_step=values["seconds_per_step"],
        seconds_per_token=values["seconds_per_token"] * miss_rate,
        busy_seconds=values["busy_seconds"],
        steps=int(values["steps"]),
        finished=int(values["finished"]),
        **experts,
    )


def parse_queue_metrics(
    text: str, waiting_series: str = "vllm:num_requests_waiting", prefix: str = "pagetide_router"
) -> QueueMetrics | None:
    series = {
        "waiting": waiting_series,
        "in_flight": f"{prefix}_requests_in_flight",
        "accepted": f"{prefix}_requests_total",
        "waiting_tokens": f"{prefix}_waiting_tokens",
    }
    values = _parse_series(text, series)
    return QueueMetrics(**{key: int(value) for key, value in values.items()}) if values else None


def parse_prefill_queue_metrics(text: str) -> QueueMetrics | None:
    return parse_queue_metrics(text, "pagetide_router_prefill_waiting_requests", "pagetide_router_prefill")


def _parse_series(text: str, series: dict[str, str]) -> dict[str, float] | None:
    """Sums each series over its labels. Returns None if any is missing, negative or not finite."""
    # Most lines are histogram buckets, which are slow to parse and not needed.
    prefixes = tuple(name.partition("/")[0] for name in series.values())
    filtered = "\n".join(line for line in text.splitlines() if line.startswith(prefixes))
    try:
        families = list(text_string_to_metric_families(filtered))
    except ValueError:
        return None
    totals: dict[str, float] = {}
    for sample in (sample for family in families for sample in family.samples):
        name = f"{sample.name}/{sample.labels['per']}" if "per" in sample.labels else sample.name
        totals[name] = totals.get(name, 0) + sample.value
    values = {key: totals.get(name, math.nan) for key, name in series.items()}
    return values if all(0 <= value < math.inf for value in values.values()) else None
