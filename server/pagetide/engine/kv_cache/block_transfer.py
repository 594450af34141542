"""The prefix cache as a KV connector uses it. To the scheduler, a transfer is just another reference."""

from typing import TYPE_CHECKING, NamedTuple

from pagetide.engine.scheduler import Scheduler
from pagetide.engine.sequence import Sequence
from pagetide.protocol.engine import NewSequence, TransferStats

if TYPE_CHECKING:
    from torch import Tensor

    from pagetide.executor.local import Executor


class HashedPrompt(NamedTuple):
    sequence: Sequence  # never scheduled
    keys: list[bytes]  # of the blocks of the hit that computing it leaves, one group after another


class BlockReservation(NamedTuple):
    """The blocks of a prompt that a connector is loading."""

    sequence: Sequence
    num_cached_tokens: int  # the prefix cache hit without the load
    cached_block_ids: list[int]
    empty_block_ids: list[int]
    keys: list[bytes]  # one for each empty block


class BlockTransfer:
    """Call every method but `hash_prompt` on the engine's thread, between steps."""

    def __init__(self, scheduler: Scheduler, executor: "Executor") -> None:
        self.stats = TransferStats()
        self._scheduler, self._kv_cache, self._pool = scheduler, scheduler.kv_cache, scheduler.kv_cache.pool
        self._runner = executor.worker.model_runner

    @property
    def tensors(self) -> "list[Tensor]":
        """The KV cache's memory, with one row for each block."""
        return self._runner.list_kv_tensors()

    @property
    def layout(self) -> str:
        """Equal on two servers if a block's bytes mean the same on both."""
        return self._runner.describe_kv_layout()

    def enable_export(self) -> None:
        """From now on, computing a prompt caches every block that another server's `hash_prompt` lists."""
        self._kv_cache.is_kv_producer = True

    def hash_prompt(self, request: NewSequence) -> HashedPrompt:
        sequence = Sequence.from_request(request, seed=0)
        del sequence.token_ids[sequence.num_prompt_tokens :]
        return HashedPrompt(sequence, self._kv_cache.list_prefix_keys(sequence))

    def pin_blocks(self, keys: list[bytes]) -> list[int]:
        """Reference the blocks of the longest leading run of cached `keys`, until `unpin_blocks`."""
        block_ids = self._pool.find_cached_blocks(keys)
        self._pool.increment_ref_counts(block_ids)
        self._runner.synchronize()
        return block_ids

    def unpin_blocks(self, block_ids: list[int]) -> None:
        self._pool.free_blocks(block_ids)

    def reserve_blocks(self, prompt: HashedPrompt) -> BlockReservation | None:
        """Reference a block for each key. Returns None while that would leave running sequences too few.

        A request that the scheduler would preempt them for does not wait: its reservation is empty.
        """
        pool, running = self._pool, self._scheduler.running
        sequence = prompt.sequence
        # Key by key, since each group has its own cached run.
        cached = pool.find_cached_blocks(filter(pool.is_cached, prompt.keys))
        missing = [key for key in prompt.keys if not pool.is_cached(key)]
        if missing and len(missing) + pool.count_unreferenced(cached) > self._kv_cache.num_spare_blocks:
            can_preempt = running and sequence.priority < running[-1].priority
            return BlockReservation(sequence, 0, [], [], []) if can_preempt else None
        pool.increment_ref_counts(cached)
        empty = pool.allocate_blocks(len(missing))
        self._runner.skip_prefault(empty)
        self._runner.synchronize()
        return BlockReservation(sequence, self._count_cached_tokens(sequence), cached, empty, missing)

    def commit_reservation(self, reservation: BlockReservation, num_filled: int) -> int:
        """Release a reservation. Its first `num_filled` empty blocks enter the prefix cache.

        Returns the tokens that they add to the prompt's hit. With a sliding window, few blocks can add many.
        """
        for block_id, key in zip(reservation.empty_block_ids[:num_filled], reservation.keys, strict=False):
            self._pool.cache_block(block_id, key)
        self._pool.free_blocks(reservation.cached_block_ids + reservation.empty_block_ids)
        if not num_filled:
            return 0
        return max(0, self._count_cached_tokens(reservation.sequence) - reservation.num_cached_tokens)

    def _count_cached_tokens(self, sequence: Sequence) -> int:
        return self._kv_cache.find_cached_prefix(sequence).num_tokens
