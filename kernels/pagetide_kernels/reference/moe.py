"""Mixture of experts, one expert at a time."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pagetide_kernels.ops.activation import GatedActivation
from pagetide_kernels.ops.moe import ExpertWeights, RouterConfig, RouterWeights, Routing
from pagetide_kernels.reference.elementwise import compute_gated_activation


class Router(NamedTuple):
    weights: RouterWeights
    config: RouterConfig


class ReferenceMoEOps:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype

    def pack_router(self, weights: RouterWeights, config: RouterConfig) -> Router:
        return Router(RouterWeights(*self._upload_tensors(weights)), config)

    def pack_experts(self, experts: Iterable[ExpertWeights], num_experts: int) -> list[ExpertWeights]:
        return [ExpertWeights(*self._upload_tensors(expert)) for expert in experts]

    def route_tokens(self, x: Tensor, router: Router, table_rows: Tensor) -> Routing:
        (weight, bias, selection_bias, expert_scales), config = router
        logits = functional.linear(x.float(), weight.float(), bias)
        scores = logits.softmax(1) if config.scoring == "softmax" else logits.sigmoid()
        priorities = scores if selection_bias is None else scores + selection_bias
        if config.top_k_groups < config.num_groups:
            groups = priorities.unflatten(1, (config.num_groups, -1))
            excluded_groups = _sort_descending(groups.topk(2).values.sum(2))[:, config.top_k_groups :]
            priorities = groups.scatter(
                1, excluded_groups[..., None].expand(-1, -1, groups.shape[2]), -torch.inf
            )
        expert_ids = _sort_descending(priorities.flatten(1))[:, : config.top_k]
        weights = scores.gather(1, expert_ids)
        if config.renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        if expert_scales is not None:
            weights = weights * expert_scales[expert_ids]
        return Routing(expert_ids.masked_fill(table_rows[:, None] < 0, -1).int(), weights)

    def apply_experts(
        self, x: Tensor, routing: Routing, experts: list[ExpertWeights], activation: GatedActivation
    ) -> Tensor:
        output = torch.zeros_like(x, dtype=torch.float32)
        for expert_id in routing.expert_ids[routing.expert_ids >= 0].unique().tolist():
            expert = experts[expert_id]
            tokens, choices = torch.where(routing.expert_ids == expert_id)
            gate = functional.linear(x[tokens].float(), expert.gate.float(), expert.gate_bias)
            up = functional.linear(x[tokens].float(), expert.up.float(), expert.up_bias)
            hidden = compute_gated_activation(gate, up, activation).to(self._dtype)
            result = functional.linear(hidden.float(), expert.down.float(), expert.down_bias)
            output[tokens] += routing.weights[tokens, choices, None] * result
        return output

    def _upload_tensors(self, tensors: Iterable[Tensor | None]) -> list:
        """Matrices are stored in `dtype`, and vectors in float32."""
        return [
            None if each is None else each.to(self._device, self._dtype if each.ndim == 2 else torch.float32)
            for each in tensors
        ]


def _sort_descending(values: Tensor) -> Tensor:
    return values.argsort(dim=1, descending=True, stable=True)
