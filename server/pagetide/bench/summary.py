"""Computes a run's throughput, latency percentiles and SLO attainment."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pagetide.bench.responses import InvalidResponseError, RequestRecord, parse_token_times


class Slo(NamedTuple):
    ttft: float = 5.0
    tpot: float = 0.2  # time per output token: a request's mean, excluding its first token


DEFAULT_SLO = Slo()


@dataclass(frozen=True)
class RunSummary:
    """The fields are keys of `--json`. Times are in seconds, or None with no samples.

    Failed requests add no tokens.
    """

    requests: int
    failed: int
    failures: dict[str, int]
    duration: float
    requests_per_second: float
    prompt_tokens_per_second: float
    output_tokens_per_second: float
    ttft_p50: float | None
    ttft_p99: float | None
    itl_p50: float | None
    itl_p99: float | None
    goodput: float  # requests per second that met the SLO
    slo_attainment: float  # their fraction of all requests


def summarize_run(records: Sequence[RequestRecord], slo: Slo = DEFAULT_SLO) -> RunSummary:
    succeeded, ttfts, itls, num_within_slo = [], [], [], 0
    failures = defaultdict(list)
    for record in records:
        try:
            times = parse_token_times(record)
        except InvalidResponseError as error:
            # Group messages that differ only in their numbers.
            failures[record.status, re.sub(r"\d+", "", str(error))].append(str(error))
            continue
        succeeded.append(record.request)
        ttfts.append(times[0] - record.send_time)
        itls += [later - earlier for earlier, later in pairwise(times)]
        decode_budget = slo.tpot * (record.request.output_tokens - 1)
        num_within_slo += ttfts[-1] <= slo.ttft and times[-1] - times[0] <= decode_budget
    duration = max(record.end_time for record in records) - min(record.send_time for record in records)
    return RunSummary(
        requests=len(records),
        failed=len(records) - len(succeeded),
        failures={messages[0]: len(messages) for messages in failures.values()},
        duration=duration,
        requests_per_second=len(succeeded) / duration,
        prompt_tokens_per_second=sum(request.prompt_tokens for request in succeeded) / duration,
        output_tokens_per_second=sum(request.output_tokens for request in succeeded) / duration,
        ttft_p50=_compute_percentile(ttfts, 50),
        ttft_p99=_compute_percentile(ttfts, 99),
        itl_p50=_compute_percentile(itls, 50),
        itl_p99=_compute_percentile(itls, 99),
        goodput=num_within_slo / duration,
        slo_attainment=num_within_slo / len(records),
    )


def _compute_percentile(values: list[float], percent: int) -> float | None:
    return float(np.percentile(values, percent)) if values else None
