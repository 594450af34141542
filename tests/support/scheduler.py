"""A scheduler and KV cache manager with no model behind them."""

import itertools

from pagetide.engine.kv_cache.manager import KVCacheManager
from pagetide.engine.scheduler import Scheduler, SchedulerLimits
from pagetide.engine.sequence import Sequence
from pagetide.protocol.engine import TokenParams
from pagetide.protocol.kv_cache import (
    FullAttentionSpec,
    KVCacheLayout,
    LayerCacheIndex,
    PageFormat,
    RecurrentStateSpec,
    SlidingWindowSpec,
)

PAGE_FORMAT = PageFormat(num_heads=1, num_kv_heads=1, head_dim=16, dtype="float32", bytes_per_token=384)

_sequence_ids = itertools.count()


def create_spec(window, block_size_factor=1):
    """Beside a spec with a factor of 1, its blocks hold `block_size_factor` times as many tokens."""
    page_format = PAGE_FORMAT._replace(bytes_per_token=PAGE_FORMAT.bytes_per_token // block_size_factor)
    return SlidingWindowSpec(page_format, window) if window else FullAttentionSpec(page_format)


def create_layout(block_size=16, windows=(None,), block_size_factors=(), state_pages=()):
    """`windows` has one entry for each attention group, and `state_pages` for each recurrent one."""
    block_bytes = block_size * PAGE_FORMAT.bytes_per_token
    specs = [RecurrentStateSpec(count * block_bytes) for count in state_pages]
    specs += map(create_spec, windows, itertools.chain(block_size_factors, itertools.repeat(1)), strict=False)
    indices = [LayerCacheIndex(index, 0) for index in range(len(specs))]
    return KVCacheLayout(tuple(specs), tuple(indices), block_size, block_bytes)


def create_scheduler(
    num_blocks=1000,
    max_num_seqs=8,
    max_num_batched_tokens=100,
    prefill_budget=10**6,
    layout=None,
    enable_prefix_caching=True,
    **limits,
):
    kv_cache = KVCacheManager(
        layout or create_layout(),
        num_blocks,
        max_num_batched_tokens,
        enable_prefix_caching=enable_prefix_caching,
    )
    return Scheduler(
        kv_cache, SchedulerLimits(max_num_seqs, max_num_batched_tokens, **limits), lambda *_: prefill_budget
    )


def add_sequence(scheduler, token_ids, params=None, **fields):
    sequence = Sequence(
        next(_sequence_ids), params or TokenParams(max_tokens=1000), list(token_ids), **fields
    )
    scheduler.add_sequence(sequence)
    return sequence


def run_step(scheduler):
    """Returns how many tokens each sequence computed."""
    token_counts = {}
    for scheduled in scheduler.schedule().sequences:
        sequence = scheduler.sequences[scheduled.sequence_id]
        token_counts[sequence] = scheduled.end - scheduled.start
        if scheduled.do_sample:
            sequence.append_token(7)
    return token_counts
