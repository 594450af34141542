"""Rotary position embeddings (RoPE), with linear, dynamic NTK, Llama 3, YaRN and proportional scaling."""

import math
from typing import Any

import torch
from torch import Tensor


class RotaryEmbedding:
    """Holds the tables of `HeadTransform`."""

    def __init__(self, rope_parameters: dict[str, Any], head_dim: int, device: torch.device) -> None:
        self._rope_parameters, self._head_dim, self._device = rope_parameters, head_dim, device
        self.cos_sin_cache = torch.empty(0)
        self.query_scales: Tensor | None = None

    def extend_cache(self, num_positions: int) -> None:
        """Deferred until the context length is known, which may be far below the model's."""
        if num_positions <= len(self.cos_sin_cache):
            return
        rope = self._rope_parameters
        self.cos_sin_cache = compute_cos_sin_cache(rope, self._head_dim, num_positions).to(self._device)
        if beta := rope.get(
            "llama_4_scaling_beta"
        ):  # attention sharpens at each multiple of the original context
            num_contexts = torch.arange(num_positions) // rope["original_max_position_embeddings"]
            self.query_scales = (1 + beta * num_contexts.log1p()).to(self._device)


def compute_cos_sin_cache(rope: dict[str, Any], head_dim: int, num_positions: int) -> Tensor:
    """[positions, rotary dim] in float32: each pair's cosine, then each pair's sine."""
    num_rotated = int(head_dim * rope.get("partial_rotary_factor", 1))
    # Proportional RoPE pairs the whole head, and gives the pairs that it does not rotate a frequency of 0.
    head_dim = head_dim if rope["rope_type"] == "proportional" else num_rotated
    frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    attention_factor = 1.0
    match rope["rope_type"]:
        case "linear":
            frequencies /= rope["factor"]
        case "proportional":
            frequencies /= rope.get("factor", 1)
            frequencies[num_rotated // 2 :] = 0
        case "dynamic":  # NTK scaling multiplies theta by ratio ** (head_dim / (head_dim - 2)).
            frequencies /= rope["ntk_ratio"] ** (torch.arange(0, head_dim, 2) / (head_dim - 2))
        case "llama3":
            num_rotations = rope["original_max_position_embeddings"] * frequencies / math.tau
            unscaled = _compute_linear_ramp(num_rotations, rope["low_freq_factor"], rope["high_freq_factor"])
            frequencies = torch.lerp(frequencies / rope["factor"], frequencies, unscaled)
        case "yarn":
            scaled = _compute_linear_ramp(
                torch.arange(head_dim // 2), *_find_yarn_correction_range(rope, head_dim)
            )
            frequencies = torch.lerp(frequencies, frequencies / rope["factor"], scaled)
            attention_factor = rope.get(
                "attention_factor", _get_yarn_mscale(rope) * rope.get("attn_factor", 1)
            )
    angles = torch.outer(torch.arange(num_positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * attention_factor


def _compute_linear_ramp(x: Tensor, low: float, high: float) -> Tensor:
    return ((x - low) / max(high - low, 1e-3)).clamp(0, 1)


def _get_yarn_mscale(rope: dict[str, Any]) -> float:
    if not rope.get("apply_yarn_scaling", True):
        return 1
    log_scale = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + log_scale * rope["mscale"]) / (1 + log_scale * rope["mscale_all_dim"])
    return 1 + log_scale


def _find_yarn_correction_range(rope: dict[str, Any], head_dim: int) -> tuple[float, float]:
    """The pairs that make `beta_fast` and `beta_slow` rotations over the original context."""
    context_length = rope["original_max_position_embeddings"]
    first, last = (
        head_dim / 2 * math.log(context_length / (num_rotations * math.tau), rope["rope_theta"])
        for num_rotations in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, head_dim - 1)
