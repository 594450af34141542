"""A checkpoint's scales for an FP8 KV cache."""

from typing import NamedTuple

from pagetide.errors import StartupError
from pagetide.layers.loading import Weights

# The key and value scales' names in an attention module.
_SCALE_NAMES = (
    ("k_scale", "v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),  # ModelOpt
    ("qkv_proj.k_scale", "qkv_proj.v_scale"),
    ("kv_scale", "kv_scale"),
)


class KVScales(NamedTuple):
    """Keys and values are divided by these as they are cached."""

    key: float = 1.0
    value: float = 1.0


def load_kv_scales(weights: Weights, module_name: str) -> KVScales:
    """Raises StartupError if the checkpoint has only one of the two, or an invalid one."""
    for suffixes in _SCALE_NAMES:
        names = [f"{module_name}.{suffix}" for suffix in suffixes]
        if any(weights.get_shape(name) is not None for name in names):
            return KVScales(*(_read_scale(weights, name) for name in names))
    return KVScales()


def _read_scale(weights: Weights, name: str) -> float:
    scales = weights.read_tensor(name, *weights.get_shape(name) or ()).float()
    if not (scales.numel() and (scales.isfinite() & (scales > 0)).all()):
        raise StartupError(
            f"{name} is {scales.flatten().tolist()}, but a KV cache scale must be positive and finite: "
            "use another checkpoint, or give --kv-cache-dtype the model's dtype."
        )
    # If each head has one, the largest saturates no head, and a float's relative precision is the same.
    return float(scales.max())
