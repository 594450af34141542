"""Drives the KV cache manager and the scheduler with random traffic, over a model of the cache's contents.

Like a worker, the model learns block tables only from `SchedulerOutput`. Each slot records the group, salt
and tokens that it was computed from, and a step checks every slot that it attends to. So a block that is
wrongly shared, freed, evicted or overwritten fails the test where it would corrupt a result. Each
page of a recurrent state records the same, and a load must find exactly the tokens before its chunk.
"""

import zlib
from collections import Counter
from concurrent.futures import Future

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pagetide.protocol.engine import TokenParams
from pagetide.protocol.executor import LIVE_STATE_INDEX, StateAccess
from pagetide.protocol.kv_cache import NUM_STATE_INDICES, AttentionSpec
from tests.support.scheduler import add_sequence, create_layout, create_scheduler

pytestmark = pytest.mark.unit

STOP_TOKEN = 3


def predict_token(history):
    return zlib.crc32(bytes(history)) % 13 % 4


class SimulatedEngine:
    def __init__(self, overlaps_steps, max_draft_length, capacity, num_extra_blocks, layout, **options):
        """The pool has only `num_extra_blocks` more than start-up requires for `capacity` tokens."""
        num_blocks = layout.count_peak_blocks(capacity, options["max_num_batched_tokens"]) + num_extra_blocks
        self.scheduler = create_scheduler(num_blocks, layout=layout, **options)
        self.kv_cache, self.limits = self.scheduler.kv_cache, self.scheduler.limits
        self.layout, self.capacity = layout, capacity
        self.attention_specs = {
            i: s for i, s in enumerate(layout.group_specs) if isinstance(s, AttentionSpec)
        }
        self.state_pages = {index: count for index, count in enumerate(layout.count_columns(0)) if count}
        self.overlaps_steps = overlaps_steps
        self.max_draft_length = 0 if overlaps_steps else max_draft_length
        self.block_tables, self.slots, self.pending_tokens, self.unfinished = {}, {}, {}, []

    def add_request(self, prompt, max_tokens, priority, cache_salt, stop_token_ids):
        capacity = self.capacity
        if not self.limits.enable_chunked_prefill:
            capacity = min(capacity, self.limits.max_num_batched_tokens)
        prompt = prompt[: capacity - 1]
        params = TokenParams(
            max_tokens=min(max_tokens, capacity - len(prompt)), stop_token_ids=stop_token_ids
        )
        self.unfinished.append(
            add_sequence(self.scheduler, prompt, params, priority=priority, cache_salt=cache_salt)
        )

    def abort_request(self, index):
        if self.unfinished:
            self.scheduler.finish_sequence(self.unfinished.pop(index % len(self.unfinished)))

    def step(self, deferred_row=None):
        """The sequence in `deferred_row` does not sample, as if its grammar mask were late."""
        batch = self.scheduler.schedule()
        if self.max_draft_length and batch.sequences:
            max_length = self.scheduler.count_draft_budget(batch) // len(batch.sequences)
            self.scheduler.add_drafts(batch, dict(self.propose_draft(s, max_length) for s in batch.sequences))
        scheduled = batch.sequences
        assert sum(s.end - s.start for s in scheduled) <= self.limits.max_num_batched_tokens
        assert len({s.table_row for s in scheduled}) == len(scheduled) <= self.limits.max_num_seqs
        assert self.limits.enable_chunked_prefill or all(s.do_sample for s in scheduled)
        assert scheduled or self.pending_tokens or not self.unfinished, "there is work, and no progress"
        sampled = self.execute_batch(batch)
        self.append_pending_tokens()
        for sequence in [each for each in sampled if each.table_row == deferred_row is not None]:
            sequence.defer_sampling(until=Future())
            sequence.blocked_on.set_result(None)
            del sampled[sequence]
        self.pending_tokens = sampled
        if not self.overlaps_steps:
            self.append_pending_tokens()
        self.check_accounting()

    def propose_draft(self, scheduled, max_length):
        """Correct for a few tokens, or for none."""
        sequence, draft = self.scheduler.sequences[scheduled.sequence_id], []
        if scheduled.do_sample:
            length = min(max_length, self.max_draft_length, sequence.max_num_tokens - scheduled.end)
            for _ in range(self.kv_cache.reserve_draft_slots(sequence, length)):
                history = sequence.token_ids + draft
                draft.append(predict_token(history) ^ (sum(history) % 4 == 0))
        return sequence, draft

    def get_history(self, scheduled):
        sequence = self.scheduler.sequences[scheduled.sequence_id]
        return [*sequence.token_ids, *self.pending_tokens.get(sequence, ()), *scheduled.draft_token_ids]

    def list_expected_slots(self, scheduled, group_index, start):
        salt, history = (
            self.scheduler.sequences[scheduled.sequence_id].cache_salt,
            self.get_history(scheduled),
        )
        block_size = self.attention_specs[group_index].get_block_size(self.layout.block_bytes)
        for position in range(start, scheduled.end):
            column, offset = divmod(position, block_size)
            block_id = self.block_tables[group_index, scheduled.table_row, column]
            yield (block_id, offset), (group_index, salt, history[: position + 1])

    def list_expected_pages(self, scheduled, state_index, position):
        assert state_index < NUM_STATE_INDICES
        salt = self.scheduler.sequences[scheduled.sequence_id].cache_salt
        for group_index, count in self.state_pages.items():
            for page in range(count):
                block_id = self.block_tables[group_index, scheduled.table_row, state_index * count + page]
                yield block_id, (group_index, page, salt, self.get_history(scheduled)[:position])

    def execute_states(self, batch, ref_counts):
        """A kernel may run the sequences in any order, so none may load what another stores."""
        loaded, stored = {}, {}
        for scheduled in batch.sequences:
            verified_end = scheduled.end - len(scheduled.draft_token_ids)
            default_load = LIVE_STATE_INDEX if scheduled.start else None
            default = StateAccess(default_load, False, ((verified_end, LIVE_STATE_INDEX),))
            load_index, is_repeated, stores = scheduled.state_access or default
            load_position = scheduled.start + is_repeated
            assert (load_index is None) == (load_position == 0)
            if load_position:
                for block_id, content in self.list_expected_pages(scheduled, load_index, load_position):
                    assert self.slots[block_id, 0] == content
                    assert ref_counts[block_id]
                    loaded[block_id] = scheduled.table_row
            assert len(dict(stores)) == len(stores)
            for position, state_index in stores:
                assert scheduled.start < position <= verified_end
                for block_id, content in self.list_expected_pages(scheduled, state_index, position):
                    assert block_id not in stored
                    assert ref_counts[block_id] == 1
                    stored[block_id] = scheduled.table_row, content
        for block_id, (row, content) in stored.items():
            assert loaded.get(block_id, row) == row
            self.slots = {slot: value for slot, value in self.slots.items() if slot[0] != block_id}
            self.slots[block_id, 0] = content

    def execute_batch(self, batch):
        for group_index, row, first_column, block_ids in batch.block_table_updates:
            self.block_tables |= {(group_index, row, c): b for c, b in enumerate(block_ids, first_column)}
        ref_counts = self.count_references()
        if self.state_pages:
            self.execute_states(batch, ref_counts)
        for scheduled in batch.sequences:
            assert scheduled.start < scheduled.end
            known = self.get_history(scheduled)[scheduled.start : scheduled.end]
            assert scheduled.token_ids in ((known, known[:-1]) if self.overlaps_steps else (known,))
            for group_index in self.attention_specs:
                written = dict(self.list_expected_slots(scheduled, group_index, scheduled.start))
                for slot, content in written.items():  # a deferred token rewrites a block that may be shared
                    assert ref_counts[slot[0]] == 1 or self.slots[slot] == content
                self.slots |= written
        sampled = {}
        for scheduled in batch.sequences:
            for group_index, spec in self.attention_specs.items():
                window = getattr(spec, "sliding_window", None)
                first_attended = max(0, scheduled.start + 1 - window) if window else 0
                for slot, content in self.list_expected_slots(scheduled, group_index, first_attended):
                    assert self.slots[slot] == content
            if scheduled.do_sample:
                draft = scheduled.draft_token_ids
                history = self.get_history(scheduled)[: scheduled.end - len(draft)]
                token_ids = sampled[self.scheduler.sequences[scheduled.sequence_id]] = []
                while tuple(token_ids) == draft[: len(token_ids)]:
                    token_ids.append(predict_token(history + token_ids))
        return sampled

    def append_pending_tokens(self):
        for sequence, (*accepted, token_id) in self.pending_tokens.items():
            if sequence in self.unfinished:
                if accepted:
                    self.scheduler.accept_draft_tokens(sequence, accepted)
                assert token_id == predict_token(sequence.token_ids)
                if sequence.append_token(token_id):
                    self.abort_request(self.unfinished.index(sequence))
        self.pending_tokens = {}

    def count_references(self):
        tables = [table for s in self.scheduler.running for table in self.kv_cache.get_block_tables(s)]
        return Counter(block_id for table in tables for block_id in table.block_ids)

    def check_accounting(self):
        running, waiting, pool = self.scheduler.running, self.scheduler.waiting, self.kv_cache.pool
        assert Counter(running + waiting) == Counter(self.unfinished)
        assert pool.num_free_blocks == pool.num_blocks - len(self.count_references())
        assert self.scheduler.num_waiting_tokens == sum(sequence.num_prompt_tokens for sequence in waiting)


