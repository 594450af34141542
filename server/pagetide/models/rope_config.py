"""Reads the RoPE parameters and the context length from `config.json`. Imports no torch."""

from typing import Any

from pagetide.errors import StartupError

# Each with its required parameters.
ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("ntk_ratio",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
    "proportional": (),
}
# vLLM takes the smallest of these, unless there is a `model_max_length`.
_LENGTH_FIELDS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
_ORIGINAL_LENGTH = "original_max_position_embeddings"


def parse_rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """Merge the forms of transformers 4 and 5 into `rope_type`, `rope_theta` and that type's parameters."""
    parameters = config.get("rope_parameters") or {}
    declared = config.get("rope_scaling") or parameters
    rope = {name: value for name, value in declared.items() if value is not None}
    if any(isinstance(value, dict) for value in rope.values()):
        raise StartupError("rope_parameters for each layer type are not supported: use a model with one set.")
    rope_type = rope.setdefault("rope_type", rope.get("type", "default"))
    if rope_type not in ROPE_TYPES:
        raise StartupError(
            f"RoPE scaling {rope_type!r} is not supported: use one of {', '.join(ROPE_TYPES)}."
        )

    length = config["max_position_embeddings"]
    rope.setdefault("rope_theta", config.get("rope_theta") or parameters.get("rope_theta") or 10_000)
    if fraction := rope.pop("partial_rotary_factor", config.get("partial_rotary_factor")):
        if not 0 < fraction <= 1:
            raise ValueError(f"partial_rotary_factor={fraction} must be above 0 and at most 1")
        rope |= {"partial_rotary_factor": fraction} if fraction < 1 else {}
    # The top-level field takes precedence, as in transformers.
    rope[_ORIGINAL_LENGTH] = config.get(_ORIGINAL_LENGTH) or rope.get(_ORIGINAL_LENGTH, length)
    if rope_type == "yarn" and "factor" in declared:
        rope.setdefault("factor", length / rope[_ORIGINAL_LENGTH])
    if rope_type == "dynamic":
        # As in vLLM, it is fixed for the whole context, because cached keys cannot be rotated again.
        length_ratio = length / rope.get("max_trained_positions", length)
        rope["ntk_ratio"] = rope.get("alpha") or 1 + rope["factor"] * (length_ratio - 1)

    for name in "rope_theta", *ROPE_TYPES[rope_type]:
        rope[name] = float(rope[name])
        if not rope[name] > 0:
            raise ValueError(f"{name}={rope[name]} must be positive")
    return rope


def derive_context_length(config: dict[str, Any], rope: dict[str, Any]) -> int:
    length = config.get("model_max_length") or min(filter(None, map(config.get, _LENGTH_FIELDS)))
    if rope["rope_type"] == "linear":
        length *= rope["factor"]
    elif rope["rope_type"] == "yarn":  # Some checkpoints declare the scaled length, and some the original.
        length = max(length, rope[_ORIGINAL_LENGTH] * rope["factor"])
    return int(length)
