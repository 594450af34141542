"""Allocates blocks to sequences from one pool, with one block table for each group of layers."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from pagetide.engine.kv_cache.attention import AttentionGroup
from pagetide.engine.kv_cache.block_pool import BlockPool
from pagetide.engine.kv_cache.group import BlockTable, CacheContext, CacheGroup
from pagetide.engine.kv_cache.recurrent import RecurrentGroup
from pagetide.engine.sequence import Sequence
from pagetide.protocol.executor import BlockTableUpdate, StateAccess
from pagetide.protocol.kv_cache import AttentionSpec, KVCacheLayout


class CachedPrefix(NamedTuple):
    num_tokens: int
    tables: list[BlockTable]


@dataclass(slots=True)
class _Allocation:
    tables: list[BlockTable]
    num_cached_hashes: int  # leading block hashes that were offered to the prefix cache
    num_slots: int = 0  # leading positions that every table has reached


class KVCacheManager:
    def __init__(
        self,
        layout: KVCacheLayout,
        num_blocks: int,
        max_chunk_tokens: int,
        *,
        enable_prefix_caching: bool = True,
    ) -> None:
        self.block_size = layout.block_size
        self.enable_prefix_caching = enable_prefix_caching
        self.pool = BlockPool(num_blocks)
        # A KV producer must cache exactly `list_prefix_keys`, which a longer hit would skip.
        self.is_kv_producer = False
        specs = {i: spec for i, spec in enumerate(layout.group_specs) if isinstance(spec, AttentionSpec)}
        alignment = math.lcm(self.block_size, *(s.get_block_size(layout.block_bytes) for s in specs.values()))
        self._context = CacheContext(layout, self.pool, alignment, max_chunk_tokens, enable_prefix_caching)
        # Full attention comes first: it bounds a hit with the fewest lookups, and keeps its first block.
        self._groups: list[CacheGroup] = [AttentionGroup(self._context, *item) for item in specs.items()]
        self._groups.sort(key=lambda group: group.releases_blocks)
        if recurrent_indices := [index for index in range(len(layout.group_specs)) if index not in specs]:
            self._groups.append(RecurrentGroup(self._context, recurrent_indices))
        # A state cannot drop rejected draft tokens, so it stores none, and accepted ones are computed again.
        self.keeps_draft_tokens = not recurrent_indices
        self._blocks_per_column = len(specs)
        self._releasing_indices = [index for index, group in enumerate(self._groups) if group.releases_blocks]
        self._allocations: dict[Sequence, _Allocation] = {}

    @property
    def usage(self) -> float:
        return 1 - self.pool.num_free_blocks / self.pool.num_blocks

    @property
    def num_spare_blocks(self) -> int:
        """Free blocks that running sequences would not soon preempt for."""
        return self._context.num_spare_blocks

    def get_block_tables(self, sequence: Sequence) -> list[BlockTable]:
        return self._allocations[sequence].tables

    def get_first_block_id(self, sequence: Sequence) -> int:
        """Equal for sequences that share a prefix."""
        return self._allocations[sequence].tables[0].block_ids[0]

    def list_prefix_keys(self, sequence: Sequence) -> list[bytes]:
        """The pool's keys for the hit that computing the sequence's prompt leaves for the same prompt."""
        num_tokens = min(self._count_reusable_tokens(sequence), self._get_cached_length(sequence))
        hashes = self._context.get_block_hashes(sequence)
        return [key for group in self._groups for key in group.list_keys(hashes, num_tokens)]

    def find_cached_prefix(self, sequence: Sequence) -> CachedPrefix:
        """The longest prefix after which every group can continue."""
        num_tokens = self._count_reusable_tokens(sequence)
        hashes = self._context.get_block_hashes(sequence) if num_tokens else []
        tables: dict[int, BlockTable] = {}  # of the groups that hit `num_tokens`
        groups = itertools.cycle(enumerate(self._groups))
        while len(tables) < len(self._groups):
            index, group = next(groups)
            num_hit_tokens, table = group.find_hit(hashes, num_tokens)
            if num_hit_tokens < num_tokens:
                num_tokens, tables = num_hit_tokens, {}
            tables[index] = table
        return CachedPrefix(num_tokens, [tables[index] for index in range(len(tables))])

    def request_prefix(self, sequence: Sequence, num_hit_tokens: int, others: list[Sequence]) -> bool:
        """Have one of `others` cache a prefix that it shares. Returns whether that will lengthen the hit."""
        alignment, max_end = self._context.hit_alignment, self._count_reusable_tokens(sequence)
        if max_end <= num_hit_tokens:
            return False
        hashes = self._context.get_block_hashes(sequence)
        next_index = (num_hit_tokens + alignment) // self.block_size - 1
        next_hash = [hashes[next_index]]
        for other in others:
            if other.block_hashes[next_index : next_index + 1] != next_hash:
                continue
            end = min(max_end, self._context.align_position(self._count_shared_tokens(sequence, other)))
            if other.num_computed_tokens < end and all(
                table.request_prefix(sequence, num_hit_tokens, end) for table in self.get_block_tables(other)
            ):
                return True
        return False

    def can_admit(self, sequence: Sequence, prefix: CachedPrefix) -> bool:
        """Whether the most blocks that the sequence's prefill holds at once are spare."""
        num_blocks = sum(
            table.count_admission_blocks(sequence) + self.pool.count_unreferenced(table.block_ids)
            for table in prefix.tables
        )
        return num_blocks <= self.num_spare_blocks

    def admit_sequence(self, sequence: Sequence, prefix: CachedPrefix) -> None:
        """Call after `can_admit`, with `sequence.num_computed_tokens` at the end of `prefix`."""
        for table in prefix.tables:
            self.pool.increment_ref_counts(table.block_ids)
        for table in prefix.tables:  # only now, since an allocation could evict another table's hit
            table.admit_sequence(sequence)
        self._allocations[sequence] = _Allocation(prefix.tables, prefix.num_tokens // self.block_size)
        self._context.num_headroom_blocks += self._blocks_per_column
        if self.enable_prefix_caching:  # for `request_prefix`, even if the sequence could not hit
            self._context.get_block_hashes(sequence)
        self.allocate_slots(sequence)

    def release_blocks(self, sequences: Iterable[Sequence]) -> None:
        """Call between steps. Frees the blocks that only earlier steps needed, and caches their snapshots."""
        if not self._releasing_indices:
            return
        for sequence in sequences:
            tables = self._allocations[sequence].tables
            for index in self._releasing_indices:
                tables[index].release_blocks(sequence)

    def allocate_slots(self, sequence: Sequence) -> bool:
        """Allocate the blocks of the sequence's next chunk. Returns False if too few are free."""
        allocation = self._allocations[sequence]
        if sequence.num_tokens <= allocation.num_slots:
            return True
        ends = [table.get_allocation_end(sequence) for table in allocation.tables]
        return self._extend_tables(allocation, ends, self.pool.num_free_blocks)

    def reserve_draft_slots(self, sequence: Sequence, num_draft_tokens: int) -> int:
        """Allocate spare blocks for up to `num_draft_tokens` past the computed ones. Returns how many fit."""
        allocation, start = self._allocations[sequence], sequence.num_computed_tokens
        end, num_spare = start + num_draft_tokens, max(0, self.num_spare_blocks)
        while end > allocation.num_slots:
            if not self._extend_tables(allocation, [end] * len(allocation.tables), num_spare):
                end = (end - 1) // self.block_size * self.block_size
        return end - start

    def map_tokens(
        self,
        sequence: Sequence,
        start: int,
        end: int,
        updates: list[BlockTableUpdate],
        *,
        is_draft: bool = False,
    ) -> StateAccess | None:
        """The next step computes positions [start, end). Append the table entries that it needs."""
        state_access = None
        for table in self._allocations[sequence].tables:
            state_access = table.map_tokens(sequence, start, end, updates, is_draft) or state_access
        return state_access

    def cache_full_blocks(self, sequence: Sequence) -> None:
        allocation = self._allocations[sequence]
        num_hashes = min(sequence.num_computed_tokens, len(sequence.token_ids)) // self.block_size
        if not self.enable_prefix_caching or num_hashes <= allocation.num_cached_hashes:
            return
        hashes = self._context.get_block_hashes(sequence)
        for table in allocation.tables:
            table.cache_blocks(hashes, num_hashes * self.block_size)
        allocation.num_cached_hashes = num_hashes

    def evict_sequence(self, sequence: Sequence) -> None:
        """Remove all of a sequence's blocks from the prefix cache."""
        for group in self._groups:
            group.evict_hashes(self._context.get_block_hashes(sequence))
        if allocation := self._allocations.get(sequence):
            for table in allocation.tables:
                table.discard_blocks()

    def free_sequence(self, sequence: Sequence) -> None:
        """Every step that maps its tokens must have been launched."""
        tables = self._allocations.pop(sequence).tables
        self._context.num_headroom_blocks -= self._blocks_per_column
        # By position, so that eviction shortens the prefix in all groups together.
        entries = sorted((entry for table in tables for entry in table.close(sequence)), key=itemgetter(0))
        self.pool.free_blocks([block_id for _, block_id in entries])

    def _count_reusable_tokens(self, sequence: Sequence) -> int:
        if not self.enable_prefix_caching or sequence.needs_prompt_logits:
            return 0
        if self.is_kv_producer:
            return self._get_cached_length(sequence)
        # The last token is always computed, for its logits.
        return self._context.align_position(min(sequence.num_tokens - 1, len(sequence.token_ids)))

    def _get_cached_length(self, sequence: Sequence) -> int:
        return min(group.get_cached_length(sequence) for group in self._groups)

    def _count_shared_tokens(self, sequence: Sequence, other: Sequence) -> int:
        """Hashes are chained, so all after the first difference differ too."""
        hashes, other_hashes = sequence.block_hashes, other.block_hashes
        indices = range(min(len(hashes), len(other_hashes)))
        return self.block_size * bisect_left(indices, True, key=lambda i: hashes[i] != other_hashes[i])

    def _extend_tables(self, allocation: _Allocation, ends: list[int], max_blocks: int) -> bool:
        pairs = list(zip(allocation.tables, ends, strict=True))
        if sum(table.count_missing_blocks(end) for table, end in pairs) > max_blocks:
            return False
        allocation.num_slots = min(table.allocate_blocks(end) for table, end in pairs)
        return True
