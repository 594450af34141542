"""The block Hadamard transform that spreads a row's outliers before INT8 quantization."""

import torch
from torch import Tensor

HADAMARD_SIZE = 64  # adjacent channels that one transform mixes
INT8_MAX = 127
MIN_ABS_MAX = 1e-30  # gives an all-zero row a nonzero scale


def create_hadamard_matrix() -> Tensor:
    """Return a matrix that is symmetric, its own inverse, and exact in every float dtype."""
    base, matrix = torch.tensor([[1.0, 1.0], [1.0, -1.0]]), torch.ones(1, 1)
    while len(matrix) < HADAMARD_SIZE:
        matrix = torch.kron(base, matrix)
    return matrix / HADAMARD_SIZE**0.5


def get_padded_width(width: int) -> int:
    """Round `width` up to a multiple of HADAMARD_SIZE. Rows are zero-padded to that width."""
    return -(-width // HADAMARD_SIZE) * HADAMARD_SIZE


def apply_hadamard(rows: Tensor, matrix: Tensor) -> Tensor:
    return (rows.unflatten(1, (-1, HADAMARD_SIZE)) @ matrix).flatten(1)
