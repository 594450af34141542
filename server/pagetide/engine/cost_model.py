"""Fits the duration of a step on this device, from the steps that the engine runs."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from operator import add
from typing import NamedTuple, Self

import numpy as np

from pagetide.engine.sequence import Sequence
from pagetide.models.config import ModelConfig
from pagetide.protocol.engine import StepCost, estimate_active_experts

# Without --target-itl-ms, prefill may make a step this many times as long as its decodes alone,
# and may always fill an inter-token latency (ITL) of `MIN_TARGET_ITL` seconds.
MAX_ITL_RATIO = 4
MIN_TARGET_ITL = 0.05
MIN_PREFILL_TOKENS = 16
# A chunk reads nearly every expert, so it may also take this many times as long as the step would without its
# compute. A smaller chunk would spend most of the step reading them.
MIN_EXPERT_ITL_RATIO = 2
# On a decode server short prompts set the worst ITL, and lose little by smaller chunks.
DECODE_SERVER_ITL_RATIO, SHORT_PROMPT_TOKENS = 2, 256

_REFIT_INTERVAL_STEPS = 128
_SMOOTHING_FACTOR = 0.1
_LONG_CONTEXT_TOKENS = 256
_MAX_PREFILL_TOKENS = 2**20
# Trained routers favor some experts, so a batch reaches the rest more slowly than uniform routing would.
_EXPERT_RATIO_FACTORS = (1, 0.7, 0.5, 0.35, 0.25)
_MIN_SAMPLES_FOR_EXPERT_RATIO = 12
_MIN_SEQUENCES_TO_FIT = 4


class StepWork(NamedTuple):
    """What a step computes, in the order of `StepCost`'s coefficients."""

    steps: int
    tokens: int
    kv_tokens: float  # this and the next are means over the attention layers
    attention_pairs: float
    sequences: int

    @classmethod
    def from_spans(
        cls, spans: Iterable[tuple[int, int]], window_shares: Iterable[tuple[int, float]] = ()
    ) -> Self:
        """The work of computing positions [start, end) of each sequence.

        `window_shares` has each sliding window, and the fraction of the attention layers that have it.
        """
        tokens = sequences = 0
        kv_tokens = pairs = 0.0
        for start, end in spans:
            tokens, sequences = tokens + end - start, sequences + 1
            num_keys, mean_keys = float(end), (start + end) / 2
            for window, share in window_shares:
                num_keys -= share * max(0, start + 1 - window)
                mean_keys -= share * max(0, (start + end) / 2 - window)
            kv_tokens += num_keys
            pairs += (end - start - 1) * mean_keys  # beyond the one pass that `kv_tokens` counts
        return cls(1, tokens, kv_tokens, pairs, sequences)


