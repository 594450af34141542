"""Reference-counted KV blocks. A cached block with no references counts as free, and is evicted LRU."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._ref_counts = [0] * num_blocks
        # A stack, so that memory which was never needed is never touched.
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}

    @property
    def num_free_blocks(self) -> int:
        return len(self._empty) + len(self._evictable)

    def is_cached(self, key: bytes) -> bool:
        return key in self._block_by_key

    def find_cached_blocks(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks for the longest leading run of cached `keys`."""
        block_ids = []
        for key in keys:
            if (block_id := self._block_by_key.get(key)) is None:
                break
            block_ids.append(block_id)
        return block_ids

    def count_unreferenced(self, block_ids: list[int]) -> int:
        """How many free blocks referencing these would consume."""
        return sum(not self._ref_counts[block_id] for block_id in block_ids)

    def increment_ref_counts(self, block_ids: list[int]) -> None:
        for block_id in block_ids:
            self._evictable.pop(block_id, None)
            self._ref_counts[block_id] += 1

    def allocate_blocks(self, count: int) -> list[int]:
        block_ids = [self._empty.pop() if self._empty else self._evict_oldest() for _ in range(count)]
        self.increment_ref_counts(block_ids)
        return block_ids

    def cache_block(self, block_id: int, key: bytes) -> None:
        """Add a full block to the prefix cache, unless `key` is already cached."""
        if self._block_by_key.setdefault(key, block_id) == block_id:
            self._key_by_block[block_id] = key

    def evict_keys(self, keys: Iterable[bytes]) -> None:
        """Remove `keys` from the prefix cache. Referenced blocks stay allocated."""
        for key in keys:
            if (block_id := self._block_by_key.pop(key, None)) is not None:
                del self._key_by_block[block_id]
                if block_id in self._evictable:
                    del self._evictable[block_id]
                    self._empty.append(block_id)

    def free_blocks(self, block_ids: list[int]) -> None:
        # In reverse, so that a prefix's tail is evicted first: it is useless without the head.
        for block_id in reversed(block_ids):
            self._ref_counts[block_id] -= 1
            if self._ref_counts[block_id]:
                continue
            if block_id in self._key_by_block:
                self._evictable[block_id] = None
            else:
                self._empty.append(block_id)

    def _evict_oldest(self) -> int:
        block_id, _ = self._evictable.popitem(last=False)
        del self._block_by_key[self._key_by_block.pop(block_id)]
        return block_id
