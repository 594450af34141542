import random

import pytest

from pagetide.protocol.prefix_index import BYTES_PER_TOKEN, PrefixIndex, hash_prompt

pytestmark = pytest.mark.unit


def generate_text(seed, num_tokens):
    return random.Random(seed).randbytes(BYTES_PER_TOKEN * num_tokens)


@pytest.mark.parametrize("num_tokens", [100, 3000, 10**6])
def test_few_hashes_match_most_of_a_shared_prefix(num_tokens):
    shared_prefix, index = generate_text(0, num_tokens), PrefixIndex()
    index.add(prefix_hashes := hash_prompt(shared_prefix + generate_text(1, 100)), 10**7)
    num_cached_tokens = index.count_cached_tokens(hash_prompt(shared_prefix + generate_text(2, 100)))
    assert num_tokens * 0.94 - 32 <= num_cached_tokens <= num_tokens
    assert len(prefix_hashes) < 150
    assert not index.count_cached_tokens(hash_prompt(shared_prefix, b"another salt"))


def test_index_and_its_snapshot_evict_the_end_of_the_oldest_prompt_first():
    original, copy = PrefixIndex(), PrefixIndex()
    old, new = hash_prompt(generate_text(0, 320)), hash_prompt(generate_text(1, 320))
    original.add(old, 480)
    copy.add(original.get_snapshot(), 480)
    for index in original, copy:
        index.add(new, 480)
        assert (index.count_cached_tokens(old), index.count_cached_tokens(new)) == (160, 320)