# Prompts branch off a few prefixes, so that prefixes are often shared.
prompts = st.builds(
    lambda token_id, length, suffix: [token_id] * length + suffix,
    st.integers(0, 1),
    st.integers(0, 30),
    st.lists(st.integers(0, 2), min_size=1, max_size=6),
)
arrivals = st.tuples(
    st.just("add_request"),
    prompts,
    st.integers(1, 20),
    st.sampled_from([0, 0, 0, -1, 1]),
    st.sampled_from(["", "", "tenant"]),
    st.sampled_from([frozenset(), frozenset([STOP_TOKEN])]),
)
events = st.one_of(
    arrivals,
    st.just(("step",)),
    st.tuples(st.just("step"), st.integers(0, 2)),
    st.tuples(st.just("abort_request"), st.integers(0, 9)),
)
attention_windows = st.lists(st.none() | st.integers(1, 9), min_size=1, max_size=3)
block_size_factors = st.lists(st.integers(1, 3), max_size=3)
attention_layouts = st.builds(create_layout, st.integers(1, 4), attention_windows, block_size_factors)
hybrid_layouts = st.builds(
    create_layout,
    st.integers(1, 4),
    st.sampled_from([(None,), ()]) | attention_windows,
    block_size_factors,
    st.lists(st.integers(1, 2), min_size=1, max_size=2),
)


