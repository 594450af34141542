"""Chooses each sequence's draft length: the tokens that raise the step's expected tokens per second."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from pagetide.config.speculative import MAX_STEP_DRAFT_TOKENS, SpeculativeConfig
from pagetide.engine.cost_model import CostModel
from pagetide.engine.kv_cache.manager import KVCacheManager
from pagetide.engine.scheduler import Scheduler
from pagetide.engine.sequence import Sequence
from pagetide.engine.spec_decode.draft_model import DraftModelProposer
from pagetide.engine.spec_decode.ngram import NgramProposer
from pagetide.engine.spec_decode.proposer import DraftEstimate, Proposer
from pagetide.executor.local import Executor
from pagetide.protocol.engine import EngineInfo
from pagetide.protocol.executor import SchedulerOutput

# The predicted speedup that drafts need, since the cost model omits the host's work on them.
# With overlapped steps, a step with drafts also leaves the device idle while the host reads it.
MIN_SPEEDUP = 1.03
MIN_SPEEDUP_WITH_OVERLAP = 1.15
# A batch shares the cost of each drafting pass. At a small speedup one sequence's rejections stop drafting
# for all, and the draft model's prefills are wasted.
PREFILL_SPEEDUP_MARGIN = 0.07
# A sequence is expected to generate as many tokens again as it has, and at least this many.
MIN_EXPECTED_TOKENS = 64


class _DraftToken(NamedTuple):
    """A token that could be drafted."""

    acceptance_probability: float  # of it and all earlier draft tokens
    added_seconds: float
    sequence: Sequence
    draft_length: int  # of the draft that ends with it


class Speculator:
    def __init__(
        self, proposer: Proposer, max_draft_length: int, scheduler: Scheduler, cost_model: CostModel
    ) -> None:
        self.proposer = proposer
        self._max_draft_length = max_draft_length
        self._scheduler = scheduler
        self._cost_model = cost_model

    def plan_drafts(self, batch: SchedulerOutput, overlaps_steps: bool) -> dict[Sequence, int]:
        """The length of each draft that is predicted to raise throughput."""
        sequences, is_decode_only = self._scheduler.sequences, True
        for scheduled in batch.sequences:
            sequence = sequences[scheduled.sequence_id]
            if scheduled.is_new:
                self.proposer.reset_sequence(sequence)
            num_new_tokens = scheduled.end - max(scheduled.start, sequence.accepted_end)
            is_decode_only &= scheduled.do_sample and num_new_tokens == 1
        if not is_decode_only:  # a step with prefill is already compute-bound
            return {}
        estimates = {
            sequence: estimate
            for scheduled in batch.sequences
            if (estimate := self.proposer.estimate_draft(sequence := sequences[scheduled.sequence_id]))
        }
        if not estimates:
            return {}
        batch_size = len(batch.sequences)
        step_seconds = self._cost_model.predict_seconds(
            self._cost_model.compute_work((s.start, s.end) for s in batch.sequences)
        )
        tokens = [
            token
            for sequence, estimate in estimates.items()
            for token in self._list_candidates(sequence, estimate, seconds_saved=step_seconds / batch_size)
        ]
        tokens.sort(key=attrgetter("acceptance_probability"), reverse=True)
        del tokens[min(MAX_STEP_DRAFT_TOKENS, self._scheduler.count_draft_budget(batch)) :]
        min_speedup = MIN_SPEEDUP_WITH_OVERLAP if overlaps_steps else MIN_SPEEDUP
        if batch_size > 1 and any(estimate.num_uncomputed_tokens > 1 for estimate in estimates.values()):
            min_speedup += PREFILL_SPEEDUP_MARGIN
        count = self._choose_token_count(tokens, batch_size, step_seconds, min_speedup)
        return {token.sequence: token.draft_length for token in tokens[:count]}

    def propose_drafts(self, draft_lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Shortens each draft to the KV slots that are free. Call once the host has every earlier token."""
        reserve_slots = self._scheduler.kv_cache.reserve_draft_slots
        reserved = {sequence: reserve_slots(sequence, length) for sequence, length in draft_lengths.items()}
        return self.proposer.propose_drafts(
            {sequence: length for sequence, length in reserved.items() if length}
        )

    def _list_candidates(
        self, sequence: Sequence, estimate: DraftEstimate, seconds_saved: float
    ) -> Iterator[_DraftToken]:
        """The tokens that may raise throughput, if each accepted one saves `seconds_saved`."""
        cost, relative_cost, context = (
            self._cost_model.cost,
            self.proposer.relative_cost,
            sequence.num_computed_tokens,
        )
        verify_seconds = cost.per_token + cost.per_attention_pair * context
        decode_seconds = cost.per_sequence + cost.per_token + cost.per_kv_token * context
        # Like a sequence, each draft token needs its own logits.
        token_seconds = verify_seconds + cost.per_sequence + relative_cost * decode_seconds
        num_remaining = sequence.max_num_tokens - context
        # The proposer's prefill is amortized over the tokens that the sequence is expected to generate.
        num_expected = min(num_remaining + 1, max(MIN_EXPECTED_TOKENS, sequence.num_output_tokens))
        prefill_seconds = relative_cost * verify_seconds * estimate.num_uncomputed_tokens / num_expected
        recompute_seconds = 0.0 if self._scheduler.kv_cache.keeps_draft_tokens else verify_seconds
        probability = 1.0
        probabilities = islice(estimate.acceptance_probabilities, min(self._max_draft_length, num_remaining))
        for length, next_probability in enumerate(probabilities, 1):
            probability *= next_probability
            added_seconds = token_seconds + prefill_seconds * (probability + (length == 1))
            added_seconds += probability * recompute_seconds
            if probability * seconds_saved <= added_seconds:
                return
            yield _DraftToken(probability, added_seconds, sequence, length)

    def _choose_token_count(
        self, tokens: list[_DraftToken], expected_tokens: float, seconds: float, min_speedup: float
    ) -> int:
        """How many `tokens` minimize the time per token. Without any, `expected_tokens` take `seconds`."""
        predict_expert_seconds, batch_size = self._cost_model.predict_expert_seconds, expected_tokens
        shared_seconds = self._cost_model.cost.per_step + predict_expert_seconds(batch_size)
        seconds_per_pass = self.proposer.relative_cost * shared_seconds
        best_count, num_passes, best_seconds_per_token = 0, 0, seconds / expected_tokens / min_speedup
        for count, token in enumerate(tokens, 1):
            expected_tokens += token.acceptance_probability
            seconds += token.added_seconds
            seconds += predict_expert_seconds(batch_size + count) - predict_expert_seconds(
                batch_size + count - 1
            )
            num_passes = max(num_passes, token.draft_length)
            seconds_per_token = (seconds + num_passes * seconds_per_pass) / expected_tokens
            if seconds_per_token < best_seconds_per_token:
                best_count, best_seconds_per_token = count, seconds_per_token
        return best_count


def create_speculator(
    config: SpeculativeConfig | None,
    scheduler: Scheduler,
    cost_model: CostModel,
    target: Executor,
    draft: Executor | None,
    info: EngineInfo,
) -> Speculator | None:
    if config is None:
        return None
    proposer: Proposer
    if draft is None:
        proposer = NgramProposer(*config.lookup_range)
    else:
        draft_config, target_config = draft.worker.shard_config, target.worker.shard_config
        draft_info = replace(draft.info, max_model_len=min(info.max_model_len, draft_config.max_positions))
        kv_cache = KVCacheManager(
            draft.kv_cache_layout,
            draft_info.num_blocks,
            draft_info.max_num_batched_tokens,
            enable_prefix_caching=scheduler.kv_cache.enable_prefix_caching,
        )
        relative_size = draft_config.num_active_parameters / target_config.num_active_parameters
        proposer = DraftModelProposer(
            draft, kv_cache, cost_model, draft_info, relative_size, config.max_draft_length
        )
    return Speculator(proposer, config.max_draft_length, scheduler, cost_model)
