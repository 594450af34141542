"""The scalar kernels of MoE: selecting each token's experts, and grouping the selections by expert."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from pagetide_kernels.cpu.panels import ROWS_PER_TASK
from pagetide_kernels.cpu.simd import jit_helper, jit_inline

# The fields of a work item: one expert, and a range of at most ROWS_PER_TASK of its sorted pairs.
EXPERT, FIRST_PAIR, END_PAIR = range(3)


def select_experts_kernel(args: Any, first_token: int, end_token: int, _: int) -> None:
    """`scores` holds the logits on entry. `priorities` and `group_priorities` are scratch memory."""
    scores, router, priorities, group_priorities, expert_ids, weights = args[0]
    selection_bias, expert_scales, is_softmax, renormalize, top_k_groups = router
    for token in range(first_token, end_token):
        _convert_to_scores(scores, token, is_softmax)
        for expert in range(scores.shape[1]):
            priorities[token, expert] = scores[token, expert] + selection_bias[expert]
        if top_k_groups < group_priorities.shape[1]:
            _exclude_groups(priorities, group_priorities, token, top_k_groups)
        total = 1e-20
        for choice in range(expert_ids.shape[1]):
            expert = expert_ids[token, choice] = _pop_argmax(priorities, token)
            total += scores[token, expert]
        for choice in range(expert_ids.shape[1]):
            expert = expert_ids[token, choice]
            weights[token, choice] = (
                scores[token, expert] * expert_scales[expert] / (total if renormalize else 1)
            )


@jit_inline
def _convert_to_scores(logits: ndarray, token: int, is_softmax: int) -> None:
    if not is_softmax:
        for expert in range(logits.shape[1]):
            logits[token, expert] = 1 / (1 + math.exp(-logits[token, expert]))
        return
    max_logit, total = logits[token, _find_argmax(logits, token)], 0.0
    for expert in range(logits.shape[1]):
        logits[token, expert] = math.exp(logits[token, expert] - max_logit)
        total += logits[token, expert]
    for expert in range(logits.shape[1]):
        logits[token, expert] /= np.float32(total)


@jit_inline
def _exclude_groups(priorities: ndarray, group_priorities: ndarray, token: int, top_k_groups: int) -> None:
    num_groups = group_priorities.shape[1]
    group_size = priorities.shape[1] // num_groups
    for group in range(num_groups):
        best = second = np.float32(-math.inf)
        for expert in range(group * group_size, (group + 1) * group_size):
            second = max(second, min(best, priorities[token, expert]))
            best = max(best, priorities[token, expert])
        group_priorities[token, group] = best + second
    for _ in range(top_k_groups):
        _pop_argmax(group_priorities, token)
    for expert in range(priorities.shape[1]):
        if group_priorities[token, expert // group_size] != -math.inf:
            priorities[token, expert] = -math.inf


@jit_helper
def _find_argmax(values: ndarray, row: int) -> int:
    """Return the lowest index of the row's maximum, or 0 for a row of NaN."""
    best_index, best = 0, values[row, 0]
    for index in range(1, values.shape[1]):
        if values[row, index] > best:
            best_index, best = index, values[row, index]
    return best_index


@jit_inline
def _pop_argmax(values: ndarray, row: int) -> int:
    index = _find_argmax(values, row)
    values[row, index] = -math.inf
    return index


def group_pairs_kernel(args: Any, _first: int, num_tokens: int, _column: int) -> None:
    """Counting-sort the (token, choice) pairs by expert, and divide each expert's pairs into work items."""
    expert_ids, weights, offsets, (pair_tokens, pair_weights, work_items, item_count) = args[0]
    for expert in range(len(offsets)):
        offsets[expert] = 0
    for token in range(num_tokens):
        for choice in range(expert_ids.shape[1]):
            offsets[expert_ids[token, choice]] += 1

    item = first_pair = 0
    for expert in range(len(offsets)):
        num_pairs, offsets[expert] = offsets[expert], first_pair
        num_items = (num_pairs + ROWS_PER_TASK - 1) // ROWS_PER_TASK
        for index in range(num_items):
            work_items[item, EXPERT] = expert
            work_items[item, FIRST_PAIR] = first_pair + num_pairs * index // num_items
            work_items[item, END_PAIR] = first_pair + num_pairs * (index + 1) // num_items
            item += 1
        first_pair += num_pairs
    item_count[0] = item

    for token in range(num_tokens):
        for choice in range(expert_ids.shape[1]):
            pair = offsets[expert_ids[token, choice]]
            pair_tokens[pair], pair_weights[pair] = token, weights[token, choice]
            offsets[expert_ids[token, choice]] = pair + 1
