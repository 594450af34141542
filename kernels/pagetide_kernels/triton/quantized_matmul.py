"""One matrix product for every quantized format, for dense layers and for grouped experts.

It computes the transposed output, weights @ x.T: Hopper's tensor cores take only their left operand from
registers, where the weights are dequantized, and only their right operand may be as narrow as a small batch.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagetide_kernels.ops.activation import SILU, GatedActivation
from pagetide_kernels.triton.device_info import DeviceInfo, MatmulTile
from pagetide_kernels.triton.elementwise import compute_gated_activation
from pagetide_kernels.triton.fp8 import quantize_rows
from pagetide_kernels.triton.moe_routing import ROW_TILE_WIDTH, Grouping
from pagetide_kernels.triton.quantized_weights import QuantizedWeight, dequantize_tile

_GROUP_SIZE_M = tl.constexpr(8)  # row tiles that run consecutively on the same weights, for L2 reuse
_MAX_SPLITS = 8
_MAX_SPLIT_ROWS = 256
_SPLIT_PROGRAMS_PER_SM = 4
_MIN_SPLIT_DEPTH_PER_ROW = 32  # a shorter split's partial sums would be large beside its weights
_FP8_DEPTH = 128


class MatmulConfig(NamedTuple):
    max_rows: float
    tile: MatmulTile
    # Replaces `tile` where the FP8 tensor cores can be used. It has the same number of rows.
    fp8_tile: MatmulTile | None = None


class QuantizedMatmul:
    """Its split-K counters are shared by all launches, which must therefore not run concurrently."""

    def __init__(self, device: torch.device, dtype: torch.dtype, device_info: DeviceInfo) -> None:
        self._configs = _select_configs(device_info, dtype)
        self._arrival_counts = torch.zeros(
            _SPLIT_PROGRAMS_PER_SM * device_info.num_sms, dtype=torch.int32, device=device
        )
        self._compiled_variants: set[tuple] = set()

    def find_config(self, num_rows: int) -> MatmulConfig:
        return next(config for config in self._configs if num_rows <= config.max_rows)

    def multiply_rows(
        self,
        x: Tensor,
        weight: QuantizedWeight,
        activation: GatedActivation | None,
        config: MatmulConfig,
        grouping: Grouping | None = None,
        expert_ids: Tensor | None = None,
    ) -> Tensor:
        """Return a row for each row of `x`, or with `grouping` for each assignment.

        If `x` has a row for each assignment, `expert_ids` marks the unwritten rows of padding tokens.
        """
        rows, columns = (
            len(x if grouping is None else grouping.assignments),
            weight.tensors.row_scales.shape[-1],
        )
        output = x.new_empty(rows, columns if activation is None else columns // 2)
        if not rows:
            return output
        arguments = x, weight, activation, grouping, expert_ids, output
        # The first call compiles every tile, so that no later batch size does.
        is_absent = tuple(each is None for each in (*weight.tensors, grouping, expert_ids))
        variant = weight.element_type, weight.group_size, columns, rows // len(x), activation, is_absent
        if variant not in self._compiled_variants:
            for each in self._configs:
                self._launch_kernels(*arguments, each, compile_only=True)
            self._compiled_variants.add(variant)
        self._launch_kernels(*arguments, config, compile_only=False)
        return output

    def _launch_kernels(
        self,
        x: Tensor,
        weight: QuantizedWeight,
        activation: GatedActivation | None,
        grouping: Grouping | None,
        expert_ids: Tensor | None,
        output: Tensor,
        config: MatmulConfig,
        *,
        compile_only: bool,
    ) -> None:
        tile, x_scales, columns = config.tile, None, weight.tensors.row_scales.shape[-1]
        if config.fp8_tile and weight.element_type == "e4m3" and weight.group_size % _FP8_DEPTH == 0:
            tile = config.fp8_tile
            x, x_scales = quantize_rows(x, expert_ids, compile_only=compile_only)
        num_row_tiles = triton.cdiv(len(x), tile.rows) if grouping is None else len(grouping.row_tiles)
        num_tiles = num_row_tiles * triton.cdiv(columns, tile.columns)

        # A narrow layer has too few tiles to keep every SM loading weights, so several programs share each.
        num_splits, partials, arrival_counts = 1, None, None
        if grouping is None and config.max_rows <= _MAX_SPLIT_ROWS:
            arrival_counts = self._arrival_counts
            max_splits = min(_MAX_SPLITS, weight.depth // (_MIN_SPLIT_DEPTH_PER_ROW * tile.rows))
            num_splits = max(1, min(max_splits, len(arrival_counts) // num_tiles))
            partials = x.new_empty(num_tiles * num_splits, tile.columns, tile.rows, dtype=torch.float32)
        _quantized_matmul_kernel.run(
            *(x, x_scales, *weight.tensors, *(grouping or (None, None)), partials, arrival_counts, output),
            *(len(x), columns, weight.depth, len(output) // len(x), weight.element_type, weight.group_size),
            *(math.gcd(weight.group_size, tile.depth), tile.rows, tile.columns, tile.depth),
            *(activation is not None, *(activation or SILU)),
            grid=(num_tiles, num_splits),
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            maxnreg=255,
            warmup=compile_only,
        )


def _select_configs(device_info: DeviceInfo, dtype: torch.dtype) -> list[MatmulConfig]:
    if dtype == torch.float32:
        # Exact float32 products bypass the tensor cores, and hold their operands in registers.
        return [MatmulConfig(math.inf, MatmulTile(rows=16, columns=64, depth=32, num_warps=4, num_stages=2))]
    small = MatmulTile(rows=16, columns=64, depth=128, num_warps=4, num_stages=4)
    medium = MatmulTile(rows=64, columns=64, depth=128, num_warps=4, num_stages=3)
    large = MatmulTile(rows=128, columns=128, depth=64, num_warps=8, num_stages=3)
    # Up to 64 rows are memory-bound, so quantizing them would only cost a launch and accuracy.
    configs = [MatmulConfig(16, small), MatmulConfig(64, medium)]
    if not device_info.has_fp8:
        return [*configs, MatmulConfig(256, medium), MatmulConfig(math.inf, large)]
    num_stages = 4 if device_info.has_large_shared_memory else 3
    return [
        *configs,
        MatmulConfig(256, medium, medium._replace(depth=_FP8_DEPTH, num_stages=4)),
        MatmulConfig(math.inf, large, large._replace(depth=_FP8_DEPTH, num_stages=num_stages)),
    ]


@triton.jit(do_not_specialize=["rows"])
def _quantized_matmul_kernel(
    x: tl.tensor,  # [rows, depth]: e4m3 if there are `x_scales`
    x_scales: tl.tensor,  # [rows]
    codes: tl.tensor,  # this and the next four are the `WeightTensors`
    scales: tl.tensor,
    zero_points: tl.tensor,
    row_scales: tl.tensor,
    biases: tl.tensor,
    assignments: tl.tensor,  # this and the next are the `Grouping`, or None for a dense layer
    row_tiles: tl.tensor,
    partials: tl.tensor,  # [tiles, splits, BLOCK_N, BLOCK_M], or None without split-K
    arrival_counts: tl.tensor,  # [tiles], zero between launches
    output: tl.tensor,  # [rows * ASSIGNMENTS_PER_ROW, columns], or half as wide if IS_GATED
    rows: int,
    columns: int,
    depth: int,
    ASSIGNMENTS_PER_ROW: tl.constexpr,
    ELEMENT_TYPE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SEGMENT_SIZE: tl.constexpr,  # divides GROUP_SIZE and BLOCK_K
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    IS_GATED: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
) -> None:
    num_column_tiles = tl.cdiv(columns, BLOCK_N)
    row_tile, column_tile = tl.program_id(0) // num_column_tiles, tl.program_id(0) % num_column_tiles
    if row_tiles is None:
        row_tile, column_tile = tl.swizzle2d(
            row_tile, column_tile, tl.cdiv(rows, BLOCK_M), num_column_tiles, _GROUP_SIZE_M
        )
        row = row_tile * BLOCK_M + tl.arange(0, BLOCK_M)
        expert, row_mask = tl.full([], 0, tl.int64), row < rows
    else:
        record = row_tiles + row_tile * ROW_TILE_WIDTH
        expert, first_row, num_rows = tl.load(record).to(tl.int64), tl.load(record + 1), tl.load(record + 2)
        if num_rows <= 0:
            return
        row_mask = tl.arange(0, BLOCK_M) < num_rows
        row = tl.load(assignments + first_row + tl.arange(0, BLOCK_M), row_mask, other=0)
    x_row = (row // ASSIGNMENTS_PER_ROW).to(tl.int64)
    column = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    column_mask, weight_row = column < columns, expert * columns + column
    row_scale = tl.load(row_scales + weight_row, column_mask, other=0.0)

    PACKING: tl.constexpr = 8 if codes.dtype.element_ty == tl.int32 else 1  # codes in an element of `codes`
    code_stride = tl.cdiv(depth, 32) * 4 if PACKING == 8 else depth
    k_offsets, code_offsets = tl.arange(0, BLOCK_K)[:, None], tl.arange(0, BLOCK_K // PACKING)[None, :]
    x_pointers = x + x_row[None, :] * depth + k_offsets
    code_pointers = codes + weight_row * code_stride + code_offsets
    split, num_splits, num_steps = tl.program_id(1), tl.num_programs(1), tl.cdiv(depth, BLOCK_K)
    first_step, end_step = num_steps * split // num_splits, num_steps * (split + 1) // num_splits
    tl.assume(first_step < end_step)  # otherwise ptxas serializes Hopper's asynchronous products

    # Triton does not pipeline loads as narrow as a group's, so each step loads those of the next.
    segments = SEGMENT_SIZE * tl.arange(0, BLOCK_K // SEGMENT_SIZE)[None, :]
    first_group = expert * tl.cdiv(depth, GROUP_SIZE) * columns
    if scales is not None:
        scales += first_group
        next_scales = _load_groups(
            scales, column, first_step * BLOCK_K + segments, columns, depth, GROUP_SIZE
        )
    if zero_points is not None:
        zero_points += first_group
        next_zero_points = _load_groups(
            zero_points, column, first_step * BLOCK_K + segments, columns, depth, GROUP_SIZE
        )
    result = tl.full([BLOCK_N, BLOCK_M], 0, tl.float32)
    for step in range(first_step, end_step):
        start, code_start = step * BLOCK_K, step * (BLOCK_K // PACKING)
        x_tile = tl.load(x_pointers + start, (k_offsets < depth - start) & row_mask[None, :], other=0.0)
        code_mask = column_mask & (code_offsets < code_stride - code_start)
        code_tile = tl.load(code_pointers + code_start, code_mask, other=0.0)
        scale_tile, zero_point_tile, next_segments = None, None, start + BLOCK_K + segments
        if scales is not None:
            scale_tile = next_scales
            next_scales = _load_groups(scales, column, next_segments, columns, depth, GROUP_SIZE)
        if zero_points is not None:
            zero_point_tile = next_zero_points
            next_zero_points = _load_groups(zero_points, column, next_segments, columns, depth, GROUP_SIZE)
        if x_scales is None:
            weights = dequantize_tile(code_tile, scale_tile, zero_point_tile, ELEMENT_TYPE, x_tile.dtype)
            result = tl.dot(weights, x_tile, result, input_precision="ieee")
        else:
            # FP8 tensor cores may accumulate in only 14 bits, so each step's sum is added in float32.
            step_scale = row_scale if scale_tile is None else row_scale * scale_tile.to(tl.float32)
            result += tl.dot(code_tile, x_tile) * step_scale
    result *= row_scale if x_scales is None else tl.load(x_scales + x_row, row_mask, other=0.0)[None, :]

    if partials is not None:
        result, is_complete = _sum_splits(result, partials, arrival_counts)
        if not is_complete:
            return
    if biases is not None:
        result += tl.load(biases + weight_row, column_mask, other=0.0)
    result, width = tl.trans(result), columns
    if IS_GATED:
        gate, up = tl.split(tl.reshape(result, [BLOCK_M, BLOCK_N // 2, 2]))
        result, width = compute_gated_activation(gate, up, LINEAR, CUBIC, LIMIT, UP_OFFSET), columns // 2
    output_column = column_tile * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    output_pointers = output + row.to(tl.int64)[:, None] * width + output_column
    tl.store(output_pointers, result, row_mask[:, None] & (output_column < width))


@triton.jit
def _load_groups(
    values: tl.tensor, column: tl.tensor, k: tl.tensor, columns: int, depth: int, GROUP_SIZE: tl.constexpr
) -> tl.tensor:
    """Return the element of `values` [groups, columns] for each output `column` and input `k`, or 0."""
    return tl.load(values + (k // GROUP_SIZE * columns + column), (column < columns) & (k < depth), other=0.0)


@triton.jit
def _sum_splits(result: tl.tensor, partials: tl.tensor, arrival_counts: tl.tensor) -> tuple:
    """Return the tile's sum over splits, and whether it is complete, as it is in the last program to arrive.

    The order of the sum does not depend on the order of arrival, and no program waits for another.
    """
    tile, num_splits = tl.program_id(0), tl.num_programs(1)
    is_last = num_splits == 1
    if num_splits > 1:
        offsets = tl.arange(0, result.shape[0])[:, None] * result.shape[1] + tl.arange(0, result.shape[1])
        pointers = partials + tile * num_splits * result.numel + offsets
        tl.store(pointers + tl.program_id(1) * result.numel, result)
        tl.debug_barrier()  # one thread runs the atomic, which must release every thread's stores
        is_last = tl.atomic_add(arrival_counts + tile, 1, sem="acq_rel") == num_splits - 1
        if is_last:
            tl.store(arrival_counts + tile, 0)
            result = tl.full(result.shape, 0, tl.float32)
            for split in tl.range(num_splits, loop_unroll_factor=4):
                # ".cg" bypasses the L1 cache, which is not coherent between SMs.
                result += tl.load(pointers + split * result.numel, cache_modifier=".cg")
    return result, is_last
