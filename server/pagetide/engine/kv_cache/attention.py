"""The blocks of full and sliding-window attention. Column c holds positions [c, c + 1) * block_size."""

from collections.abc import Iterable

from pagetide.engine.kv_cache.group import CacheContext
from pagetide.engine.sequence import Sequence
from pagetide.protocol.executor import BlockTableUpdate
from pagetide.protocol.kv_cache import AttentionSpec, SlidingWindowSpec


class AttentionGroup:
    def __init__(self, context: CacheContext, group_index: int, spec: AttentionSpec) -> None:
        self.context, self.group_index, self.spec = context, group_index, spec
        self.block_size = spec.get_block_size(context.layout.block_bytes)
        self.releases_blocks = isinstance(spec, SlidingWindowSpec)
        self._hashes_per_block = self.block_size // context.layout.block_size
        # Each group caches its own block for the same tokens.
        self._key_suffix = group_index.to_bytes(2) if group_index else b""

    def find_hit(self, hashes: list[bytes], max_tokens: int) -> tuple[int, "AttentionTable"]:
        """Looks up each key at most once."""
        num_tokens, run_column = max_tokens, max_tokens // self.block_size
        run: list[int] = []  # the cached blocks from `run_column` to `num_tokens`
        while (first_column := self.count_skipped_columns(num_tokens)) < run_column:
            found = self.context.pool.find_cached_blocks(self.iterate_keys(hashes, first_column, run_column))
            if first_column + len(found) == run_column:
                run = found + run
            else:  # a miss also rules out every longer prefix, whose window would include it
                num_tokens = self.context.align_position((first_column + len(found)) * self.block_size)
                first_column = min(first_column, num_tokens // self.block_size)
                run = found[: num_tokens // self.block_size - first_column]
            run_column = first_column
        return num_tokens, AttentionTable(self, run_column, run)

    def get_cached_length(self, sequence: Sequence) -> int:
        return self.context.align_position(sequence.num_prompt_tokens - 1)

    def list_keys(self, hashes: list[bytes], num_tokens: int) -> list[bytes]:
        first_column = self.count_skipped_columns(num_tokens)
        return list(self.iterate_keys(hashes, first_column, num_tokens // self.block_size))

    def evict_hashes(self, hashes: list[bytes]) -> None:
        self.context.pool.evict_keys(self.iterate_keys(hashes, 0, len(hashes)))

    def iterate_keys(self, hashes: list[bytes], first_column: int, end_column: int) -> Iterable[bytes]:
        stride, suffix = self._hashes_per_block, self._key_suffix
        block_hashes = hashes[(first_column + 1) * stride - 1 : end_column * stride : stride]
        return (each + suffix for each in block_hashes) if suffix else block_hashes

    def count_columns(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def count_skipped_columns(self, position: int) -> int:
        return self.spec.count_skipped_tokens(position) // self.block_size


class AttentionTable:
    __slots__ = ("_cached_end_column", "_first_column", "_group", "_mapped_end", "block_ids")

    def __init__(self, group: AttentionGroup, first_column: int, block_ids: list[int]) -> None:
        self._group, self.block_ids = group, block_ids
        self._first_column = first_column  # a sliding window has freed the blocks before it
        self._cached_end_column = self._end_column
        self._mapped_end = first_column * group.block_size  # the worker has the entries before this position

    @property
    def _end_column(self) -> int:
        return self._first_column + len(self.block_ids)

    def count_admission_blocks(self, sequence: Sequence) -> int:
        group, context = self._group, self._group.context
        peak = group.spec.count_peak_blocks(
            sequence.num_tokens, context.max_chunk_tokens, context.layout.block_bytes
        )
        return min(peak - len(self.block_ids), self.count_missing_blocks(sequence.num_tokens))

    def admit_sequence(self, sequence: Sequence) -> None:
        pass

    def get_allocation_end(self, sequence: Sequence) -> int:
        """Full attention reserves the whole prompt at once. A window allocates one chunk at a time."""
        if not self._group.releases_blocks:
            return sequence.num_tokens
        return min(sequence.num_tokens, sequence.num_computed_tokens + self._group.context.max_chunk_tokens)

    def count_missing_blocks(self, end: int) -> int:
        return max(0, self._group.count_columns(end) - self._end_column)

    def allocate_blocks(self, end: int) -> int:
        self.block_ids += self._group.context.pool.allocate_blocks(self.count_missing_blocks(end))
        return self._end_column * self._group.block_size

    def map_tokens(
        self, sequence: Sequence, start: int, end: int, updates: list[BlockTableUpdate], is_draft: bool
    ) -> None:
        if end <= self._mapped_end:
            return
        assert sequence.table_row is not None
        group = self._group
        column, end_column = self._mapped_end // group.block_size, group.count_columns(end)
        block_ids = self.block_ids[column - self._first_column : end_column - self._first_column]
        updates.append(BlockTableUpdate(group.group_index, sequence.table_row, column, block_ids))
        self._mapped_end = end_column * group.block_size

    def cache_blocks(self, hashes: list[bytes], num_tokens: int) -> None:
        """A layer writes the keys and values of a step's tokens before it reads any."""
        group = self._group
        first_column = max(self._cached_end_column, self._first_column)
        self._cached_end_column = num_tokens // group.block_size
        keys = group.iterate_keys(hashes, first_column, self._cached_end_column)
        for index, key in enumerate(keys, first_column - self._first_column):
            group.context.pool.cache_block(self.block_ids[index], key)

    def release_blocks(self, sequence: Sequence) -> None:
        first_column = self._group.count_skipped_columns(sequence.num_computed_tokens)
        if (count := first_column - self._first_column) > 0:
            self._group.context.pool.free_blocks(self.block_ids[:count])
            del self.block_ids[:count]
            self._first_column = first_column

    def request_prefix(self, follower: Sequence, start: int, end: int) -> bool:
        return True

    def discard_blocks(self) -> None:
        pass

    def close(self, sequence: Sequence) -> Iterable[tuple[int, int]]:
        block_size = self._group.block_size
        positions = range(self._first_column * block_size, self._end_column * block_size, block_size)
        return zip(positions, self.block_ids, strict=True)
