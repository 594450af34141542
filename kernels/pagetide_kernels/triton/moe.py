"""Fused MoE: the router's product, the selected experts' grouped products, and their weighted sum."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagetide_kernels.ops.activation import SILU, GatedActivation
from pagetide_kernels.ops.moe import ExpertWeights, RouterConfig, RouterWeights, Routing
from pagetide_kernels.triton.device_info import INTERPRETED, DeviceInfo, MatmulTile
from pagetide_kernels.triton.elementwise import compute_gated_activation
from pagetide_kernels.triton.moe_routing import ROW_TILE_WIDTH, Grouping, group_assignments, select_experts

_SUM_COLUMNS = tl.constexpr(512)
# The interpreter's run time depends on the number of programs, not on their size.
_SUM_TOKENS = tl.constexpr(128 if INTERPRETED else 1)
_UNBOUNDED = 2**31


class Router(NamedTuple):
    weights: RouterWeights
    config: RouterConfig


class StackedWeight(NamedTuple):
    matrices: Tensor  # [experts, outputs, inputs]
    biases: Tensor | None  # [experts, outputs] float32


class Experts(NamedTuple):
    gate_up: StackedWeight  # the gate's outputs, then the up projection's
    down: StackedWeight


class TritonMoEOps:
    def __init__(self, device: torch.device, dtype: torch.dtype, device_info: DeviceInfo) -> None:
        self._device, self._dtype = device, dtype
        self._router_tiles, self._expert_tiles = _select_tiles(device_info, dtype)
        self._compiled_variants: set[tuple] = set()

    def pack_router(self, weights: RouterWeights, config: RouterConfig) -> Router:
        vectors = (
            None if each is None else each.to(self._device, torch.float32).contiguous()
            for each in weights[1:]
        )
        packed = RouterWeights(weights.weight.to(self._device, self._dtype).contiguous(), *vectors)
        logits = packed.weight.new_empty(1, len(packed.weight), dtype=torch.float32)
        for tile in self._router_tiles.values():  # compile at load time, not on the first batch of each size
            _launch_router_matmul(packed.weight[:1], packed, logits, tile, compile_only=True)
        return Router(packed, config)

    def pack_experts(self, experts: Iterable[ExpertWeights], num_experts: int) -> Experts:
        for index, expert in enumerate(experts):
            if index == 0:
                packed = self._allocate_experts(expert, num_experts)
            targets = [*packed.gate_up.matrices[index].chunk(2), packed.down.matrices[index]]
            if packed.gate_up.biases is not None and packed.down.biases is not None:
                targets += [*packed.gate_up.biases[index].chunk(2), packed.down.biases[index]]
            for source, target in zip((each for each in expert if each is not None), targets, strict=True):
                upload_tensor(source, target)
        return packed

    def route_tokens(self, x: Tensor, router: Router, table_rows: Tensor) -> Routing:
        logits = x.new_empty(len(x), len(router.weights.weight), dtype=torch.float32)
        tile = _find_tile(self._router_tiles, len(x))
        _launch_router_matmul(x, router.weights, logits, tile, compile_only=False)
        return select_experts(logits, *router, table_rows)

    def apply_experts(
        self, x: Tensor, routing: Routing, experts: Experts, activation: GatedActivation
    ) -> Tensor:
        num_tokens, top_k = routing.expert_ids.shape
        num_experts, hidden_size, intermediate_size = experts.down.matrices.shape
        selected_tile = _find_tile(self._expert_tiles, num_tokens * top_k // num_experts)
        grouping = group_assignments(routing.expert_ids, num_experts, selected_tile.rows)
        hidden, results = (x.new_empty(num_tokens * top_k, size) for size in (intermediate_size, hidden_size))

        def launch_products(tile: MatmulTile, *, compile_only: bool) -> None:
            _launch_grouped_matmul(x, experts.gate_up, activation, grouping, hidden, tile, compile_only)
            _launch_grouped_matmul(hidden, experts.down, None, grouping, results, tile, compile_only)

        # The first call compiles every tile, so that no later batch size does.
        variant = hidden_size, intermediate_size, top_k, experts.down.biases is None, activation
        if variant not in self._compiled_variants:
            for tile in self._expert_tiles.values():
                launch_products(tile, compile_only=True)
            self._compiled_variants.add(variant)
        launch_products(selected_tile, compile_only=False)
        return sum_expert_results(results, routing)

    def _allocate_experts(self, expert: ExpertWeights, num_experts: int) -> Experts:
        def allocate_weight(outputs: int, inputs: int) -> StackedWeight:
            matrices = torch.empty(num_experts, outputs, inputs, dtype=self._dtype, device=self._device)
            if expert.down_bias is None:
                return StackedWeight(matrices, None)
            return StackedWeight(matrices, matrices.new_empty(num_experts, outputs, dtype=torch.float32))

        intermediate_size, hidden_size = expert.gate.shape
        return Experts(
            allocate_weight(2 * intermediate_size, hidden_size),
            allocate_weight(hidden_size, intermediate_size),
        )


def sum_expert_results(results: Tensor, routing: Routing) -> Tensor:
    """Return each token's weighted sum of `results`, which has a row for each assignment."""
    (num_tokens, top_k), hidden_size = routing.expert_ids.shape, results.shape[1]
    output = results.new_empty(num_tokens, hidden_size)
    grid = triton.cdiv(num_tokens, _SUM_TOKENS.value), triton.cdiv(hidden_size, _SUM_COLUMNS.value)
    _sum_results_kernel[grid](results, *routing, output, num_tokens, hidden_size, top_k, maxnreg=128)
    return output


