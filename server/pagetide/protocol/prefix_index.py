"""Estimates a replica's prefix cache from hashes of its prompts' bytes, so that no tokenizer is needed."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

import msgspec

BYTES_PER_TOKEN = 4
MAX_INDEX_ENTRIES = 16384

_MIN_SEGMENT_BYTES = 128
_SEGMENT_GROWTH_DIVISOR = 16  # Segments grow with their offset, so their count is logarithmic in the length.


class PrefixHash(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """One segment of a prompt."""

    digest: int  # of the prompt up to the segment's end
    num_tokens: int  # estimated, in this segment alone


def hash_prompt(prompt: bytes | memoryview, extra_key: bytes = b"") -> list[PrefixHash]:
    """`extra_key` is whatever else must be equal for two prompts to share KV blocks.

    The hash is cryptographic so that, with a secret in `extra_key`, a load report reveals no prompt text.
    """
    prefix_hashes, hasher, start = [], hashlib.sha256(extra_key), 0
    while (end := start + max(_MIN_SEGMENT_BYTES, start // _SEGMENT_GROWTH_DIVISOR)) <= len(prompt):
        hasher.update(prompt[start:end])
        digest = int.from_bytes(hasher.digest()[:7])
        prefix_hashes.append(PrefixHash(digest, (end - start) // BYTES_PER_TOKEN))
        start = end
    return prefix_hashes


class PrefixIndex:
    """Evicts as a prefix cache does: least recently used first, and a prompt's end before its start."""

    def __init__(self) -> None:
        self.num_tokens = 0
        self._tokens_by_digest: OrderedDict[int, int] = OrderedDict()

    def add(self, prefix_hashes: Sequence[PrefixHash], capacity_tokens: int) -> None:
        entries = self._tokens_by_digest
        for segment in reversed(prefix_hashes):
            self.num_tokens += segment.num_tokens - entries.pop(segment.digest, 0)
            entries[segment.digest] = segment.num_tokens
        while self.num_tokens > capacity_tokens or len(entries) > MAX_INDEX_ENTRIES:
            _, num_evicted_tokens = entries.popitem(last=False)
            self.num_tokens -= num_evicted_tokens

    def count_cached_tokens(self, prefix_hashes: Sequence[PrefixHash]) -> int:
        """Return the length of the prompt's longest indexed prefix."""
        num_tokens = 0
        for segment in prefix_hashes:
            if segment.digest not in self._tokens_by_digest:
                break
            num_tokens += segment.num_tokens
        return num_tokens

    def get_snapshot(self) -> list[PrefixHash]:
        """Adding the result to an empty index makes a copy, with the same eviction order."""
        return [PrefixHash(*entry) for entry in reversed(self._tokens_by_digest.items())]
