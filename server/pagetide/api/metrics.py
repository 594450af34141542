"""Prometheus metrics, under vLLM's names so that its dashboards and autoscaling recipes work."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from pagetide.http.metrics import LATENCY_BUCKETS, Histogram, create_metric
from pagetide.outputs.processor import Choice
from pagetide.protocol.engine import EngineInfo, EngineStats, SequenceOutput, StepResult

_TOKEN_BUCKETS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]


@dataclass(slots=True)
class SequenceTimes:
    """One sequence's timestamps, on the monotonic clock."""

    arrival: float
    scheduled: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0


class ServerMetrics:
    def __init__(self, model_name: str, info: EngineInfo) -> None:
        self._labels = {"model_name": model_name}
        self._info = info
        self._stats = EngineStats()
        self._num_prompt_tokens = 0
        self._num_generation_tokens = 0
        self._num_rejected = 0
        self._num_finished = {"stop": 0, "length": 0, "abort": 0, "error": 0}
        self._histograms: list[Histogram] = []
        add = self._add_histogram
        self._ttft = add("time_to_first_token_seconds", "Time to first token (TTFT)")
        self._itl = add("inter_token_latency_seconds", "Inter-token latency (ITL)")
        self._tpot = add("request_time_per_output_token_seconds", "Time per output token (TPOT)")
        self._e2e_latency = add("e2e_request_latency_seconds", "Time from arrival to the last token")
        self._queue_time = add("request_queue_time_seconds", "Time from arrival to first being scheduled")
        self._inference_time = add("request_inference_time_seconds", "Time from scheduling to the last token")
        self._prefill_time = add("request_prefill_time_seconds", "Time from scheduling to the first token")
        self._decode_time = add("request_decode_time_seconds", "Time from the first token to the last")
        self._prompt_length = add("request_prompt_tokens", "Prompt tokens per sequence", _TOKEN_BUCKETS)
        self._output_length = add("request_generation_tokens", "Output tokens per sequence", _TOKEN_BUCKETS)
        self._step_tokens = add("iteration_tokens_total", "Tokens computed per step", _TOKEN_BUCKETS)

    def record_step(self, step: StepResult) -> None:
        if step.num_batched_tokens:
            self._step_tokens.observe(step.num_batched_tokens)

    def record_output(self, times: SequenceTimes, choice: Choice, output: SequenceOutput, now: float) -> None:
        self._num_generation_tokens += len(output.token_ids)
        if times.first_token:
            self._itl.observe(now - times.last_token)
        else:
            times.first_token = now
            times.scheduled = times.arrival + (output.queue_seconds or 0.0)
            self._num_prompt_tokens += len(choice.sequence.prompt_token_ids)
            self._ttft.observe(now - times.arrival)
            self._queue_time.observe(times.scheduled - times.arrival)
            self._prefill_time.observe(now - times.scheduled)
        times.last_token = now
        if choice.finish_reason:
            self._num_finished[choice.finish_reason] += 1
            self._e2e_latency.observe(now - times.arrival)
            self._inference_time.observe(now - times.scheduled)
            self._decode_time.observe(now - times.first_token)
            self._prompt_length.observe(len(choice.sequence.prompt_token_ids))
            self._output_length.observe(choice.num_tokens)
            if choice.num_tokens > 1:
                self._tpot.observe((now - times.first_token) / (choice.num_tokens - 1))

    def record_abort(self) -> None:
        self._num_finished["abort"] += 1

    def record_rejection(self) -> None:
        self._num_rejected += 1

    def render_text(self, stats: EngineStats) -> bytes:
        """Return the Prometheus text exposition, with the engine's current `stats`."""
        self._stats = stats
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_vllm_metrics(self._stats)
        yield from self._collect_pagetide_metrics(self._stats)

    def _collect_vllm_metrics(self, stats: EngineStats) -> Iterator[Metric]:
        gauge = partial(create_metric, GaugeMetricFamily, labels=self._labels)
        counter = partial(create_metric, CounterMetricFamily, labels=self._labels)
        cache_labels = {
            "block_size": str(self._info.block_size),
            "cache_dtype": self._info.kv_cache_dtype,
            "num_gpu_blocks": str(self._info.kv_capacity_tokens // self._info.block_size),
        }
        yield gauge("vllm:num_requests_running", "Sequences in the batch", stats.num_running)
        yield gauge("vllm:num_requests_waiting", "Sequences waiting to run", stats.num_waiting)
        yield gauge("vllm:kv_cache_usage_perc", "Fraction of KV blocks in use, 0 to 1", stats.kv_cache_usage)
        yield gauge("vllm:cache_config_info", "KV cache configuration", 1, labels=self._labels | cache_labels)
        yield counter("vllm:prompt_tokens", "Prompt tokens, including cached ones", self._num_prompt_tokens)
        yield counter("vllm:generation_tokens", "Generated tokens", self._num_generation_tokens)
        yield counter(
            "vllm:prefix_cache_queries", "Prefix cache queries, in tokens", stats.prefix_cache_queries
        )
        yield counter("vllm:prefix_cache_hits", "Prefix cache hits, in tokens", stats.prefix_cache_hits)
        yield counter("vllm:num_preemptions", "Sequence preemptions", stats.num_preemptions)
        yield counter("vllm:corrupted_requests", "Sequences with non-finite logits", stats.num_corrupted)
        yield counter("vllm:spec_decode_num_draft_tokens", "Draft tokens proposed", stats.num_draft_tokens)
        yield counter(
            "vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted", stats.num_accepted_tokens
        )
        yield self._create_labeled_metric(
            CounterMetricFamily,
            "vllm:request_success",
            "Finished sequences",
            "finished_reason",
            self._num_finished,
        )
        for histogram in self._histograms:
            yield histogram.collect(self._labels)

    def _collect_pagetide_metrics(self, stats: EngineStats) -> Iterator[Metric]:
        gauge = partial(create_metric, GaugeMetricFamily, labels=self._labels)
        counter = partial(create_metric, CounterMetricFamily, labels=self._labels)
        info, transfers = self._info, stats.transfers
        batch_utilization = stats.num_running / info.max_num_seqs
        yield gauge("pagetide_max_num_seqs", "Maximum sequences in a batch", info.max_num_seqs)
        yield gauge(
            "pagetide_max_num_batched_tokens", "Maximum tokens in a step", info.max_num_batched_tokens
        )
        yield gauge("pagetide_batch_utilization", "Running sequences / max_num_seqs", batch_utilization)
        yield gauge("pagetide_queued_tokens", "Prompt tokens of waiting sequences", stats.num_waiting_tokens)
        yield counter("pagetide_busy_seconds", "Time spent in steps", stats.busy_seconds)
        yield counter("pagetide_requests_refused", "Requests rejected by a full queue", self._num_rejected)
        yield self._create_labeled_metric(
            CounterMetricFamily,
            "pagetide_kv_transfers",
            "KV transfers from a prefill server",
            "outcome",
            {"pulled": transfers.num_succeeded, "failed": transfers.num_failed},
        )
        yield counter("pagetide_kv_transfer_tokens", "Tokens in transferred KV blocks", transfers.num_tokens)
        yield counter("pagetide_kv_transfer_bytes", "Bytes of transferred KV blocks", transfers.num_bytes)
        yield counter(
            "pagetide_kv_transfer_seconds", "Time spent waiting for KV transfers", transfers.wait_seconds
        )
        coefficients = stats.step_cost._asdict()
        yield gauge(
            "pagetide_expert_ratio",
            "Fitted probability that a token selects an expert",
            coefficients.pop("expert_ratio"),
        )
        yield counter(
            "pagetide_expert_seconds", "Time that steps spent reading experts", stats.expert_seconds
        )
        yield self._create_labeled_metric(
            GaugeMetricFamily,
            "pagetide_step_cost_seconds",
            "Fitted coefficients of the step cost model",
            "per",
            {name.removeprefix("per_"): seconds for name, seconds in coefficients.items()},
        )

    def _add_histogram(
        self, name: str, documentation: str, buckets: Sequence[float] = LATENCY_BUCKETS
    ) -> Histogram:
        self._histograms.append(Histogram(f"vllm:{name}", documentation, buckets))
        return self._histograms[-1]

    def _create_labeled_metric(
        self,
        family_type: type[CounterMetricFamily] | type[GaugeMetricFamily],
        name: str,
        documentation: str,
        label_name: str,
        values_by_label: Mapping[str, float],
    ) -> Metric:
        family = family_type(name, documentation, labels=[*self._labels, label_name])
        for label_value, value in values_by_label.items():
            family.add_metric([*self._labels.values(), label_value], value)
        return family
