"""Default resource requests. The operator never reads a model, so it estimates the size from the name."""

import math
import re

from pagetide_operator.api.v1alpha1.spec import Spec

_GIB = 2**30
_PARAMETER_COUNT = re.compile(r"(?<![a-z0-9.])(\d{1,4}(?:\.\d+)?)([bm])(?![a-z])")


def estimate_memory_gib(spec: Spec) -> int:
    if spec.gpus:
        return 6 * spec.gpus  # The weights are only staged in host memory.
    weights = _estimate_weights_gib(spec) * (2 if spec.engine.dtype == "float32" else 1)
    kv_cache = (spec.world_size * (spec.engine.kv_cache_memory_bytes or 0) or 2 * _GIB) / _GIB
    return math.ceil(weights + kv_cache + spec.world_size)


def estimate_download_gib(spec: Spec) -> int:
    """Disk space for the weights and the compiled kernels."""
    return math.ceil(1 if spec.model.volume else 1.2 * _estimate_weights_gib(spec) + 1)


def _estimate_weights_gib(spec: Spec) -> float:
    sizes = _PARAMETER_COUNT.findall(spec.model.name.rpartition("/")[2].lower())
    counts = [float(number) * (1e9 if unit == "b" else 1e6) for number, unit in sizes]
    return 2 * max(counts, default=8e9 if spec.gpus else 1e9) / _GIB
