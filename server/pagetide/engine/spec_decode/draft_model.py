"""Drafts with a smaller model, which samples with the sequence's own noise and so agrees as often as it can.

The draft model runs on a second executor, with its own KV cache. It computes a sequence only once drafts are
requested for it, and a sequence for which that cache has no blocks gets no drafts.
"""

import copy
import itertools
import time
from dataclasses import dataclass, field

from pagetide.engine.cost_model import MIN_TARGET_ITL, CostModel
from pagetide.engine.kv_cache.manager import KVCacheManager
from pagetide.engine.sequence import Sequence
from pagetide.engine.spec_decode.proposer import DecayingMean, DraftEstimate
from pagetide.executor.local import Executor
from pagetide.protocol.engine import EngineInfo
from pagetide.protocol.executor import SamplingInput, SchedulerOutput

PRIOR_ACCEPTANCE = 0.7
# However well recent requests were predicted, the next may be of another kind.
_MAX_INHERITED_ACCEPTANCE = 0.8
# Samples decay at each estimate, so drafting that has stopped is retried later.
_SEQUENCE_DECAY_FACTOR = 0.99
_ENGINE_DECAY_FACTOR = 0.999
# No samples arrive once drafting stops, so a few rejected tokens must not stop it.
_SEQUENCE_PRIOR_WEIGHT = 10
_ENGINE_PRIOR_WEIGHT = 64


@dataclass(slots=True)
class _DraftState:
    # The sequence as the draft model's cache sees it. They share `token_ids`, but not the computed count.
    shadow: Sequence
    is_admitted: bool = False
    unverified_draft: list[int] = field(default_factory=list)
    acceptance: DecayingMean = field(
        default_factory=lambda: DecayingMean(_SEQUENCE_DECAY_FACTOR, _SEQUENCE_PRIOR_WEIGHT)
    )


