from dataclasses import replace

import pytest

from pagetide.bench.workloads import WORKLOADS, build_trace_load
from pagetide.protocol.traces import TraceRequest

pytestmark = pytest.mark.unit


def build_prompts(load):
    return [load.build_prompt(request) for request in load.requests]


def test_seed_changes_tokens_but_not_lengths():
    first, repeated, other = (WORKLOADS["chat"].build_load(seed) for seed in (1, 1, 2))
    assert build_prompts(first) == build_prompts(repeated)
    assert first.requests == other.requests
    assert len({tuple(prompt[:4]) for prompt in build_prompts(first) + build_prompts(other)}) == 128


def test_shared_prefix_is_shared_only_within_one_run():
    first, other = (build_prompts(WORKLOADS["shared-prefix"].build_load(seed)) for seed in (1, 2))
    assert len({tuple(prompt[:2048]) for prompt in first + other}) == 2
    assert len({tuple(prompt[2048:]) for prompt in first}) == 64
    assert all(16 <= len(prompt) - 2048 <= 48 for prompt in first)


def test_poisson_arrivals_match_rate():
    load = replace(WORKLOADS["chat"], num_requests=4000).build_load(0).with_poisson_arrivals(8)
    assert load.concurrency is None
    assert load.requests[-1].arrival == pytest.approx(500, rel=0.05)


def test_trace_load_shares_tokens_of_equal_block_ids():
    rows = [(0, 1100, 1, (0, 1, 2)), (4, 700, 1, (0, 3)), (6, 600, 1), (8, 600, 1)]
    load = build_trace_load([TraceRequest(*row) for row in rows], seed=0, speed=2)
    first, second, *others = prompts = build_prompts(load)
    assert [len(prompt) for prompt in prompts] == [1100, 700, 600, 600]
    assert first[:512] == second[:512]
    assert len({tuple(tokens[:8]) for tokens in (first, first[512:], second[512:], *others)}) == 5
    assert [request.arrival for request in load.requests] == [0, 2, 3, 4]
