import math

import pytest
import torch

from pagetide_kernels import SamplingTensors
from pagetide_kernels.reference import ReferenceKernels
from tests.kernels.compare import cast_to_linear_output, copy_to_device

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
FILTERS = [
    {"temperature": 0},
    {},
    {"temperature": 1e-6},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 2, "top_p": 0.2},
    {"top_p": 1e-6},
    {"top_k": 1},
    {"temperature": 5, "top_k": 7},
    {"top_k": 2**31 - 1},
    {"temperature": 3, "min_p": 0.4},
    {"min_p": 1},
    {"temperature": 4, "min_p": 0.3, "top_k": 20, "top_p": 0.5},
]


def create_sampling_tensors(filters):
    def create_column(name, default, dtype):
        return torch.tensor([row.get(name, default) for row in filters], dtype=dtype)

    return SamplingTensors(
        temperature=create_column("temperature", 1, torch.float32),
        min_p=create_column("min_p", 0, torch.float32),
        top_k=create_column("top_k", 0, torch.int32),
        top_p=create_column("top_p", 1, torch.float32),
        noise_keys=torch.randint(-(2**31), 2**31, (len(filters), 2), dtype=torch.int32),
    )


def assert_same_tokens(kernels, logits, filters):
    logits, sampling = cast_to_linear_output(kernels, logits), create_sampling_tensors(filters)
    expected = REFERENCE.sampling.sample_tokens(logits.cpu(), sampling)
    actual = kernels.sampling.sample_tokens(logits, copy_to_device(kernels, sampling))
    assert actual.dtype == torch.int32
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("vocab_size", [1001, 9000])
def test_sampling_matches_reference(kernels, vocab_size):
    assert_same_tokens(kernels, 2 * torch.randn(len(FILTERS), vocab_size) - 5, FILTERS)


def test_sampling_keeps_ties_and_greedy_takes_lowest_id(kernels):
    assert_same_tokens(kernels, torch.randint(3, (len(FILTERS), 5000)).float(), FILTERS)


def test_sampling_excludes_banned_tokens(kernels):
    logits = torch.full((len(FILTERS), 1001), -torch.inf)
    logits[:, [5, 500, 1000]] = torch.randn(len(FILTERS), 3)
    assert_same_tokens(kernels, logits, FILTERS)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_sampling_returns_valid_token_for_non_finite_logits(kernels):
    logits = torch.randn(4, 1001)
    logits[0], logits[1], logits[2, ::2], logits[3, 7] = torch.nan, -torch.inf, torch.nan, torch.inf
    for filters in {"top_k": 5, "top_p": 0.5}, {"top_p": 0.5, "min_p": 0.1}, {"temperature": 0}:
        sampling = create_sampling_tensors([filters] * 4)
        tokens = kernels.sampling.sample_tokens(
            cast_to_linear_output(kernels, logits), copy_to_device(kernels, sampling)
        )
        assert all(0 <= token < 1001 for token in tokens.tolist())


@pytest.mark.unit
@pytest.mark.parametrize(
    ("filters", "weights"),
    [
        ({}, [2, 8, 1, 4, 4, 0, 6]),
        ({"temperature": 0.5}, [4, 64, 1, 16, 16, 0, 36]),
        ({"min_p": 0.2}, [2, 8, 0, 4, 4, 0, 6]),
        ({"top_k": 2}, [0, 8, 0, 0, 0, 0, 6]),
        ({"top_k": 3}, [0, 8, 0, 4, 4, 0, 6]),
        ({"top_p": 0.5}, [0, 8, 0, 0, 0, 0, 6]),
        ({"top_p": 0.6}, [0, 8, 0, 4, 4, 0, 6]),
        ({"top_k": 3, "top_p": 0.6}, [0, 8, 0, 0, 0, 0, 6]),
    ],
    ids=str,
)
def test_reference_samples_from_filtered_distribution(filters, weights):
    num_samples = 20_000
    logits = torch.tensor([2, 8, 1, 4, 4, 0, 6]).log().expand(num_samples, -1)
    sampling = create_sampling_tensors([filters] * num_samples)
    # Keys that barely differ are the hash's hardest case.
    sampling.noise_keys[:, 0], sampling.noise_keys[:, 1] = 1, torch.arange(num_samples)
    counts = REFERENCE.sampling.sample_tokens(logits, sampling).bincount(minlength=len(weights))
    for count, weight in zip(counts.tolist(), weights, strict=True):
        probability = weight / sum(weights)
        assert abs(count - num_samples * probability) <= 4 * math.sqrt(
            num_samples * probability * (1 - probability)
        )
