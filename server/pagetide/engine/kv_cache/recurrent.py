"""Recurrent states, and their snapshots in the prefix cache.

A sequence owns one live state, which each step overwrites. A snapshot is a read-only state at a block
boundary, stored by the step that passes that position. A prefix cache hit must end at one.
"""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

from pagetide.engine.kv_cache.group import CacheContext
from pagetide.engine.sequence import Sequence
from pagetide.protocol.executor import LIVE_STATE_INDEX, BlockTableUpdate, StateAccess
from pagetide.protocol.kv_cache import NUM_STATE_INDICES

# A chat template may render this many of a prompt's last tokens differently in the next turn.
PROMPT_TAIL_TOKENS = 8
# Closer snapshots would cost the host more than this many block ids for each block of tokens.
_MAX_PAGES_PER_BLOCK = 32
# A long prompt's periodic snapshots take one block for this many blocks of tokens.
_BLOCKS_PER_PERIODIC_PAGE = 4

_SNAPSHOT_INDICES = frozenset(range(NUM_STATE_INDICES)) - {LIVE_STATE_INDEX}


class RecurrentGroup:
    """All the layout's recurrent groups, which load and store together. A state lists its blocks by group."""

    releases_blocks = True

    def __init__(self, context: CacheContext, group_indices: list[int]) -> None:
        self.context = context
        column_counts = context.layout.count_columns(0)
        self._page_counts = {index: column_counts[index] for index in group_indices}
        self._key_suffixes = [
            index.to_bytes(2) + page.to_bytes(4)
            for index, count in self._page_counts.items()
            for page in range(count)
        ]
        self.num_pages = len(self._key_suffixes)
        self.min_interval = context.hit_alignment * max(1, self.num_pages // _MAX_PAGES_PER_BLOCK)
        self.prompt_interval = context.hit_alignment * self.num_pages * _BLOCKS_PER_PERIODIC_PAGE

    def find_hit(self, hashes: list[bytes], max_tokens: int) -> tuple[int, "StateTable"]:
        for position in range(max_tokens, 0, -self.context.hit_alignment):
            if block_ids := self.find_snapshot(hashes, position):
                return position, StateTable(self, _Snapshot(position, block_ids), max_tokens)
        return 0, StateTable(self, None, max_tokens)

    def get_cached_length(self, sequence: Sequence) -> int:
        return self.context.align_position(max(0, sequence.num_prompt_tokens - PROMPT_TAIL_TOKENS))

    def list_keys(self, hashes: list[bytes], num_tokens: int) -> list[bytes]:
        if not num_tokens:
            return []
        block_hash = self._get_hash(hashes, num_tokens)
        return [block_hash + suffix for suffix in self._key_suffixes]

    def evict_hashes(self, hashes: list[bytes]) -> None:
        alignment = self.context.hit_alignment
        for position in range(alignment, len(hashes) * self.context.layout.block_size + 1, alignment):
            if self._has_first_page(hashes, position):
                self.context.pool.evict_keys(self.list_keys(hashes, position))

    def find_snapshot(self, hashes: list[bytes], position: int) -> list[int]:
        """Empty unless every page is cached."""
        if not self._has_first_page(hashes, position):
            return []
        block_ids = self.context.pool.find_cached_blocks(self.list_keys(hashes, position))
        return block_ids if len(block_ids) == self.num_pages else []

    def list_updates(self, table_row: int, state_index: int, block_ids: list[int]) -> list[BlockTableUpdate]:
        updates, offset = [], 0
        for group_index, count in self._page_counts.items():
            pages = block_ids[offset : offset + count]
            updates.append(BlockTableUpdate(group_index, table_row, state_index * count, pages))
            offset += count
        return updates

    def _has_first_page(self, hashes: list[bytes], position: int) -> bool:
        """The pool evicts it last."""
        return self.context.pool.is_cached(self._get_hash(hashes, position) + self._key_suffixes[0])

    def _get_hash(self, hashes: list[bytes], position: int) -> bytes:
        return hashes[position // self.context.layout.block_size - 1]


@dataclass(slots=True)
class _Snapshot:
    position: int  # the tokens that it includes
    block_ids: list[int]
    needs_caching: bool = False


class StateTable:
    def __init__(self, group: RecurrentGroup, hit: _Snapshot | None, attention_hit: int) -> None:
        """`attention_hit` is how far the other groups could have hit."""
        self._group, self._context, self._attention_hit = group, group.context, attention_hit
        self._live_block_ids: list[int] = []
        self._snapshots = {min(_SNAPSHOT_INDICES): hit} if hit else {}  # the referenced ones, by state index
        # The state to continue from, and the tokens that it includes.
        self._load_index = next(iter(self._snapshots), None)
        self._position = hit.position if hit else 0
        self._is_mapped = False
        self._planned_positions: set[int] = set()  # of snapshots in the prompt
        self._rolling_position = 0  # of the one snapshot in the output

    @property
    def block_ids(self) -> list[int]:
        return self._live_block_ids + [b for each in self._snapshots.values() for b in each.block_ids]

    def count_admission_blocks(self, sequence: Sequence) -> int:
        """With no hit, there must also be capacity for a snapshot, or a full cache would never store one."""
        return self._group.num_pages * (1 if self._snapshots else 2)

    def admit_sequence(self, sequence: Sequence) -> None:
        group, prompt_position = self._group, self._group.get_cached_length(sequence)
        self._live_block_ids = self._context.pool.allocate_blocks(group.num_pages)
        if self._position > sequence.num_prompt_tokens:
            self._rolling_position = self._position
        if self._context.enable_prefix_caching:
            self._planned_positions = {prompt_position, *range(0, prompt_position, group.prompt_interval)}
            # Where two prompts have diverged, such as after a system prompt, a third is likely to.
            self._plan_snapshot(self._position, min(self._attention_hit, prompt_position))

    def get_allocation_end(self, sequence: Sequence) -> int:
        return 0

    def count_missing_blocks(self, end: int) -> int:
        return 0

    def allocate_blocks(self, end: int) -> int:
        return sys.maxsize

    def map_tokens(
        self, sequence: Sequence, start: int, end: int, updates: list[BlockTableUpdate], is_draft: bool
    ) -> StateAccess | None:
        load_index, is_repeated = self._load_index, start < self._position
        if is_draft:
            return StateAccess(load_index)
        assert sequence.table_row is not None
        if not self._is_mapped:
            self._is_mapped = True
            updates += self._group.list_updates(sequence.table_row, LIVE_STATE_INDEX, self._live_block_ids)
            for index, hit in self._snapshots.items():
                updates += self._group.list_updates(sequence.table_row, index, hit.block_ids)
        stores = self._allocate_snapshots(sequence, end, updates)
        # A token has one store. After a snapshot at `end`, the next step loads it as it would a hit.
        self._load_index, self._position = stores.setdefault(end, LIVE_STATE_INDEX), end
        if load_index == self._load_index == LIVE_STATE_INDEX and len(stores) == 1 and not is_repeated:
            return None
        return StateAccess(load_index, is_repeated, tuple(stores.items()))

    def cache_blocks(self, hashes: list[bytes], num_tokens: int) -> None:
        """A snapshot waits for `release_blocks`, since a step may load states before it stores any."""

    def release_blocks(self, sequence: Sequence) -> None:
        if not self._snapshots:
            return
        self._cache_snapshots(sequence)
        for index in self._snapshots.keys() - {self._load_index}:
            self._context.pool.free_blocks(self._snapshots.pop(index).block_ids)

    def request_prefix(self, follower: Sequence, start: int, end: int) -> bool:
        self._plan_snapshot(start, min(end, self._group.get_cached_length(follower)))
        return any(max(start, self._position) < position <= end for position in self._planned_positions)

    def discard_blocks(self) -> None:
        for snapshot in self._snapshots.values():
            snapshot.needs_caching = False

    def close(self, sequence: Sequence) -> Iterable[tuple[int, int]]:
        self._cache_snapshots(sequence)
        snapshots = [_Snapshot(self._position, self._live_block_ids), *self._snapshots.values()]
        if self._context.enable_prefix_caching:
            # The snapshots for the next turn become as recently used as the keys and values that they need.
            hashes = self._context.get_block_hashes(sequence)
            for position in {self._group.get_cached_length(sequence), self._rolling_position} - {0}:
                snapshots.append(_Snapshot(position, self._group.find_snapshot(hashes, position)))
                self._context.pool.increment_ref_counts(snapshots[-1].block_ids)
        return [(each.position, block_id) for each in snapshots for block_id in each.block_ids]

    def _plan_snapshot(self, hit_position: int, position: int) -> None:
        """Unless it would add little to a hit at `hit_position`, or at a snapshot that is still to come."""
        earlier = (each for each in self._planned_positions if self._position < each <= position)
        if position - max(hit_position, max(earlier, default=0)) >= self._group.min_interval:
            self._planned_positions.add(position)

    def _allocate_snapshots(
        self, sequence: Sequence, end: int, updates: list[BlockTableUpdate]
    ) -> dict[int, int]:
        """Returns the state index for each position up to `end` that gets a snapshot. None preempts."""
        group, context = self._group, self._context
        if context.align_position(end) <= self._position or not context.enable_prefix_caching:
            return {}
        assert sequence.table_row is not None
        positions = self._planned_positions
        rolling_position = sequence.num_tokens - sequence.num_tokens % group.min_interval
        if rolling_position > sequence.num_prompt_tokens:
            positions = positions | {rolling_position}
        stores = {}
        latest_first = sorted((each for each in positions if self._position < each <= end), reverse=True)
        for position, index in zip(latest_first, _SNAPSHOT_INDICES - self._snapshots.keys(), strict=False):
            if context.num_spare_blocks >= group.num_pages:
                block_ids = context.pool.allocate_blocks(group.num_pages)
                self._snapshots[index] = _Snapshot(position, block_ids, needs_caching=True)
                updates += group.list_updates(sequence.table_row, index, block_ids)
                stores[position] = index
        return stores

    def _cache_snapshots(self, sequence: Sequence) -> None:
        pool = self._context.pool
        for snapshot in self._snapshots.values():
            # A sequence that failed may lack the token that its last step computed.
            if snapshot.needs_caching and snapshot.position <= len(sequence.token_ids):
                snapshot.needs_caching, hashes = False, self._context.get_block_hashes(sequence)
                keys = self._group.list_keys(hashes, snapshot.position)
                for block_id, key in zip(snapshot.block_ids, keys, strict=True):
                    pool.cache_block(block_id, key)
                if snapshot.position > sequence.num_prompt_tokens:
                    # Or a long output would displace the rest of the prefix cache.
                    pool.evict_keys(self._group.list_keys(hashes, self._rolling_position))
                    self._rolling_position = snapshot.position
