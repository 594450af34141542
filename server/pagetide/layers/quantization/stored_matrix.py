"""A checkpoint's quantized matrix in any format, and the conversion of one shard to a `QuantizedMatrix`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from pagetide.distributed.shard import Shard
from pagetide.errors import StartupError
from pagetide_kernels import QuantizedMatrix
from pagetide_kernels.ops.quantized import ElementType
from pagetide_kernels.reference.quantized import DEFAULT_ZERO_POINTS

COLUMN_ALIGNMENT = 16  # of every `QuantizedMatrix`

# Unpacks the rows with these indices and a range of columns, to one element in each byte.
type CodeReader = Callable[[Tensor, range], Tensor]


@dataclass(frozen=True)
class StoredMatrix:
    """The codes and scales stay memory-mapped until a shard is selected. Its rows slice as a tensor's do."""

    element_type: ElementType
    rows: range
    read_codes: CodeReader
    scale_name: str
    scales: Tensor  # [row blocks, groups], of any float dtype
    block_rows: int
    group_size: int
    zero_points: Tensor | None  # [rows, groups] uint8
    row_scales: Tensor | None  # [rows]
    group_indices: Tensor | None  # [columns]: each one's group, unless groups are adjacent columns

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, rows=self.rows[rows])

    def select_shard(self, outputs: Shard, inputs: Shard) -> QuantizedMatrix:
        rows = self.rows.start + self.rows.step * _create_index_tensor(outputs)
        columns = _create_index_tensor(inputs)
        groups = columns // self.group_size if self.group_indices is None else self.group_indices[columns]
        plan = _plan_columns(groups, self.group_size, inputs.padded_size)

        scales = select_rows(self.scales, rows // self.block_rows).float()[:, plan.stored_groups]
        if not scales.isfinite().all():
            raise StartupError(f"{self.scale_name} is not finite, so it is corrupt: download it again.")
        zero_points = None if self.zero_points is None else self.zero_points[rows][:, plan.stored_groups]

        window = range(int(columns.min()), int(columns.max()) + 1)
        codes, sources = self.read_codes(rows, window), columns[plan.inputs] - window.start
        if not torch.equal(sources, torch.arange(len(window))):
            codes = codes.index_select(1, sources)
            padding = (plan.inputs < 0).nonzero()[:, 0]
            codes[:, padding] = (
                DEFAULT_ZERO_POINTS[self.element_type]
                if zero_points is None
                else zero_points[:, padding // plan.group_size]
            )

        def pad_rows(tensor: Tensor) -> Tensor:  # their scales are 0
            padding = [0, 0] * (tensor.ndim - 1) + [0, outputs.padded_size - len(rows)]
            return functional.pad(tensor, padding) if padding[-1] else tensor

        return QuantizedMatrix(
            self.element_type,
            pad_rows(codes),
            pad_rows(scales),
            plan.group_size,
            None if zero_points is None else pad_rows(zero_points),
            None if self.row_scales is None else pad_rows(self.row_scales[rows]),
            plan.inputs.clamp(min=0).int() if plan.is_reordered else None,
        )


class _ColumnPlan(NamedTuple):
    group_size: int
    stored_groups: Tensor  # [groups]: the stored group whose scale each one takes
    inputs: Tensor  # [columns]: the input that each one multiplies, or -1 for padding
    is_reordered: bool


def _plan_columns(groups: Tensor, stored_group_size: int, input_size: int) -> _ColumnPlan:
    """Sort a shard's columns by their stored group, and make each run a whole number of new groups."""
    order = groups.argsort(stable=True)
    stored_groups, counts = groups[order].unique_consecutive(return_counts=True)
    group_size = _select_group_size(counts, stored_group_size)
    paddings = -counts % group_size
    positions = torch.arange(len(order)) + (paddings.cumsum(0) - paddings).repeat_interleave(counts)
    is_sorted = torch.equal(order, torch.arange(len(order)))
    is_reordered = not is_sorted or bool(paddings[:-1].any()) or input_size % COLUMN_ALIGNMENT != 0
    num_columns = round_up(int(positions[-1]) + 1, COLUMN_ALIGNMENT) if is_reordered else input_size
    inputs = torch.full([num_columns], -1)
    inputs[positions] = order
    if len(stored_groups) == 1:
        return _ColumnPlan(num_columns, stored_groups, inputs, is_reordered)
    stored_groups = stored_groups.repeat_interleave((counts + paddings) // group_size)
    indices = torch.arange(-(-num_columns // group_size)).clamp(max=len(stored_groups) - 1)
    return _ColumnPlan(group_size, stored_groups[indices], inputs, is_reordered)


def _select_group_size(counts: Tensor, stored_group_size: int) -> int:
    """The largest that needs no padding between runs, or else the one that takes the least memory."""
    divisor = math.gcd(stored_group_size, *counts[:-1].tolist())
    if divisor % 16 == 0:
        return 16 if divisor % 32 else divisor
    # A group's scale and zero point take as much memory as about five columns.
    return min((16, 32, 64), key=lambda size: int((-(-counts // size)).sum()) * (size + 5))


def select_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """Contiguous. Only the pages between the first and the last of `rows` are read."""
    first, last = int(rows.min()), int(rows.max())
    window = tensor[first : last + 1].contiguous()  # transposing in blocks is faster than gathering
    return (
        window if torch.equal(rows, torch.arange(first, last + 1)) else window.index_select(0, rows - first)
    )


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _create_index_tensor(shard: Shard) -> Tensor:
    indices = shard.indices
    return torch.arange(indices.start, indices.stop) if isinstance(indices, range) else torch.tensor(indices)
