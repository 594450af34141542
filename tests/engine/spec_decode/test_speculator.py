"""When drafting is predicted to pay."""

from types import SimpleNamespace

import pytest

from pagetide.engine.cost_model import CostModel
from pagetide.engine.spec_decode.proposer import DraftEstimate
from pagetide.engine.spec_decode.speculator import Speculator
from pagetide.protocol.engine import StepCost
from tests.support.scheduler import add_sequence, create_scheduler, run_step

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("batch_size", "acceptance", "num_uncomputed", "expected_drafts"),
    [(1, 0.6, 40, 1), (4, 0.6, 0, 4), (4, 0.6, 40, 0), (4, 0.9, 40, 4), (1, 0.5, 0, 0)],
)
def test_batch_prefills_the_draft_model_only_for_a_clear_speedup(
    batch_size, acceptance, num_uncomputed, expected_drafts
):
    cost_model = CostModel(None)
    cost_model.cost = StepCost(per_step=1)
    estimate = DraftEstimate([acceptance], num_uncomputed)
    proposer = SimpleNamespace(relative_cost=0.5, estimate_draft=lambda _: estimate)
    scheduler = create_scheduler(max_num_batched_tokens=200)
    for token_id in range(batch_size):
        add_sequence(scheduler, [token_id] * 40)
    run_step(scheduler)
    speculator = Speculator(proposer, 4, scheduler, cost_model)
    assert len(speculator.plan_drafts(scheduler.schedule(), overlaps_steps=False)) == expected_drafts
