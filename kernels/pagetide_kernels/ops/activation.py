"""The activation of a gated MLP, as one formula whose parameters give SwiGLU, GeGLU or gpt-oss's variant."""

import math
from typing import NamedTuple


class GatedActivation(NamedTuple):
    """gate * sigmoid(linear * gate + cubic * gate**3) * (up + up_offset)

    First `gate` is clamped to at most `limit`, and `up` to [-limit, limit]. NaN propagates.
    """

    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    up_offset: float = 0.0


SILU = GatedActivation()
# 0.5 * (1 + tanh(x)) equals sigmoid(2 * x).
GELU_TANH = GatedActivation(linear=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
