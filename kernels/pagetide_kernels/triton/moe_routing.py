"""MoE routing: select each token's experts, then group the assignments by expert.

An assignment is one element of `Routing.expert_ids`, and its index is token * top k + choice.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagetide_kernels.ops.moe import RouterConfig, RouterWeights, Routing
from pagetide_kernels.triton.device_info import INTERPRETED
from pagetide_kernels.triton.plan_helpers import store_records

ROW_TILE_WIDTH = tl.constexpr(4)  # expert, first row, rows left in the expert (not positive: unused)

_CHUNK_SIZE = tl.constexpr(2048)
# The interpreter's run time depends on the number of programs, not on their size.
_TOKENS_PER_PROGRAM = tl.constexpr(128 if INTERPRETED else 1)


class Grouping(NamedTuple):
    assignments: Tensor  # [tokens * top k] int32, sorted by expert. Each is a row of the experts' products
    row_tiles: Tensor  # [capacity, ROW_TILE_WIDTH] int32: runs of rows that have the same expert


def select_experts(
    logits: Tensor, weights: RouterWeights, config: RouterConfig, table_rows: Tensor
) -> Routing:
    num_tokens, num_experts = logits.shape
    routing = Routing(
        logits.new_empty(num_tokens, config.top_k, dtype=torch.int32),
        logits.new_empty(num_tokens, config.top_k),
    )
    padded_experts = triton.next_power_of_2(num_experts)
    _select_experts_kernel[(triton.cdiv(num_tokens, _TOKENS_PER_PROGRAM.value),)](
        logits, weights.selection_bias, weights.expert_scales, table_rows, *routing, num_tokens,
        num_experts, padded_experts, config.top_k, triton.next_power_of_2(config.top_k),
        config.scoring == "softmax", config.renormalize, config.num_groups, config.top_k_groups,
        num_warps=triton.cdiv(padded_experts, 512), maxnreg=255,
    )  # fmt: skip
    return routing


def group_assignments(expert_ids: Tensor, num_experts: int, tile_rows: int) -> Grouping:
    num_assignments = expert_ids.numel()
    capacity = min(num_assignments // tile_rows + num_experts, num_assignments)
    grouping = Grouping(
        expert_ids.new_empty(num_assignments), expert_ids.new_empty(capacity, ROW_TILE_WIDTH.value)
    )
    _group_assignments_kernel[(num_experts,)](
        expert_ids, *grouping, num_assignments, capacity, tile_rows, num_warps=8, maxnreg=128
    )
    return grouping


@triton.jit(do_not_specialize=["num_tokens"])
def _select_experts_kernel(
    logits: tl.tensor,  # [tokens, EXPERTS]
    selection_bias: tl.tensor,
    expert_scales: tl.tensor,
    table_rows: tl.tensor,
    expert_ids: tl.tensor,  # [tokens, TOP_K] out
    expert_weights: tl.tensor,  # [tokens, TOP_K] out
    num_tokens: int,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    IS_SOFTMAX: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_K_GROUPS: tl.constexpr,
) -> None:
    token = tl.program_id(0) * _TOKENS_PER_PROGRAM + tl.arange(0, _TOKENS_PER_PROGRAM)[:, None]
    expert, choice = tl.arange(0, PADDED_EXPERTS)[None, :], tl.arange(0, PADDED_TOP_K)[None, :]
    is_token = tl.load(table_rows + token, token < num_tokens, other=-1) >= 0
    scores = tl.load(logits + token * EXPERTS + expert, (token < num_tokens) & (expert < EXPERTS), other=0.0)
    if IS_SOFTMAX:
        scores = tl.where(expert < EXPERTS, scores, float("-inf"))
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    else:
        scores = tl.sigmoid(scores)
    priorities = scores
    if selection_bias is not None:
        priorities += tl.load(selection_bias + expert, expert < EXPERTS, other=0.0)
    # NaN has no order, so it could select an invalid expert. -inf marks an ineligible one.
    priorities = tl.where(
        expert < EXPERTS, tl.where(priorities == priorities, priorities, 1e30), float("-inf")
    )
    if TOP_K_GROUPS < GROUPS:
        priorities = _exclude_groups(priorities, EXPERTS // GROUPS, GROUPS, TOP_K_GROUPS)

    ids = tl.full([_TOKENS_PER_PROGRAM, PADDED_TOP_K], 0, tl.int32)
    weights = tl.full(ids.shape, 0, tl.float32)
    for index in tl.static_range(TOP_K):
        best = tl.argmax(priorities, 1)[:, None]
        ids = tl.where(choice == index, best, ids)
        score = tl.sum(tl.where(expert == best, scores, 0.0), 1, keep_dims=True)
        weights = tl.where(choice == index, score, weights)
        priorities = tl.where(expert == best, float("-inf"), priorities)
    if RENORMALIZES:
        weights /= tl.sum(weights, 1, keep_dims=True) + 1e-20
    if expert_scales is not None:
        weights *= tl.load(expert_scales + ids)
    mask = (token < num_tokens) & (choice < TOP_K)
    tl.store(expert_ids + token * TOP_K + choice, tl.where(is_token, ids, -1), mask)
    tl.store(expert_weights + token * TOP_K + choice, weights, mask)


@triton.jit
def _exclude_groups(
    priorities: tl.tensor, GROUP_SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_K_GROUPS: tl.constexpr
) -> tl.tensor:
    """Return `priorities`, with -inf outside the groups that have the best sums of their top two."""
    expert = tl.arange(0, priorities.shape[1])[None, :]
    group = expert // GROUP_SIZE
    group_sums = tl.full(priorities.shape, float("-inf"), tl.float32)
    for index in range(GROUPS):
        members = tl.where(group == index, priorities, float("-inf"))
        first, best = tl.max(members, 1)[:, None], tl.argmax(members, 1)[:, None]
        second = tl.max(tl.where(expert == best, float("-inf"), members), 1, keep_dims=True)
        group_sums = tl.where(group == index, first + second, group_sums)
    eligible = tl.full(priorities.shape, float("-inf"), tl.float32)
    for _ in range(TOP_K_GROUPS):
        is_selected = group == tl.argmax(group_sums, 1)[:, None] // GROUP_SIZE
        eligible = tl.where(is_selected, priorities, eligible)
        group_sums = tl.where(is_selected, float("-inf"), group_sums)
    return eligible


@triton.jit(do_not_specialize=["num_assignments", "capacity", "tile_rows"])
def _group_assignments_kernel(
    expert_ids: tl.tensor,
    assignments: tl.tensor,  # out
    row_tiles: tl.tensor,  # out
    num_assignments: int,
    capacity: int,
    tile_rows: int,
) -> None:
    """A counting sort. Each expert's program reads every id, so it needs no atomics and no second launch."""
    expert, lane = tl.program_id(0), tl.arange(0, _CHUNK_SIZE)
    earlier_counts, own_counts = tl.full(lane.shape, 0, tl.int32), tl.full(lane.shape, 0, tl.int32)
    for start in range(0, num_assignments, _CHUNK_SIZE):
        ids = tl.load(expert_ids + start + lane, start + lane < num_assignments, other=-1)
        earlier_counts += ((ids >= 0) & (ids < expert)).to(tl.int32)
        own_counts += (ids == expert).to(tl.int32)
    first_row, num_rows = tl.sum(earlier_counts), tl.sum(own_counts)
    end_row = first_row + num_rows

    if num_rows > 0:
        # Each lane writes its own run of rows. A row's result does not depend on its index.
        row = first_row + tl.cumsum(own_counts, 0) - own_counts
        for start in range(0, num_assignments, _CHUNK_SIZE):
            is_own = tl.load(expert_ids + start + lane, start + lane < num_assignments, other=-1) == expert
            tl.store(assignments + row, start + lane, is_own)
            row += is_own.to(tl.int32)

    # Both terms of the minimum grow by at least the expert's tile count, so no two experts' records overlap.
    first_tile = tl.minimum(first_row // tile_rows + expert, first_row)
    end_tile = tl.minimum(end_row // tile_rows + expert + 1, end_row)
    end_tile = tl.where(expert == tl.num_programs(0) - 1, capacity, end_tile)
    for start in range(first_tile, end_tile, _CHUNK_SIZE):
        tile = start + lane
        tile_start = first_row + (tile - first_tile) * tile_rows
        store_records(
            row_tiles + tile * ROW_TILE_WIDTH, (expert, tile_start, end_row - tile_start), tile < end_tile
        )