@st.composite
def generate_options(draw):
    max_num_seqs = draw(st.integers(1, 6))
    return {
        "max_num_seqs": max_num_seqs,
        "max_num_batched_tokens": max_num_seqs + draw(st.integers(1, 24)),
        "max_num_partial_prefills": draw(st.integers(1, 4)),
        "enable_prefix_caching": draw(st.sampled_from([True, True, True, False])),
        "enable_chunked_prefill": draw(st.booleans()),
        "capacity": draw(st.integers(2, 60)),
        "num_extra_blocks": draw(st.sampled_from([0, 5, 20, 100])),
        "layout": draw(attention_layouts | hybrid_layouts),
        "prefill_budget": draw(st.integers(1, 30)),
        "overlaps_steps": draw(st.booleans()),
        "max_draft_length": draw(st.sampled_from([0, 2, 7])),
    }


@settings(max_examples=800, derandomize=True, deadline=None, database=None)
@given(generate_options(), st.lists(events, min_size=12, max_size=60))
def test_blocks_hold_the_expected_kv_and_states_and_every_request_finishes(options, script):
    engine = SimulatedEngine(**options)
    for method, *arguments in script:
        getattr(engine, method)(*arguments)
    for _ in range(5000):
        if engine.unfinished:
            engine.step()
    assert not engine.unfinished
    pool = engine.kv_cache.pool
    assert pool.num_free_blocks == pool.num_blocks
    assert sorted(pool.allocate_blocks(pool.num_blocks)) == list(range(pool.num_blocks))
