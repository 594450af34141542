import random

import pytest

from pagetide.engine.cost_model import MIN_PREFILL_TOKENS, CostModel, StepWork
from pagetide.engine.sequence import Sequence
from pagetide.models.config import ModelConfig
from pagetide.protocol.engine import StepCost, TokenParams

pytestmark = pytest.mark.unit

TRUE_COST = StepCost(
    per_step=5e-3, per_token=2e-4, per_kv_token=5e-7, per_attention_pair=1e-7, per_sequence=4e-4
)
MOE_COST = TRUE_COST._replace(per_all_experts=0.05, expert_ratio=1 / 32)
MOE = ModelConfig.from_dict({"model_type": "qwen3_moe"})  # 8 of 128 experts


def compute_seconds(spans, cost=TRUE_COST):
    model = CostModel(None)
    model.cost = cost
    return model.predict_seconds(StepWork.from_spans(spans))


def create_sequence(position):
    return Sequence(0, TokenParams(max_tokens=1), [0], num_computed_tokens=position)


def create_fitted_model(target, config=None, cost=TRUE_COST):
    """Fitted to noisy mixed steps, followed by many decode-only steps."""
    model, rng = CostModel(target, config), random.Random(0)
    for step in range(3000):
        spans = [(n, n + 1) for n in rng.choices(range(2000), k=rng.randint(1, 32))]
        if step < 500 and step % 2:
            start = rng.randrange(4000)
            spans.append((start, start + rng.randint(16, 480)))
        model.record_step(StepWork.from_spans(spans), compute_seconds(spans, cost) * rng.uniform(0.9, 1.1))
    return model


def test_fit_recovers_the_coefficients():
    assert create_fitted_model(None).cost == pytest.approx(TRUE_COST, rel=0.15)


@pytest.mark.parametrize(("num_decodes", "num_prefilled"), [(1, 1), (4, 1), (32, 1), (1, 16), (16, 400)])
def test_moe_steps_are_predicted_with_skewed_routing(num_decodes, num_prefilled):
    spans = [(500, 501)] * num_decodes + [(0, num_prefilled)]
    predicted = create_fitted_model(None, MOE, MOE_COST).predict_seconds(StepWork.from_spans(spans))
    assert predicted == pytest.approx(compute_seconds(spans, MOE_COST), rel=0.05)


def test_moe_prefill_beside_one_stream_spends_half_its_step_on_tokens():
    budget = create_fitted_model(None, MOE, MOE_COST).get_prefill_budget(
        [create_sequence(500)], create_sequence(0)
    )
    assert budget * MOE_COST.per_token == pytest.approx(MOE_COST.per_all_experts, rel=0.2)


def test_sliding_window_layers_count_only_their_window():
    config = ModelConfig.from_dict({"model_type": "gpt_oss"})  # every other layer has a window of 128
    work = CostModel(None, config).compute_work([(9999, 10_000), (5000, 5101)])
    assert work.kv_tokens == (10_000 + 128) / 2 + (5101 + 228) / 2
    assert work.attention_pairs == pytest.approx(100 * (5050 + 128) / 2, rel=0.01)


@pytest.mark.parametrize("context", [0, 8000])
@pytest.mark.parametrize(("target", "expected"), [(0.1, 0.1), (None, 4 * compute_seconds([(500, 501)] * 30))])
def test_prefill_budget_fills_the_target_itl_at_any_context_length(context, target, expected):
    budget = create_fitted_model(target).get_prefill_budget(
        [create_sequence(500)] * 30, create_sequence(context)
    )
    assert compute_seconds([(500, 501)] * 30 + [(context, context + budget)]) == pytest.approx(
        expected, rel=0.1
    )


def test_prefill_advances_even_if_the_target_itl_cannot_be_met():
    assert (
        create_fitted_model(0.001).get_prefill_budget([create_sequence(500)] * 30, create_sequence(0))
        == MIN_PREFILL_TOKENS
    )


@pytest.mark.parametrize("seed", range(5))
def test_draft_cost_is_predicted_from_short_prompts_only(seed):
    model, rng = CostModel(None), random.Random(seed)
    for spans in [(0, 45)], [(0, 70)], [(45, 46)], [(70, 71)], [(130, 131)], [(0, 40), (0, 50)]:
        model.record_step(StepWork.from_spans(spans), compute_seconds(spans) * rng.uniform(0.7, 1.3))
    extra = model.predict_seconds(StepWork.from_spans([(200, 208)])) - model.predict_seconds(
        StepWork.from_spans([(200, 201)])
    )
    assert 0.5 < extra / (compute_seconds([(200, 208)]) - compute_seconds([(200, 201)])) < 2


@pytest.mark.parametrize(("length", "itl_ratio"), [(200, 2), (2000, 4)])
def test_decode_server_uses_smaller_chunks_only_for_short_prompts(length, itl_ratio):
    model, decodes = create_fitted_model(None), [(500, 501)] * 30
    model.is_decode_server = True
    budget = model.get_prefill_budget(
        [create_sequence(500)] * 30, Sequence(0, TokenParams(max_tokens=1), [0] * length)
    )
    assert compute_seconds([*decodes, (0, budget)]) == pytest.approx(
        itl_ratio * compute_seconds(decodes), rel=0.1
    )