def upload_tensor(source: Tensor, target: Tensor) -> None:
    if source.ndim == 2 and source.stride(0) < source.stride(1):
        source, target = source.T, target.T  # the device transposes far faster, through one temporary matrix
    # The host fills the next buffer while this one is copied. torch reuses it once the copy completes.
    staging = source.new_empty(source.shape, dtype=target.dtype, pin_memory=target.is_cuda).copy_(source)
    target.copy_(staging, non_blocking=True)


def _select_tiles(device_info: DeviceInfo, dtype: torch.dtype) -> tuple[dict[int, MatmulTile], ...]:
    """Return the router's tiles by maximum token count, and the experts' by maximum mean rows per expert."""
    if dtype == torch.float32:
        # Exact float32 products bypass the tensor cores, and hold their operands in registers.
        return 2 * ({_UNBOUNDED: MatmulTile(rows=16, columns=64, depth=32, num_warps=4, num_stages=2)},)
    # Few rows are memory-bound: few columns occupy every SM, and a large depth keeps many bytes in flight.
    small = MatmulTile(rows=16, columns=64, depth=128, num_warps=4, num_stages=4)
    medium = MatmulTile(rows=64, columns=128, depth=64, num_warps=4, num_stages=4)
    large = MatmulTile(rows=128, columns=128, depth=64, num_warps=8, num_stages=3)
    if device_info.capability == 90:
        large = large._replace(columns=256, num_stages=4)
    router_tiles = {512: small._replace(columns=16, depth=256, num_stages=5), _UNBOUNDED: medium}
    return router_tiles, {8: small, 64: medium, _UNBOUNDED: large}


def _find_tile(tiles: dict[int, MatmulTile], num_rows: int) -> MatmulTile:
    return next(tile for max_rows, tile in tiles.items() if num_rows <= max_rows)


def _launch_router_matmul(
    x: Tensor, weights: RouterWeights, logits: Tensor, tile: MatmulTile, *, compile_only: bool
) -> None:
    columns, depth = weights.weight.shape
    _router_matmul_kernel.run(
        *(
            x,
            weights.weight,
            weights.bias,
            logits,
            len(x),
            columns,
            depth,
            tile.rows,
            tile.columns,
            tile.depth,
        ),
        grid=(triton.cdiv(len(x), tile.rows), triton.cdiv(columns, tile.columns)),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        maxnreg=255,
        warmup=compile_only,
    )


