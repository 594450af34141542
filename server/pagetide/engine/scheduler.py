"""Continuous batching: decides which tokens each step computes.

A sequence has tokens and a count of computed tokens, and a step spends a token budget on the difference.
Prefill, decode, chunked prefill, prefix cache hits and preemption all follow from that one rule.
"""

import itertools
import time
from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from pagetide.engine.kv_cache.manager import CachedPrefix, KVCacheManager
from pagetide.engine.sequence import Sequence
from pagetide.protocol.executor import SchedulerOutput

# How many waiting sequences a step may skip to find one that can start now.
MAX_QUEUE_LOOKAHEAD = 32

_get_queue_order = attrgetter("queue_order")

# Given the decoding sequences and the next prefill, returns how many prompt tokens may join the step.
type PrefillBudget = Callable[[list[Sequence], Sequence], int]


@dataclass(frozen=True)
class SchedulerLimits:
    max_num_seqs: int
    max_num_batched_tokens: int
    max_num_partial_prefills: int = 4
    enable_chunked_prefill: bool = True


class Scheduler:
    def __init__(
        self, kv_cache: KVCacheManager, limits: SchedulerLimits, get_prefill_budget: PrefillBudget
    ) -> None:
        self.kv_cache = kv_cache
        self.limits = limits
        self._get_prefill_budget = get_prefill_budget
        self.sequences: dict[int, Sequence] = {}  # the unfinished ones, by id
        self.waiting: list[Sequence] = []  # both sorted by `queue_order`
        self.running: list[Sequence] = []
        self._free_table_rows = list(reversed(range(limits.max_num_seqs)))
        self._arrival_counter = itertools.count()
        self.num_waiting_tokens = 0
        self.num_preemptions = 0
        self.prefix_cache_queries = 0
        self.prefix_cache_hits = 0

    def add_sequence(self, sequence: Sequence) -> None:
        self.sequences[sequence.id] = sequence
        sequence.queue_order = (sequence.priority, next(self._arrival_counter))
        self._enqueue(sequence)

    def finish_sequence(self, sequence: Sequence) -> None:
        del self.sequences[sequence.id]
        if sequence.table_row is None:
            self._dequeue(sequence)
        else:
            self._stop_running(sequence)

    def schedule(self) -> SchedulerOutput:
        self._allocate_running()
        self._preempt_for_priority()
        decode_counts, prefills = self._classify_running()
        # Sequences that share their first block are made adjacent, so that kernels read the prefix once.
        decodes = sorted(decode_counts, key=self.kv_cache.get_first_block_id)
        token_counts = {sequence: decode_counts[sequence] for sequence in decodes}
        if prefills or (self.waiting and self._free_table_rows):
            budget = self.limits.max_num_batched_tokens - sum(token_counts.values())
            if decodes and self.limits.enable_chunked_prefill:
                budget = min(budget, self._get_prefill_budget(decodes, (prefills or self.waiting)[0]))
            self._admit_waiting(prefills, budget)
            token_counts |= _divide_budget(budget, prefills)
        output = SchedulerOutput()
        for sequence, count in token_counts.items():
            if count:
                self._schedule_tokens(output, sequence, count)
        return output

    def count_draft_budget(self, output: SchedulerOutput) -> int:
        """How many draft tokens fit in this step, and in the next if it computes them again."""
        num_tokens = sum(scheduled.end - scheduled.start for scheduled in output.sequences)
        return self.limits.max_num_batched_tokens - max(num_tokens, len(self.running))

    def add_drafts(self, output: SchedulerOutput, drafts: dict[Sequence, list[int]]) -> None:
        """Extend the scheduled sequences with draft tokens, for which the KV cache has reserved slots."""
        for index, scheduled in enumerate(output.sequences):
            sequence = self.sequences[scheduled.sequence_id]
            if draft := _truncate_at_stop(drafts.get(sequence, []), sequence.params.stop_token_ids):
                start, end = scheduled.end, scheduled.end + len(draft)
                token_ids = [*scheduled.token_ids, *draft]
                output.sequences[index] = scheduled._replace(
                    end=end, token_ids=token_ids, draft_token_ids=draft
                )
                self.kv_cache.map_tokens(sequence, start, end, output.block_table_updates, is_draft=True)

    def accept_draft_tokens(self, sequence: Sequence, token_ids: list[int]) -> None:
        """Only now do verified draft tokens count as the sequence's, and reach the prefix cache."""
        sequence.token_ids += token_ids
        sequence.accepted_end = len(sequence.token_ids)
        if self.kv_cache.keeps_draft_tokens:
            sequence.num_computed_tokens += len(token_ids)
            self.kv_cache.cache_full_blocks(sequence)

    def _classify_running(self) -> tuple[dict[Sequence, int], list[Sequence]]:
        """The token count of each decode that can run, and the prefills."""
        decode_counts, prefills = {}, []
        for sequence in self.running:
            count = sequence.num_uncomputed_tokens
            if count > 1 and sequence.num_tokens > sequence.accepted_end + 1:
                prefills.append(sequence)
            elif count and not sequence.is_blocked:
                decode_counts[sequence] = count
        return decode_counts, prefills

    def _allocate_running(self) -> None:
        self.kv_cache.release_blocks(self.running)
        for sequence in self.running:
            while sequence.table_row is not None and not self.kv_cache.allocate_slots(sequence):
                self._preempt(self.running[-1])

    def _preempt_for_priority(self) -> None:
        while self.waiting and self.running and self.waiting[0].priority < self.running[-1].priority:
            if self._can_admit(self.waiting[0], self.kv_cache.find_cached_prefix(self.waiting[0])):
                return
            self._preempt(self.running[-1])

    def _admit_waiting(self, prefills: list[Sequence], budget: int) -> None:
        """Admit waiting sequences while this step has tokens for them, and add them to `prefills`."""
        remaining = budget - sum(sequence.num_uncomputed_tokens for sequence in prefills)
        index = 0
        while index < min(len(self.waiting), MAX_QUEUE_LOOKAHEAD) and self._free_table_rows:
            sequence = self.waiting[index]
            prefix = self.kv_cache.find_cached_prefix(sequence)
            num_new_tokens = sequence.num_tokens - prefix.num_tokens
            if sequence.num_pending_tokens or not self._can_admit(sequence, prefix):
                return
            if not self.limits.enable_chunked_prefill and num_new_tokens > remaining:
                return
            has_budget = remaining > 0 or self._can_run_concurrently(
                sequence, num_new_tokens, prefills, budget
            )
            if not self._request_prefix(sequence, prefix, prefills) and has_budget:
                self._start_running(sequence, prefix)
                insort(prefills, sequence, key=_get_queue_order)
                remaining -= num_new_tokens
            else:
                index += 1

    def _can_admit(self, sequence: Sequence, prefix: CachedPrefix) -> bool:
        return bool(self._free_table_rows) and self.kv_cache.can_admit(sequence, prefix)

    def _can_run_concurrently(
        self, sequence: Sequence, num_new_tokens: int, prefills: list[Sequence], budget: int
    ) -> bool:
        """A far shorter or higher-priority prompt need not wait for the long prefills in progress."""
        long_prompt_threshold = 2 * max(num_new_tokens, budget)
        return len(prefills) < self.limits.max_num_partial_prefills and all(
            sequence.priority < other.priority
            or (sequence.priority == other.priority and other.num_uncomputed_tokens > long_prompt_threshold)
            for other in prefills
        )

    def _request_prefix(self, sequence: Sequence, prefix: CachedPrefix, prefills: list[Sequence]) -> bool:
        """Whether to wait for a prefill, so that a burst of requests computes a shared prefix once."""
        others = [other for other in prefills if other.priority <= sequence.priority]
        return self.kv_cache.request_prefix(sequence, prefix.num_tokens, others)

    def _start_running(self, sequence: Sequence, prefix: CachedPrefix) -> None:
        self._dequeue(sequence)
        insort(self.running, sequence, key=_get_queue_order)
        sequence.table_row = self._free_table_rows.pop()
        sequence.num_computed_tokens = prefix.num_tokens
        sequence.is_new = True
        self.kv_cache.admit_sequence(sequence, prefix)
        if sequence.admission_time is None:
            sequence.admission_time = time.monotonic()
            sequence.num_cached_tokens = max(0, prefix.num_tokens - sequence.num_external_tokens)
            self.prefix_cache_queries += len(sequence.token_ids) * self.kv_cache.enable_prefix_caching
            self.prefix_cache_hits += sequence.num_cached_tokens

    def _schedule_tokens(self, output: SchedulerOutput, sequence: Sequence, count: int) -> None:
        start, end = sequence.num_computed_tokens, sequence.num_computed_tokens + count
        do_sample = end == sequence.num_tokens
        state_access = self.kv_cache.map_tokens(sequence, start, end, output.block_table_updates)
        output.sequences.append(sequence.describe_chunk(start, end, state_access, do_sample=do_sample))
        sequence.num_computed_tokens = end
        sequence.num_pending_tokens += do_sample
        sequence.is_new = False
        self.kv_cache.cache_full_blocks(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self._stop_running(sequence)
        self._enqueue(sequence)
        self.num_preemptions += 1

    def _stop_running(self, sequence: Sequence) -> None:
        assert sequence.table_row is not None
        self.running.remove(sequence)
        self.kv_cache.free_sequence(sequence)
        self._free_table_rows.append(sequence.table_row)
        sequence.table_row, sequence.num_computed_tokens, sequence.accepted_end = None, 0, 0

    def _enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_get_queue_order)
        self.num_waiting_tokens += sequence.num_prompt_tokens

    def _dequeue(self, sequence: Sequence) -> None:
        del self.waiting[bisect_left(self.waiting, sequence.queue_order, key=_get_queue_order)]
        self.num_waiting_tokens -= sequence.num_prompt_tokens


def _truncate_at_stop(draft: list[int], stop_token_ids: frozenset[int]) -> tuple[int, ...]:
    """A stop token is never computed."""
    return tuple(itertools.takewhile(lambda token_id: token_id not in stop_token_ids, draft))


def _divide_budget(budget: int, prefills: list[Sequence]) -> dict[Sequence, int]:
    """Half goes to the first prefill, so that it never starves, and the rest to the shortest first."""
    if not prefills:
        return {}
    token_counts = dict.fromkeys(prefills, 0)
    token_counts[prefills[0]] = min(prefills[0].num_uncomputed_tokens, (budget + 1) // 2)
    budget -= token_counts[prefills[0]]
    for sequence in sorted(prefills, key=attrgetter("priority", "num_uncomputed_tokens")):
        extra = min(sequence.num_uncomputed_tokens - token_counts[sequence], budget)
        token_counts[sequence] += extra
        budget -= extra
    return token_counts
