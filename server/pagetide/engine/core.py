"""The engine loop: schedule, execute, sample, and update the sequences."""

import math
import random
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pagetide.config.engine import EngineConfig
from pagetide.engine.cost_model import CostModel, StepWork
from pagetide.engine.kv_cache.block_transfer import BlockTransfer
from pagetide.engine.kv_cache.manager import KVCacheManager
from pagetide.engine.scheduler import Scheduler, SchedulerLimits
from pagetide.engine.sequence import Sequence
from pagetide.engine.spec_decode.speculator import create_speculator
from pagetide.engine.startup import start_executors
from pagetide.engine.structured_output import MASK_TIMEOUT, StructuredOutputManager
from pagetide.protocol.engine import EngineStats, NewSequence, SequenceOutput, StepResult
from pagetide.protocol.executor import (
    ModelOutput,
    PromptLogprobsRequest,
    SampledTokens,
    SamplingInput,
    ScheduledSequence,
    SchedulerOutput,
)
from pagetide_kernels import Kernels

NON_FINITE_LOGITS_ERROR = (
    "The model returned non-finite logits (NaN or infinity). "
    "The checkpoint may be corrupt, or its activations may overflow this --dtype."
)


class _StepInFlight(NamedTuple):
    """A step whose output the host has not read."""

    work: StepWork
    start_time: float
    wait_for_output: Callable[[], ModelOutput]
    is_draft_planned: bool  # drafts depend on its tokens, so the next step cannot overlap it