def _launch_grouped_matmul(
    x: Tensor,
    weight: StackedWeight,
    activation: GatedActivation | None,
    grouping: Grouping,
    output: Tensor,
    tile: MatmulTile,
    compile_only: bool,
) -> None:
    _, columns, depth = weight.matrices.shape
    _grouped_matmul_kernel.run(
        *(x, *weight, *grouping, output, len(output) // len(x), columns, depth),
        *(tile.rows, tile.columns, tile.depth, activation is not None, *(activation or SILU)),
        grid=(len(grouping.row_tiles) * triton.cdiv(columns, tile.columns),),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        maxnreg=255,
        warmup=compile_only,
    )


@triton.jit
def _multiply_rows(
    x_rows: tl.tensor,  # [rows] pointers
    row_mask: tl.tensor,
    weight_rows: tl.tensor,  # [columns] pointers, all valid
    DEPTH: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    k_offsets = tl.arange(0, BLOCK_K)
    x_pointers, weight_pointers = x_rows[:, None] + k_offsets, weight_rows[None, :] + k_offsets[:, None]
    accumulator = tl.full([x_rows.shape[0], weight_rows.shape[0]], 0, tl.float32)
    for start in range(0, DEPTH, BLOCK_K):
        mask = k_offsets < (BLOCK_K if DEPTH % BLOCK_K == 0 else DEPTH - start)
        x_tile = tl.load(x_pointers + start, row_mask[:, None] & mask, other=0.0)
        weight_tile = tl.load(weight_pointers + start, mask[:, None], other=0.0)
        accumulator = tl.dot(x_tile, weight_tile, accumulator, input_precision="ieee")
    return accumulator


@triton.jit(do_not_specialize=["rows"])
def _router_matmul_kernel(
    x: tl.tensor,  # [rows, DEPTH]
    weight: tl.tensor,  # [COLUMNS, DEPTH]
    bias: tl.tensor,
    logits: tl.tensor,  # [rows, COLUMNS] float32 out
    rows: int,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    result = _multiply_rows(x + row * DEPTH, row < rows, weight + column % COLUMNS * DEPTH, DEPTH, BLOCK_K)
    if bias is not None:
        result += tl.load(bias + column % COLUMNS)
    tl.store(logits + row[:, None] * COLUMNS + column, result, (row < rows)[:, None] & (column < COLUMNS))


@triton.jit
def _grouped_matmul_kernel(
    x: tl.tensor,  # [assignments / ASSIGNMENTS_PER_ROW, DEPTH]
    matrices: tl.tensor,  # [experts, COLUMNS, DEPTH]
    biases: tl.tensor,
    assignments: tl.tensor,
    row_tiles: tl.tensor,
    output: tl.tensor,  # [assignments, COLUMNS], or half as wide if IS_GATED
    ASSIGNMENTS_PER_ROW: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    IS_GATED: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
) -> None:
    """Consecutive programs share their rows, and then their expert, so both stay in the L2 cache."""
    COLUMN_TILES: tl.constexpr = (COLUMNS + BLOCK_N - 1) // BLOCK_N
    WIDTH: tl.constexpr = COLUMNS // 2 if IS_GATED else COLUMNS
    row_tile = row_tiles + tl.program_id(0) // COLUMN_TILES * ROW_TILE_WIDTH
    expert, first_row, num_rows = tl.load(row_tile), tl.load(row_tile + 1), tl.load(row_tile + 2)
    if num_rows <= 0:
        return
    row_mask = tl.arange(0, BLOCK_M) < num_rows
    assignment = tl.load(assignments + first_row + tl.arange(0, BLOCK_M), row_mask, other=0)
    column_tile = tl.program_id(0) % COLUMN_TILES
    column = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    # Gate and up columns alternate, so that the accumulator has each pair in one thread's registers.
    weight_row = column // 2 % WIDTH + column % 2 * WIDTH if IS_GATED else column % WIDTH
    result = _multiply_rows(
        x + (assignment // ASSIGNMENTS_PER_ROW).to(tl.int64) * DEPTH,
        row_mask,
        matrices + expert.to(tl.int64) * COLUMNS * DEPTH + weight_row * DEPTH,
        DEPTH,
        BLOCK_K,
    )
    if biases is not None:
        result += tl.load(biases + expert * COLUMNS + weight_row)
    if IS_GATED:
        gate, up = tl.split(tl.reshape(result, [BLOCK_M, BLOCK_N // 2, 2]))
        result = compute_gated_activation(gate, up, LINEAR, CUBIC, LIMIT, UP_OFFSET)
        column = column_tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
    output_pointers = output + assignment.to(tl.int64)[:, None] * WIDTH + column
    tl.store(output_pointers, result, row_mask[:, None] & (column < WIDTH))


@triton.jit(do_not_specialize=["num_tokens"])
def _sum_results_kernel(
    results: tl.tensor,  # [tokens, TOP_K, WIDTH], unwritten for a padding token
    expert_ids: tl.tensor,
    expert_weights: tl.tensor,
    output: tl.tensor,  # [tokens, WIDTH]
    num_tokens: int,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * _SUM_TOKENS + tl.arange(0, _SUM_TOKENS)[:, None]
    column = tl.program_id(1) * _SUM_COLUMNS + tl.arange(0, _SUM_COLUMNS)[None, :]
    mask = (token < num_tokens) & (column < WIDTH)
    total = tl.full([_SUM_TOKENS, _SUM_COLUMNS], 0, tl.float32)
    for choice in tl.static_range(TOP_K):
        # No load's mask depends on another load, so that all are in flight together.
        assignment = token * TOP_K + choice
        is_routed = tl.load(expert_ids + assignment, token < num_tokens, other=-1) >= 0
        weight = tl.load(expert_weights + assignment, token < num_tokens)
        result = tl.load(results + assignment * WIDTH + column, mask).to(tl.float32)
        total += tl.where(is_routed, weight * result, 0.0)
    tl.store(output + token * WIDTH + column, total, mask)