class CostModel:
    def __init__(self, target_itl: float | None, model: ModelConfig | None = None) -> None:
        """Without `model`, every layer is taken to be dense, with full attention."""
        self._target_itl = target_itl
        windows = [layer.sliding_window for layer in model.attention_layers] if model else []
        self._window_shares = [
            (window, count / len(windows)) for window, count in Counter(windows).items() if window
        ]
        moe = next((layer.moe for layer in model.layers if layer.moe), None) if model else None
        self._uniform_expert_ratio = moe.top_k / moe.num_experts if moe else 0.0
        # A moving average of (*work, seconds) for each order of magnitude of step, so that an hour of
        # decoding does not displace the prefill samples.
        self._averages: dict[tuple[int, ...], np.ndarray] = {}
        self._num_steps = 0
        self.cost = StepCost()
        self.expert_seconds = 0.0  # of all recorded steps
        self.is_decode_server = False  # long prompts are prefilled elsewhere

    def compute_work(self, spans: Iterable[tuple[int, int]]) -> StepWork:
        return StepWork.from_spans(spans, self._window_shares)

    def record_step(self, work: StepWork, seconds: float) -> None:
        sample = np.array([*work, seconds])
        key = work.tokens.bit_length(), int(work.kv_tokens).bit_length(), (work.sequences // 4).bit_length()
        average = self._averages.setdefault(key, sample)
        average += _SMOOTHING_FACTOR * (sample - average)
        self._num_steps += 1
        if average is sample or self._num_steps % _REFIT_INTERVAL_STEPS == 0:
            self.cost = _fit_cost(np.array(list(self._averages.values())), self._uniform_expert_ratio)
        self.expert_seconds += min(seconds, self.predict_expert_seconds(work.tokens))

    def predict_seconds(self, work: StepWork) -> float:
        linear_seconds = sum(
            coefficient * amount for coefficient, amount in zip(self.cost, work, strict=False)
        )
        return linear_seconds + self.predict_expert_seconds(work.tokens)

    def predict_expert_seconds(self, num_tokens: float) -> float:
        return self.cost.per_all_experts * estimate_active_experts(num_tokens, self.cost.expert_ratio)

    def get_prefill_budget(self, decodes: list[Sequence], prefill: Sequence) -> int:
        """The most prompt tokens that keep the ITL of `decodes` within the target."""
        decode_work = self.compute_work((s.num_computed_tokens, s.num_computed_tokens + 1) for s in decodes)
        decode_seconds = self.predict_seconds(decode_work)
        if self.is_decode_server and prefill.num_uncomputed_tokens <= SHORT_PROMPT_TOKENS:
            default_itl = DECODE_SERVER_ITL_RATIO * decode_seconds
        else:
            default_itl = max(MAX_ITL_RATIO * decode_seconds, MIN_TARGET_ITL)
        unread_expert_seconds = self.cost.per_all_experts - self.predict_expert_seconds(len(decodes))
        default_itl = max(default_itl, MIN_EXPERT_ITL_RATIO * (decode_seconds + unread_expert_seconds))

        def predict_itl(num_tokens: int) -> float:
            chunk = self.compute_work([(start := prefill.num_computed_tokens, start + num_tokens)])
            return self.predict_seconds(StepWork._make(map(add, decode_work, chunk))._replace(steps=1))

        sizes = range(MIN_PREFILL_TOKENS, _MAX_PREFILL_TOKENS)
        return sizes[max(0, bisect_right(sizes, self._target_itl or default_itl, key=predict_itl) - 1)]


def _fit_cost(samples: np.ndarray, uniform_expert_ratio: float) -> StepCost:
    is_skew_fitted = uniform_expert_ratio and len(samples) >= _MIN_SAMPLES_FOR_EXPERT_RATIO
    factors = _EXPERT_RATIO_FACTORS if is_skew_fitted else _EXPERT_RATIO_FACTORS[:1]
    return min(_fit_coefficients(samples, factor * uniform_expert_ratio) for factor in factors)[1]


def _fit_coefficients(samples: np.ndarray, expert_ratio: float) -> tuple[float, StepCost]:
    """Least squares on the relative error, dropping any coefficient that comes out negative."""
    active_experts = estimate_active_experts(samples[:, 1], expert_ratio)  # type: ignore[arg-type]
    work = np.column_stack([samples[:, :-1], active_experts]) / samples[:, -1:]
    _, tokens, _, pairs, sequences, _ = work.T
    # Until batches of many sizes have run, a fit cannot tell a sequence's cost from a step's.
    if samples[:, 4].max() < _MIN_SEQUENCES_TO_FIT:
        sequences[:] = 0
    # In short contexts attention costs less than the noise, and a fit would give it the tokens' cost.
    if (pairs < _LONG_CONTEXT_TOKENS * tokens).all():
        pairs[:] = 0
    # With few samples many fits are exact. On this scale, the minimum-norm one spreads the time evenly.
    scale = work.max(axis=0).clip(min=1)
    while True:
        coefficients = np.linalg.lstsq(work / scale, np.ones(len(work)))[0] / scale
        negative = (coefficients < 0) & work.any(axis=0)
        if not negative.any():
            squared_error = float(np.square(work @ coefficients - 1).sum())
            return squared_error, StepCost._make([*coefficients.clip(min=0).tolist(), expert_ratio])
        work[:, negative] = 0
