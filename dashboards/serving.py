"""The Serving dashboard. Requests are counted at the servers, and engine panels show every pod."""

from dashboards.layout import Rows, build_stat, build_time_series
from dashboards.queries import query_operator_gauge, query_quantiles, select_series, sum_rate, sum_series

_SERVERS = {"component": "server"}
_FINISHED = "vllm:request_success_total"
_OUTPUT = sum_rate("vllm:generation_tokens_total", **_SERVERS)
_WAITING = select_series("vllm:num_requests_waiting")

ROWS: Rows = {
    "Overview": [
        build_stat(
            "State",
            "The reason of the Ready condition.",
            "none",
            sum_series(select_series("pagetide_service_condition", type="Ready"), by="reason"),
            legend="{{reason}}",
        ),
        build_stat(
            "Ready replicas",
            "Servers that pass their readiness probe.",
            "none",
            query_operator_gauge("ready_replicas"),
        ),
        build_stat(
            "Waiting requests",
            "Requests in the routers' and the servers' queues.",
            "none",
            sum_series(_WAITING),
        ),
        build_stat("Output tokens per second", "Summed over replicas.", "short", f"{_OUTPUT} or vector(0)"),
    ],
    "Latency": [
        build_time_series(
            "Router queue time",
            "Until a server has capacity, including scale from zero. It adds to a client's TTFT.",
            "s",
            query_quantiles("pagetide_router_queue_time_seconds"),
        ),
        build_time_series(
            "Time to first token",
            "From a request's arrival at a server.",
            "s",
            query_quantiles("vllm:time_to_first_token_seconds", **_SERVERS),
        ),
        build_time_series(
            "Inter-token latency",
            "Spikes are steps that include a prefill chunk, or preemptions.",
            "s",
            query_quantiles("vllm:inter_token_latency_seconds", **_SERVERS),
        ),
        build_time_series(
            "End-to-end latency",
            "From a request's arrival at a server to its last token.",
            "s",
            query_quantiles("vllm:e2e_request_latency_seconds", **_SERVERS),
        ),
    ],
    "Traffic": [
        build_time_series(
            "Requests",
            "By finish reason. `abort` is a client that disconnected.",
            "reqps",
            {"{{finished_reason}}": sum_rate(_FINISHED, by="finished_reason", **_SERVERS)},
        ),
        build_time_series(
            "Tokens per second",
            "Prompt tokens include prefix cache hits.",
            "short",
            {"prompt": sum_rate("vllm:prompt_tokens_total", **_SERVERS), "output": _OUTPUT},
        ),
        build_time_series(
            "Queue depth",
            "Requests should wait in the routers, which can dispatch them to any replica.",
            "none",
            {
                "waiting in {{component}}s": sum_series(_WAITING, by="component"),
                "running": sum_series(select_series("vllm:num_requests_running")),
            },
        ),
        build_time_series(
            "Errors",
            "After a backend failure the router retries on another server, so the client sees no error.",
            "reqps",
            {
                "failed in an engine": sum_rate(_FINISHED, finished_reason="error"),
                "rejected by a router": sum_rate("pagetide_router_refusals_total"),
                "rejected by a server": sum_rate("pagetide_requests_refused_total"),
                "backend failure": sum_rate("pagetide_router_losses_total"),
            },
        ),
    ],
    "Engines": [
        build_time_series(
            "KV cache utilization",
            "Blocks allocated to requests. Unreferenced cached blocks count as free.",
            "percentunit",
            {"{{pod}}": sum_series(select_series("vllm:kv_cache_usage_perc"), by="pod")},
        ),
        build_time_series(
            "Batch utilization",
            "Running sequences over maxNumSeqs.",
            "percentunit",
            {"{{pod}}": sum_series(select_series("pagetide_batch_utilization"), by="pod")},
        ),
        build_time_series(
            "Prefix cache hit rate",
            "The fraction of prompt tokens found in the prefix cache.",
            "percentunit",
            {
                "{{component}}": f"{sum_rate('vllm:prefix_cache_hits_total', by='component')} / "
                + sum_rate("vllm:prefix_cache_queries_total", by="component")
            },
        ),
        build_time_series(
            "Preemptions",
            "Sequences requeued for lack of KV cache, or for a higher-priority request.",
            "ops",
            {"{{pod}}": sum_rate("vllm:num_preemptions_total", by="pod")},
        ),
    ],
    "Speculation and disaggregation": [
        build_time_series(
            "Draft tokens per second",
            "Both are zero without engine.speculative, and while speculation would not save time.",
            "short",
            {
                "drafted": sum_rate("vllm:spec_decode_num_draft_tokens_total"),
                "accepted": sum_rate("vllm:spec_decode_num_accepted_tokens_total"),
            },
        ),
        build_time_series(
            "KV transfers",
            "Zero without a prefill pool. After a failure the server prefills the prompt itself.",
            "ops",
            {"{{outcome}}": sum_rate("pagetide_kv_transfers_total", by="outcome")},
        ),
    ],
}
