"""Runs the model on a scheduler's output, and samples from its hidden states."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from pagetide.layers.context import ForwardContext
from pagetide.models.loader import CausalLM
from pagetide.protocol.engine import EngineInfo
from pagetide.protocol.executor import ModelOutput, SamplingInput, SchedulerOutput
from pagetide.protocol.kv_cache import KVCacheLayout
from pagetide.worker.copies import AsyncHostCopy, copy_to_device
from pagetide.worker.input_batch import InputBatch
from pagetide.worker.logprobs import PendingLogprobs, compute_logprobs
from pagetide.worker.sampler import Sampler, SamplerOutput
from pagetide_kernels import Kernels

# `ModelRunner.compute_logits`, called on every rank.
type ComputeLogits = Callable[[range | list[int]], Tensor]


class ModelRunner:
    def __init__(
        self,
        model: CausalLM,
        kernels: Kernels,
        layout: KVCacheLayout,
        info: EngineInfo,
        *,
        eager: bool = False,
    ) -> None:
        self._model, self._kernels, self._layout, self._info = model, kernels, layout, info
        self._device = kernels.device
        self._memories = [
            kernels.memory.allocate_blocks(info.num_blocks, layout.block_bytes)
            for _ in range(layout.num_tensors)
        ]
        self._num_resident_blocks = 0
        for layer, index in zip(model.cached_layers, layout.layer_cache_indices, strict=True):
            layer.bind_cache(index.group_index, self._memories[index.tensor_index], info.max_model_len)
        self._inputs = inputs = InputBatch(info, layout, self._device)
        self._sampler = Sampler(kernels)
        self._previous_output: SamplerOutput | None = None

        def forward(num_tokens: int) -> Tensor:
            batches = [batch.slice_tokens(num_tokens) for batch in inputs.batches_by_group]
            context = ForwardContext(
                batches,
                inputs.state_batch.slice_tokens(num_tokens),
                inputs.num_output_rows,
                model.cached_layers[-1],
            )
            return model.forward(batches[0].token_ids, context)

        self._forward = (
            forward if eager else kernels.capture.capture_forward(forward, info.max_num_batched_tokens)
        )

    def execute_model(self, batch: SchedulerOutput) -> Tensor:
        """Returns hidden states [tokens, hidden], valid for the sequences that need them."""
        if updates := batch.block_table_updates:
            self._prefault_blocks(max(max(update.block_ids) for update in updates) + 1)
            self._inputs.update_block_tables(updates)
        pending_indices = self._inputs.set_tokens(batch.sequences)
        # Other ranks never sample. They receive these tokens in the embedding layer.
        if pending_indices and self._previous_output:
            indices = copy_to_device(list(pending_indices.values()), np.int64, self._device)
            self._inputs.token_ids[indices] = self._previous_output.gather_token_ids(pending_indices)
        self._hidden_states = self._forward(self._inputs.num_tokens)
        return self._hidden_states

    def compute_logits(self, batch_indices: range | list[int]) -> Tensor:
        """For these ascending rows of the last forward pass. The result is valid until the next call."""
        first, last = batch_indices[0], batch_indices[-1]
        if last - first + 1 == len(batch_indices):
            return self._model.compute_logits(self._hidden_states[first : last + 1])
        indices = copy_to_device(batch_indices, np.int64, self._device)
        return self._model.compute_logits(self._hidden_states[indices])

    def sample_tokens(
        self, sampling: SamplingInput, compute_logits: ComputeLogits
    ) -> Callable[[], ModelOutput]:
        prompt_logprobs = []
        for sequence_id, batch_index, targets, num_top in sampling.prompt_logprobs:
            logprobs = compute_logprobs(compute_logits(range(batch_index, batch_index + len(targets))))
            token_ids = copy_to_device(targets, np.int64, self._device)
            prompt_logprobs.append((sequence_id, PendingLogprobs(logprobs, token_ids, num_top)))
        self._sampler.remove_sequences(sampling.finished_ids)
        sampler_output = None
        if requests := sampling.samples:
            logits = compute_logits([request.batch_index for request in requests])
            sampler_output = self._sampler.sample_with_logprobs(logits, requests)
        self._previous_output, step_end = sampler_output, AsyncHostCopy(self._device)

        def wait_for_output() -> ModelOutput:
            step_end.wait_for_values()
            output = ModelOutput(sampler_output.wait_for_tokens() if sampler_output else [])
            for sequence_id, pending in prompt_logprobs:
                output.prompt_logprobs.setdefault(sequence_id, []).extend(pending.wait_for_logprobs())
            return output

        return wait_for_output

    def sample_draft_tokens(self, sampling: SamplingInput, compute_logits: ComputeLogits) -> list[int]:
        self._sampler.remove_sequences(sampling.finished_ids)
        if not (requests := sampling.samples):
            return []
        logits = compute_logits([request.batch_index for request in requests])
        (token_ids,) = AsyncHostCopy(
            self._device, self._sampler.sample_tokens(logits, requests)
        ).wait_for_values()
        return token_ids

    def reserve_activation_memory(self) -> None:
        """Run the largest step, on padding. Steps that grew gradually would each add to torch's allocator."""
        self._forward(self._info.max_num_batched_tokens)

    def synchronize(self) -> None:
        """Wait for the step in flight, which may still write blocks that count as cached or free."""
        AsyncHostCopy(self._device).wait_for_values()

    def skip_prefault(self, block_ids: list[int]) -> None:
        """Never prefault up to the last of these blocks: that would overwrite what a KV connector writes."""
        self._num_resident_blocks = max(self._num_resident_blocks, max(block_ids, default=-1) + 1)

    def list_kv_tensors(self) -> list[Tensor]:
        """Each has one row for each block."""
        return self._memories

    def describe_kv_layout(self) -> str:
        # The backend decides the order of the values within a block.
        backends = [type(ops).__module__ for ops in (self._kernels.attention, self._kernels.delta_net)]
        return repr((backends, self._layout))

    def _prefault_blocks(self, end_block: int) -> None:
        if end_block > self._num_resident_blocks:
            self._kernels.memory.prefault_blocks(self._memories, self._num_resident_blocks, end_block)
            self._num_resident_blocks = end_block
