import pytest
import torch

from pagetide.worker.logprobs import PendingLogprobs

pytestmark = pytest.mark.unit


@pytest.mark.parametrize("vocab_size", [5, 301, 320, 49152])
@pytest.mark.parametrize("count", [0, 1, 20])
def test_logprobs_equal_those_from_a_full_sort(vocab_size, count):
    logprobs = torch.randn(3, vocab_size, generator=torch.Generator().manual_seed(0)).log_softmax(1)
    logprobs[1] = logprobs[1].sort().values  # the top tokens are all adjacent
    token_ids = [0, 2, vocab_size - 1]
    entries = PendingLogprobs(logprobs.clone(), torch.tensor(token_ids), count).wait_for_logprobs()
    for entry, row, token_id in zip(entries, logprobs, token_ids, strict=True):
        values, order = (each.tolist() for each in row.sort(descending=True))
        assert entry == (row[token_id].item(), order.index(token_id) + 1, order[:count], values[:count])
