"""Which sequences each step runs, and how many tokens each gets."""

import pytest

from tests.support.scheduler import add_sequence, create_scheduler, run_step

pytestmark = pytest.mark.unit


def test_decodes_and_prefills_share_a_step():
    scheduler = create_scheduler()
    decoding = add_sequence(scheduler, [1] * 5)
    run_step(scheduler)
    long = add_sequence(scheduler, [2] * 500)
    assert run_step(scheduler) == {decoding: 1, long: 99}


def test_prefill_budget_applies_only_while_a_sequence_decodes():
    scheduler = create_scheduler(prefill_budget=20)
    first = add_sequence(scheduler, [1] * 100)
    assert run_step(scheduler) == {first: 100}
    second = add_sequence(scheduler, [2] * 100)
    assert run_step(scheduler) == {first: 1, second: 20}


def test_short_prompt_does_not_wait_for_long_prefills():
    scheduler = create_scheduler()
    long, _also_long = add_sequence(scheduler, [1] * 3000), add_sequence(scheduler, [2] * 3000)
    assert run_step(scheduler) == {long: 100}
    short = add_sequence(scheduler, [3] * 70)
    assert run_step(scheduler) == {long: 50, short: 50}
    assert run_step(scheduler) == {long: 80, short: 20}


def test_one_partial_prefill_enforces_arrival_order():
    scheduler = create_scheduler(max_num_partial_prefills=1)
    long, _short = add_sequence(scheduler, [1] * 3000), add_sequence(scheduler, [3] * 70)
    assert run_step(scheduler) == {long: 100}


def test_without_chunked_prefill_a_prompt_waits_until_it_fits_in_one_step():
    scheduler = create_scheduler(enable_chunked_prefill=False)
    first, second = add_sequence(scheduler, [1] * 60), add_sequence(scheduler, [2] * 60)
    assert run_step(scheduler) == {first: 60}
    assert run_step(scheduler) == {first: 1, second: 60}


def test_prefix_shared_by_simultaneous_requests_is_computed_once():
    scheduler = create_scheduler()
    sequences = [add_sequence(scheduler, [1] * 320 + [n] * 5) for n in range(2, 8)]
    num_prefilled = 0
    while not all(sequence.num_output_tokens for sequence in sequences):
        num_prefilled += sum(count for count in run_step(scheduler).values() if count > 1)
    assert num_prefilled == 320 + 6 * 5


@pytest.mark.parametrize("limit", [{"max_num_seqs": 2}, {"num_blocks": 6}], ids=["slots", "blocks"])
@pytest.mark.parametrize(("priority", "preempts"), [(0, True), (1, False), (2, False)])
def test_request_preempts_only_strictly_lower_priority(limit, priority, preempts):
    scheduler = create_scheduler(**limit)
    first, second = (add_sequence(scheduler, [token] * 20, priority=1) for token in (1, 2))
    run_step(scheduler)
    third = add_sequence(scheduler, [3] * 20, priority=priority)
    assert run_step(scheduler).keys() == ({first, third} if preempts else {first, second})
