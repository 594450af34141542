"""The prefix cache's keys. A block's hash covers every token and extra key up to the block's end."""

import hashlib
from array import array
from typing import NamedTuple

_ROOT_HASH = bytes(32)


class ExtraKey(NamedTuple):
    """Something besides token ids that the KV from `position` onward depends on, or is private to."""

    position: int
    value: bytes


def extend_block_hashes(
    hashes: list[bytes], token_ids: list[int], block_size: int, extra_keys: list[ExtraKey]
) -> list[bytes]:
    """Append a hash for each full block of `token_ids` that `hashes` lacks, and return `hashes`."""
    for start in range(len(hashes) * block_size, len(token_ids) - block_size + 1, block_size):
        tokens = array("i", token_ids[start : start + block_size]).tobytes()
        digest = hashlib.blake2b((hashes[-1] if hashes else _ROOT_HASH) + tokens, digest_size=32)
        for position, value in extra_keys:
            if start <= position < start + block_size:
                # The length prefix keeps one key from imitating two.
                digest.update(array("q", [position, len(value)]).tobytes() + value)
        hashes.append(digest.digest())
    return hashes