class Engine:
    def __init__(
        self,
        config: EngineConfig,
        kernels: Kernels | None = None,
        on_failure: Callable[[str], None] | None = None,
    ) -> None:
        """If another rank dies, `on_failure` gets the cause on another thread, and steps then raise."""
        self.executor, draft_executor, self.info = start_executors(config, kernels, on_failure)
        info = self.info
        # Asynchronous scheduling: a GPU gets its next step before the host reads the previous one.
        self.overlaps_steps = info.device != "cpu"
        self.cost_model = CostModel(
            config.target_itl_ms and config.target_itl_ms / 1000, self.executor.worker.shard_config
        )
        self._kv_cache = KVCacheManager(
            self.executor.kv_cache_layout,
            info.num_blocks,
            info.max_num_batched_tokens,
            enable_prefix_caching=config.enable_prefix_caching,
        )
        limits = SchedulerLimits(
            info.max_num_seqs,
            info.max_num_batched_tokens,
            config.max_num_partial_prefills,
            config.enable_chunked_prefill,
        )
        self._scheduler = Scheduler(self._kv_cache, limits, self.cost_model.get_prefill_budget)
        self._structured_output = StructuredOutputManager(info.vocab_size, info.max_num_seqs)
        self._speculator = create_speculator(
            config.speculative_config, self._scheduler, self.cost_model, self.executor, draft_executor, info
        )
        self.block_transfer = BlockTransfer(self._scheduler, self.executor)

        self._in_flight: _StepInFlight | None = None
        self._finished_ids: list[int] = []  # since the last `SamplingInput`
        self._seed_generator = random.Random(config.seed)
        self._busy_until = self._busy_seconds = 0.0
        self._num_draft_tokens = self._num_accepted_tokens = self._num_corrupted = 0

    @property
    def has_work(self) -> bool:
        return bool(self._scheduler.sequences) or self._in_flight is not None

    def add_sequence(self, request: NewSequence) -> None:
        seed = self._seed_generator.getrandbits(64) if request.params.seed is None else request.params.seed
        self._scheduler.add_sequence(Sequence.from_request(request, seed))

    def abort_sequence(self, sequence_id: int) -> None:
        if sequence := self._scheduler.sequences.get(sequence_id):
            self._finish_sequence(sequence)

    def step(self) -> StepResult:
        self.executor.check_health()
        if self._in_flight and self._in_flight.is_draft_planned:
            return StepResult(self._read_step_in_flight())
        start_time = time.monotonic()
        batch = self._scheduler.schedule()
        if not batch.sequences:
            if self._in_flight is None:
                time.sleep(MASK_TIMEOUT)  # every sequence is waiting for a grammar mask
            return StepResult(self._read_step_in_flight())
        is_draft_planned = self._add_drafts(batch, start_time)
        self._structured_output.start_masks(batch, self._scheduler.sequences)

        self.executor.execute_model(batch)
        outputs = self._read_step_in_flight()
        wait_for_output = self.executor.sample_tokens(self._create_sampling_input(batch))

        work = self.cost_model.compute_work((each.start, each.end) for each in batch.sequences)
        self._in_flight = _StepInFlight(work, start_time, wait_for_output, is_draft_planned)
        return StepResult(outputs if self.overlaps_steps else self._read_step_in_flight(), work.tokens)

    def get_stats(self) -> EngineStats:
        scheduler = self._scheduler
        return EngineStats(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            kv_cache_usage=self._kv_cache.usage,
            num_waiting_tokens=scheduler.num_waiting_tokens,
            num_prefill_tokens=sum(
                max(0, s.num_prompt_tokens - s.num_computed_tokens) for s in scheduler.running
            ),
            step_cost=self.cost_model.cost,
            expert_seconds=self.cost_model.expert_seconds,
            busy_seconds=self._busy_seconds,
            num_preemptions=scheduler.num_preemptions,
            prefix_cache_queries=scheduler.prefix_cache_queries,
            prefix_cache_hits=scheduler.prefix_cache_hits,
            num_draft_tokens=self._num_draft_tokens,
            num_accepted_tokens=self._num_accepted_tokens,
            num_corrupted=self._num_corrupted,
            transfers=self.block_transfer.stats,
        )

    def _add_drafts(self, batch: SchedulerOutput, start_time: float) -> bool:
        """Returns whether drafts are planned. They are added only once the host has every earlier token."""
        if not self._speculator:
            return False
        draft_lengths = self._speculator.plan_drafts(batch, self.overlaps_steps)
        if draft_lengths and self._in_flight is None:
            self._scheduler.add_drafts(batch, self._speculator.propose_drafts(draft_lengths))
            self._num_draft_tokens += sum(len(each.draft_token_ids) for each in batch.sequences)
            self._record_busy_time(start_time)  # the cost model is not charged for drafting
        return bool(draft_lengths)

    def _create_sampling_input(self, batch: SchedulerOutput) -> SamplingInput:
        sampling = SamplingInput(finished_ids=self._finished_ids)
        self._finished_ids = []
        sequences = self._scheduler.sequences
        bitmasks = self._structured_output.collect_masks(batch, sequences)
        batch_end = 0
        for scheduled in batch.sequences:
            batch_start, batch_end = batch_end, batch_end + scheduled.end - scheduled.start
            if (sequence := sequences.get(scheduled.sequence_id)) is None:
                continue  # the previous step finished it
            if sequence.needs_prompt_logits:
                sampling.prompt_logprobs += self._request_prompt_logprobs(sequence, scheduled, batch_start)
            if scheduled.do_sample:
                # One sample after the sequence's last token, and one after each draft token.
                draft = scheduled.draft_token_ids
                for count, bitmask in enumerate(bitmasks.get(sequence, [None] * (len(draft) + 1))):
                    batch_index = batch_end - len(draft) - 1 + count
                    sampling.samples.append(
                        sequence.create_sample_request(batch_index, draft[:count], bitmask)
                    )
        return sampling

    def _request_prompt_logprobs(
        self, sequence: Sequence, scheduled: ScheduledSequence, batch_start: int
    ) -> Iterator[PromptLogprobsRequest]:
        """Each request has at most `max_num_seqs` targets, which bounds the memory of its logits."""
        assert sequence.params.prompt_logprobs is not None
        # The hidden state at one position predicts the token at the next.
        end = min(scheduled.end + 1, sequence.num_prompt_tokens)
        while (start := sequence.next_logprob_position) < end:
            targets = sequence.token_ids[start : min(start + self.info.max_num_seqs, end)]
            batch_index = batch_start + start - 1 - scheduled.start
            sequence.next_logprob_position += len(targets)
            yield PromptLogprobsRequest(sequence.id, batch_index, targets, sequence.params.prompt_logprobs)

    def _read_step_in_flight(self) -> list[SequenceOutput]:
        """Wait for the step in flight, if any, and append its tokens to their sequences."""
        step, self._in_flight = self._in_flight, None
        if step is None:
            return []
        output = step.wait_for_output()
        self.executor.check_health()
        self.cost_model.record_step(step.work, self._record_busy_time(step.start_time))
        sequences = self._scheduler.sequences
        for sequence_id, logprobs in output.prompt_logprobs.items():
            if sequence := sequences.get(sequence_id):
                sequence.prompt_logprobs += logprobs
                sequence.is_corrupted |= any(math.isnan(each.logprob) for each in logprobs)
        return [
            self._append_tokens(sequence, sampled)
            for sampled in output.sampled
            if (sequence := sequences.get(sampled.sequence_id))
        ]

    def _append_tokens(self, sequence: Sequence, sampled: SampledTokens) -> SequenceOutput:
        if sequence.is_corrupted or not sampled.has_finite_logits:
            self._num_corrupted += 1
            self._kv_cache.evict_sequence(sequence)  # a NaN also corrupts the earlier tokens of its chunk
            sequence.error = NON_FINITE_LOGITS_ERROR
        if sequence.error:
            self._finish_sequence(sequence)
            return SequenceOutput(sequence.id, [], "error", sequence.error)

        token_ids = sampled.token_ids
        if accepted := token_ids[:-1]:
            self._scheduler.accept_draft_tokens(sequence, accepted)
            self._num_accepted_tokens += len(accepted)
        finish_reason = sequence.append_token(token_ids[-1])
        output = SequenceOutput(sequence.id, token_ids, finish_reason, logprobs=sampled.logprobs or None)
        if sequence.num_output_tokens == sequence.num_resumed_tokens + len(token_ids):
            assert sequence.admission_time is not None
            output.cached_tokens = sequence.num_cached_tokens
            output.queue_seconds = sequence.admission_time - sequence.arrival_time
            if sequence.params.prompt_logprobs is not None:
                output.prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, []
        if finish_reason:
            self._finish_sequence(sequence)
        else:
            self._structured_output.accept_tokens(sequence, token_ids)
        return output

    def _finish_sequence(self, sequence: Sequence) -> None:
        self._scheduler.finish_sequence(sequence)
        self._finished_ids.append(sequence.id)
        if self._speculator:
            self._speculator.proposer.reset_sequence(sequence)

    def _record_busy_time(self, start_time: float) -> float:
        """Returns the seconds since `start_time` that were not yet counted."""
        now = time.monotonic()
        seconds, self._busy_until = now - max(start_time, self._busy_until), now
        self._busy_seconds += seconds
        return seconds
