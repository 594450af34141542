"""The interface between the KV cache manager and each kind of cache."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from pagetide.engine.kv_cache.block_hash import extend_block_hashes
from pagetide.engine.kv_cache.block_pool import BlockPool
from pagetide.engine.sequence import Sequence
from pagetide.protocol.executor import BlockTableUpdate, StateAccess
from pagetide.protocol.kv_cache import KVCacheLayout


@dataclass(slots=True)
class CacheContext:
    """What all groups share."""

    layout: KVCacheLayout
    pool: BlockPool
    hit_alignment: int  # a prefix cache hit ends at a multiple of this, a block boundary in every group
    max_chunk_tokens: int
    enable_prefix_caching: bool
    num_headroom_blocks: int = 0  # one more column for each running sequence, which would soon preempt for it

    @property
    def num_spare_blocks(self) -> int:
        return self.pool.num_free_blocks - self.num_headroom_blocks

    def get_block_hashes(self, sequence: Sequence) -> list[bytes]:
        return extend_block_hashes(
            sequence.block_hashes, sequence.token_ids, self.layout.block_size, sequence.extra_keys
        )

    def align_position(self, position: int) -> int:
        return position - position % self.hit_alignment


class BlockTable(Protocol):
    """One sequence's blocks in one group. It starts as a prefix cache hit, which references nothing."""

    @property
    def block_ids(self) -> list[int]:
        """Those of the hit, and once the sequence is admitted, all that it references."""

    def count_admission_blocks(self, sequence: Sequence) -> int:
        """The most blocks beyond the hit's that the prefill needs at once."""

    def admit_sequence(self, sequence: Sequence) -> None:
        """The hit's blocks are now referenced."""

    def get_allocation_end(self, sequence: Sequence) -> int:
        """The position up to which the sequence's next chunk needs blocks."""

    def count_missing_blocks(self, end: int) -> int: ...

    def allocate_blocks(self, end: int) -> int:
        """Allocate the missing blocks. Returns how many leading positions need no more."""

    def map_tokens(
        self, sequence: Sequence, start: int, end: int, updates: list[BlockTableUpdate], is_draft: bool
    ) -> StateAccess | None:
        """A step will compute positions [start, end). Append the table entries that the worker lacks."""

    def cache_blocks(self, hashes: list[bytes], num_tokens: int) -> None:
        """Cache what other sequences may read in the very step that computes the first `num_tokens`."""

    def release_blocks(self, sequence: Sequence) -> None:
        """Every mapped step has been launched. Free what later steps do not need."""

    def request_prefix(self, follower: Sequence, start: int, end: int) -> bool:
        """Whether this table will let `follower`, which shares `end` tokens, hit more than `start`."""

    def discard_blocks(self) -> None:
        """Cache nothing more: the contents are corrupt."""

    def close(self, sequence: Sequence) -> Iterable[tuple[int, int]]:
        """The (position, block id) of each reference to drop. Later positions are evicted first."""


class CacheGroup(Protocol):
    """`hashes` are a sequence's block hashes, and token counts are multiples of `hit_alignment`."""

    @property
    def releases_blocks(self) -> bool:
        """Whether `BlockTable.release_blocks` ever has work."""

    def find_hit(self, hashes: list[bytes], max_tokens: int) -> tuple[int, BlockTable]:
        """The longest prefix of at most `max_tokens` after which this group can continue."""

    def get_cached_length(self, sequence: Sequence) -> int:
        """The longest hit that computing the sequence's prompt is sure to leave for the same prompt."""

    def list_keys(self, hashes: list[bytes], num_tokens: int) -> list[bytes]:
        """The pool's keys of the blocks that a hit of `num_tokens` uses."""

    def evict_hashes(self, hashes: list[bytes]) -> None: ...
