"""Mixture of experts. The (token, choice) pairs are grouped by expert, so each expert is streamed once.

A task of the gated projection is one panel of one work item. A task of the down projection is one panel of
every work item: it sums its columns in order of expert id, with no atomics and no output row for each pair.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from pagetide_kernels.cpu.activation import get_activation_args
from pagetide_kernels.cpu.launcher import ALL_ROWS, Launcher
from pagetide_kernels.cpu.memory import Arena
from pagetide_kernels.cpu.moe_routing import (
    END_PAIR,
    EXPERT,
    FIRST_PAIR,
    group_pairs_kernel,
    select_experts_kernel,
)
from pagetide_kernels.cpu.panels import (
    PANEL_WIDTH,
    ROWS_PER_TASK,
    SUMS_SIZE,
    TILE_HEIGHT,
    allocate_panels,
    count_panels,
    multiply_panel,
    store_gated_sums,
    write_panels,
)
from pagetide_kernels.cpu.simd import LANES, allocate_stack_array, get_address, jit_inline, load, splat, store
from pagetide_kernels.ops.activation import GatedActivation
from pagetide_kernels.ops.linear import LinearOps
from pagetide_kernels.ops.moe import ExpertWeights, RouterConfig, RouterWeights, Routing


class Router(NamedTuple):
    weight: Any
    selection_bias: Tensor
    expert_scales: Tensor
    config: RouterConfig


class StackedWeight(NamedTuple):
    """One projection of all experts."""

    panels: Tensor  # [experts, panels, ...]
    bias: Tensor  # [experts, panels, PANEL_WIDTH] float32; without biases, all experts share one row of zeros
    quantization: Any = None  # the format and layout of quantized panels

    def write_biases(self, index: int, *biases: Tensor | None) -> None:
        if columns := [bias[:, None] for bias in biases if bias is not None]:
            write_panels(self.bias[index, :, None, :, None], *columns)


class Experts(NamedTuple):
    gate_up: StackedWeight
    down: StackedWeight


class SortedPairs(NamedTuple):
    tokens: Tensor  # [pairs]
    weights: Tensor  # [pairs]
    work_items: Tensor
    item_count: Tensor  # [1]


class CpuMoEOps:
    def __init__(self, launcher: Launcher, dtype: torch.dtype, linear: LinearOps) -> None:
        self._launcher, self._dtype, self._linear = launcher, dtype, linear
        self._arena = Arena()

    def pack_router(self, weights: RouterWeights, config: RouterConfig) -> Router:
        weight, bias, selection_bias, expert_scales = weights
        return Router(
            self._linear.pack_weight(weight, bias),
            torch.zeros(len(weight)) if selection_bias is None else selection_bias.float().contiguous(),
            torch.ones(len(weight)) if expert_scales is None else expert_scales.float().contiguous(),
            config,
        )

    def pack_experts(self, experts: Iterable[ExpertWeights], num_experts: int) -> Experts:
        for index, expert in enumerate(experts):
            projections = [expert.gate, expert.up], [expert.down]
            if index == 0:
                num_biases = 1 if expert.down_bias is None else num_experts
                packed = Experts(
                    *(self._allocate_weight(each, num_experts, num_biases) for each in projections)
                )
            for weight, matrices in zip(packed, projections, strict=True):
                self._write_matrices(weight, index, matrices)
            packed.gate_up.write_biases(index, expert.gate_bias, expert.up_bias)
            packed.down.write_biases(index, expert.down_bias)
        return packed

    def route_tokens(self, x: Tensor, router: Router, table_rows: Tensor) -> Routing:
        allocate, config, num_tokens = self._launcher.allocate, router.config, len(x)
        logits = self._linear.apply_linear(x, router.weight)
        scratch = (
            allocate(logits.shape, torch.float32),
            allocate((num_tokens, config.num_groups), torch.float32),
        )
        routing = Routing(
            *(allocate((num_tokens, config.top_k), dtype) for dtype in (torch.int32, torch.float32))
        )
        options = config.scoring == "softmax", config.renormalize, config.top_k_groups
        args = (logits, (router.selection_bias, router.expert_scales, *options), *scratch, *routing)
        self._launcher.launch(select_experts_kernel, args, num_tokens, 8)
        return routing

    def apply_experts(
        self, x: Tensor, routing: Routing, experts: Experts, activation: GatedActivation
    ) -> Tensor:
        allocate, launch = self._launcher.allocate, self._launcher.launch
        num_experts, num_gated_panels = experts.gate_up.panels.shape[:2]
        pairs = self._group_pairs(routing, num_experts)

        gated = allocate((routing.expert_ids.numel(), num_gated_panels * LANES), self._dtype)
        inputs = self._prepare_inputs(x, len(x), experts.gate_up)
        args = (inputs, pairs, experts.gate_up[:2], get_activation_args(activation), gated)
        launch(_gate_up_kernel, args, pairs.item_count, 1, num_gated_panels)

        num_down_panels = experts.down.panels.shape[1]
        totals = allocate((num_down_panels, len(x), PANEL_WIDTH), torch.float32)
        out = allocate(x.shape, torch.float32)
        inputs = self._prepare_inputs(gated, len(x), experts.down)
        launch(
            _down_kernel, (inputs, pairs, experts.down[:2], totals, out), len(x), ALL_ROWS, num_down_panels
        )
        return out

    def _allocate_weight(self, matrices: list[Any], num_experts: int, num_biases: int) -> StackedWeight:
        output_size, input_size = matrices[0].shape
        num_panels, padded_input_size = (
            count_panels(output_size, len(matrices)),
            -(-input_size // LANES) * LANES,
        )
        panels = allocate_panels(self._arena, self._dtype, num_experts * num_panels, padded_input_size)
        bias = self._arena.allocate((num_biases, num_panels, PANEL_WIDTH), torch.float32)
        return StackedWeight(panels.unflatten(0, (num_experts, num_panels)), bias)

    def _write_matrices(self, weight: StackedWeight, index: int, matrices: list[Any]) -> None:
        write_panels(weight.panels[index], *matrices)

    def _prepare_inputs(self, x: Tensor, num_tokens: int, weight: StackedWeight) -> Any:
        """Return the `x` of `multiply_panel`."""
        return x

    def _group_pairs(self, routing: Routing, num_experts: int) -> SortedPairs:
        allocate, num_pairs = self._launcher.allocate, routing.expert_ids.numel()
        pairs = SortedPairs(
            tokens=allocate((num_pairs + TILE_HEIGHT,), torch.int64),  # `get_tile_rows` loads a whole tile's
            weights=allocate((num_pairs,), torch.float32),
            work_items=allocate((num_experts + num_pairs // ROWS_PER_TASK, 3), torch.int64),
            item_count=allocate((1,), torch.int64),
        )
        args = (*routing, allocate((num_experts,), torch.int64), pairs)
        self._launcher.launch(group_pairs_kernel, args, len(routing.expert_ids), ALL_ROWS)
        return pairs


def _gate_up_kernel(args: Any, item: int, _: int, panel: int) -> None:
    x, (pair_tokens, _weights, work_items, item_count), weight, activation, gated = args[0]
    panels, _bias = weight
    if panel + 1 < panels.shape[1]:
        next_panel = get_address(panels, (work_items[item, EXPERT], panel + 1))
    else:
        next_panel = get_address(panels, work_items[min(item + 1, item_count[0] - 1), EXPERT])
    first_pair = work_items[item, FIRST_PAIR]
    sums = allocate_stack_array(np.float32, SUMS_SIZE, (work_items[item, END_PAIR] - first_pair, PANEL_WIDTH))
    _multiply_item(x, pair_tokens, work_items, item, weight, panel, next_panel, sums)
    store_gated_sums(sums, activation, gated, first_pair, panel * LANES)


def _down_kernel(args: Any, _: int, num_tokens: int, panel: int) -> None:
    """Accumulates in `totals`, because the rows of `out` are far apart and conflict in the CPU's caches."""
    gated, (pair_tokens, pair_weights, work_items, item_count), weight, totals, out = args[0]
    panels, _bias = weight
    sums = allocate_stack_array(np.float32, SUMS_SIZE, (ROWS_PER_TASK, PANEL_WIDTH))
    for offset in range(0, num_tokens * PANEL_WIDTH, LANES):
        store(totals, (panel, 0, offset), splat(0))
    for item in range(item_count[0]):
        if item + 1 < item_count[0]:
            next_panel = get_address(panels, (work_items[item + 1, EXPERT], panel))
        else:
            next_panel = get_address(panels, (work_items[0, EXPERT], min(panel + 1, panels.shape[1] - 1)))
        _multiply_item(gated, None, work_items, item, weight, panel, next_panel, sums)
        first_pair = work_items[item, FIRST_PAIR]
        for pair in range(first_pair, work_items[item, END_PAIR]):
            for offset in range(0, PANEL_WIDTH, LANES):
                index = (panel, pair_tokens[pair], offset)
                weighted = pair_weights[pair] * load(sums, (pair - first_pair, offset))
                store(totals, index, load(totals, index) + weighted)
    column = panel * PANEL_WIDTH
    for token in range(num_tokens):
        for offset in range(0, min(PANEL_WIDTH, out.shape[1] - column), LANES):
            store(out, (token, column + offset), load(totals, (panel, token, offset)))


@jit_inline
def _multiply_item(
    x: Any,
    row_indices: ndarray | None,
    work_items: ndarray,
    item: int,
    weight: Any,
    panel: int,
    next_panel: int,
    sums: ndarray,
) -> None:
    """Multiply a work item's rows by one panel of its expert, while prefetching the address `next_panel`."""
    panels, bias = weight
    expert = work_items[item, EXPERT]
    multiply_panel(
        x,
        row_indices,
        work_items[item, FIRST_PAIR],
        work_items[item, END_PAIR],
        get_address(panels, (expert, panel)),
        next_panel,
        get_address(bias, (min(expert, len(bias) - 1), panel)),
        None,
        0,
        get_address(sums, 0),
        sums.strides[0],
    )