class DraftModelProposer:
    def __init__(
        self,
        executor: Executor,
        kv_cache: KVCacheManager,
        cost_model: CostModel,
        info: EngineInfo,
        relative_size: float,
        max_draft_length: int,
    ) -> None:
        """`cost_model` is the target model's. `kv_cache` and `info` are the draft model's."""
        self.executor, self._kv_cache, self._info = executor, kv_cache, info
        self._cost_model, self._relative_size = cost_model, relative_size
        self._max_draft_length = max_draft_length
        self._states: dict[Sequence, _DraftState] = {}
        self._finished_ids: list[int] = []
        self._acceptance = DecayingMean(_ENGINE_DECAY_FACTOR, _ENGINE_PRIOR_WEIGHT)
        self._relative_cost = DecayingMean(_ENGINE_DECAY_FACTOR)

    @property
    def relative_cost(self) -> float:
        return self._relative_cost.get_mean(self._relative_size)

    def reset_sequence(self, sequence: Sequence) -> None:
        if (state := self._states.pop(sequence, None)) and state.is_admitted:
            self._kv_cache.free_sequence(state.shadow)
            self._finished_ids.append(sequence.id)

    def estimate_draft(self, sequence: Sequence) -> DraftEstimate | None:
        if (state := self._states.get(sequence)) is None:
            state = self._states[sequence] = _DraftState(self._create_shadow(sequence))
        if state.unverified_draft:
            self._record_acceptance(state)
        for mean in state.acceptance, self._acceptance, self._relative_cost:
            mean.decay_samples()
        prior = min(self._acceptance.get_mean(PRIOR_ACCEPTANCE), _MAX_INHERITED_ACCEPTANCE)
        length = len(sequence.token_ids)
        probabilities = itertools.repeat(state.acceptance.get_mean(prior), self._info.max_model_len - length)
        return DraftEstimate(probabilities, length - 1 - state.shadow.num_computed_tokens)

    def propose_drafts(self, draft_lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        self._release_blocks()
        drafts: dict[Sequence, list[int]] = {}
        batch, sequences = self._schedule_prefills(list(draft_lengths))
        # A draft's last token is never computed, so it needs no slot.
        lengths = {
            s: 1 + self._kv_cache.reserve_draft_slots(self._states[s].shadow, draft_lengths[s] - 1)
            for s, chunk in zip(sequences, batch.sequences, strict=True)
            if chunk.do_sample
        }
        while sequences:
            self._extend_drafts(batch, sequences, drafts)
            batch, sequences = SchedulerOutput(), [s for s in drafts if len(drafts[s]) < lengths[s]]
            for sequence in sequences:
                self._schedule_draft(batch, self._states[sequence].shadow, drafts[sequence])
        for sequence, draft in drafts.items():
            self._states[sequence].unverified_draft = draft
        return drafts

    def _create_shadow(self, sequence: Sequence) -> Sequence:
        shadow = copy.copy(sequence)
        shadow.num_pending_tokens, shadow.is_new = 0, True
        shadow.next_logprob_position = shadow.num_prompt_tokens  # or it could not hit the prefix cache
        shadow.num_computed_tokens = self._kv_cache.find_cached_prefix(shadow).num_tokens
        return shadow

    def _release_blocks(self) -> None:
        for sequence in [each for each in self._states if each.table_row is None]:  # preempted
            self.reset_sequence(sequence)
        # Until its draft is verified, a sequence may yet compute its last token again.
        self._kv_cache.release_blocks(
            state.shadow
            for state in self._states.values()
            if state.is_admitted and not state.unverified_draft
        )

    def _record_acceptance(self, state: _DraftState) -> None:
        shadow, draft, state.unverified_draft = state.shadow, state.unverified_draft, []
        start = shadow.num_computed_tokens
        matches = [
            drafted == actual for drafted, actual in zip(draft, shadow.token_ids[start:], strict=False)
        ]
        num_accepted = [*matches, False].index(False)
        for mean in state.acceptance, self._acceptance:
            mean.add_samples(num_accepted, min(num_accepted + 1, len(matches)))
        # The draft's last token was never computed, and the sequence's last must be, for its logits.
        num_kept = min(num_accepted, len(draft) - 1) if self._kv_cache.keeps_draft_tokens else 0
        shadow.num_computed_tokens = min(start + num_kept, len(shadow.token_ids) - 1)
        self._kv_cache.cache_full_blocks(shadow)

    def _schedule_prefills(self, sequences: list[Sequence]) -> tuple[SchedulerOutput, list[Sequence]]:
        """A long prefill is chunked over several steps, so that no stream stalls."""
        seconds_per_token = max(self.relative_cost * self._cost_model.cost.per_token, 1e-9)
        # Enough for the tokens that the last drafts added.
        num_decode_tokens = 2 if self._kv_cache.keeps_draft_tokens else 1 + self._max_draft_length
        budget = max(num_decode_tokens * len(sequences), int(MIN_TARGET_ITL / seconds_per_token))
        budget = min(budget, self._info.max_num_batched_tokens)
        batch, scheduled_sequences = SchedulerOutput(), []
        for sequence in sorted(sequences, key=lambda s: self._states[s].shadow.num_uncomputed_tokens):
            state = self._states[sequence]
            if not budget or not self._allocate_slots(state):
                continue
            shadow, start = state.shadow, state.shadow.num_computed_tokens
            end = min(shadow.num_tokens, start + budget)
            state_access = self._kv_cache.map_tokens(shadow, start, end, batch.block_table_updates)
            batch.sequences.append(
                shadow.describe_chunk(start, end, state_access, do_sample=end == shadow.num_tokens)
            )
            scheduled_sequences.append(sequence)
            shadow.num_computed_tokens, shadow.is_new = end, False
            self._kv_cache.cache_full_blocks(shadow)
            budget -= end - start
        return batch, scheduled_sequences

    def _allocate_slots(self, state: _DraftState) -> bool:
        if state.is_admitted:
            return self._kv_cache.allocate_slots(state.shadow)
        prefix = self._kv_cache.find_cached_prefix(state.shadow)
        state.shadow.num_computed_tokens = prefix.num_tokens
        state.is_admitted = self._kv_cache.can_admit(state.shadow, prefix)
        if state.is_admitted:
            self._kv_cache.admit_sequence(state.shadow, prefix)
        return state.is_admitted

    def _schedule_draft(self, batch: SchedulerOutput, shadow: Sequence, draft: list[int]) -> None:
        """Compute the draft's last token. A recurrent state has none of the draft, so it takes them all."""
        token_ids = draft[-1:] if self._kv_cache.keeps_draft_tokens else draft.copy()
        end = len(shadow.token_ids) + len(draft)
        start = end - len(token_ids)
        state_access = self._kv_cache.map_tokens(shadow, start, end, batch.block_table_updates, is_draft=True)
        chunk = shadow.describe_chunk(start, end, state_access, do_sample=True)
        batch.sequences.append(chunk._replace(token_ids=token_ids))

    def _extend_drafts(
        self, batch: SchedulerOutput, sequences: list[Sequence], drafts: dict[Sequence, list[int]]
    ) -> None:
        """Run one step of the draft model on `sequences`, and append its tokens to `drafts`."""
        start_time = time.monotonic()
        sampling = SamplingInput(finished_ids=self._finished_ids)
        self._finished_ids = []
        sampling_sequences, batch_end = [], 0
        for sequence, chunk in zip(sequences, batch.sequences, strict=True):
            batch_end += chunk.end - chunk.start
            if chunk.do_sample:
                sampling.samples.append(
                    sequence.create_sample_request(batch_end - 1, tuple(drafts.get(sequence, ())))
                )
                sampling_sequences.append(sequence)
        self.executor.execute_model(batch)
        token_ids = self.executor.sample_draft_tokens(sampling)
        for sequence, token_id in zip(sampling_sequences, token_ids, strict=True):
            drafts.setdefault(sequence, []).append(token_id)
        if token_ids:
            work = self._cost_model.compute_work((chunk.start, chunk.end) for chunk in batch.sequences)
            relative_cost = (time.monotonic() - start_time) / self._cost_model.predict_seconds(work)
            # Clamped, so that one stall, such as a page fault, does not end drafting.
            self._relative_cost.add_samples(min(relative_cost, 2 * self.relative_cost))
