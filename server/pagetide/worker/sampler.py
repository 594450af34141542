"""Samples tokens from logits, with noise keyed by seed, choice index, position and token id."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from pagetide.protocol.engine import TokenLogprobs
from pagetide.protocol.executor import SampledTokens, SampleRequest
from pagetide.worker.copies import AsyncHostCopy, copy_to_device
from pagetide.worker.logits_processors import create_logits_processors
from pagetide.worker.logprobs import PendingLogprobs, compute_logprobs
from pagetide_kernels import Kernels, SamplingTensors

_GOLDEN_RATIO_64 = 0x9E3779B97F4A7C15  # a stride that visits every 64-bit key once
_MIN_TEMPERATURE = 1e-5  # below this, sampling is greedy, since dividing by it could overflow


class SamplerOutput:
    """Tokens that were sampled on the device, and are being copied to the host."""

    def __init__(
        self,
        requests: list[SampleRequest],
        token_ids: Tensor,
        max_logits: Tensor,
        logprobs: PendingLogprobs | None,
    ) -> None:
        self._requests = requests
        self._token_ids = token_ids
        self._host_copy = AsyncHostCopy(token_ids.device, token_ids, max_logits)
        self._logprobs = logprobs

    def gather_token_ids(self, sequence_ids: Iterable[int]) -> Tensor:
        """On the device. Only for a step without drafts, in which a sequence has one row."""
        row_by_id = {request.sequence_id: row for row, request in enumerate(self._requests)}
        rows = [row_by_id[sequence_id] for sequence_id in sequence_ids]
        return self._token_ids[copy_to_device(rows, np.int64, self._token_ids.device)]

    def wait_for_tokens(self) -> list[SampledTokens]:
        """Each sequence's accepted draft tokens, and then one more."""
        all_logprobs = iter(self._logprobs.wait_for_logprobs() if self._logprobs else ())
        outputs: list[SampledTokens] = []
        for request, token_id, max_logit in zip(
            self._requests, *self._host_copy.wait_for_values(), strict=True
        ):
            draft, num_top = request.draft_token_ids, request.params.logprobs
            if not draft:
                outputs.append(SampledTokens(request.sequence_id, [], []))
            output = outputs[-1]
            row = None if num_top is None else next(all_logprobs)
            if not draft or verify_draft_tokens(draft, output.token_ids):
                output.token_ids.append(token_id)
                output.has_finite_logits &= math.isfinite(max_logit)
                if row:
                    output.logprobs.append(
                        TokenLogprobs(
                            row.logprob, row.rank, row.top_ids[:num_top], row.top_logprobs[:num_top]
                        )
                    )
        return outputs


def verify_draft_tokens(draft_token_ids: tuple[int, ...], sampled_token_ids: list[int]) -> bool:
    """The row after a draft is valid only if the target model sampled that same draft."""
    return draft_token_ids == tuple(sampled_token_ids)


class Sampler:
    def __init__(self, kernels: Kernels) -> None:
        self._sample = kernels.capture.capture_call(
            lambda logits, *tensors: kernels.sampling.sample_tokens(logits, SamplingTensors(*tensors))
        )
        self._logits_processors = create_logits_processors()
        # Reused between steps: allocating this much costs more than the arithmetic.
        self._logprobs_buffer = torch.empty(0, dtype=torch.float32, device=kernels.device)

    def remove_sequences(self, sequence_ids: list[int]) -> None:
        for sequence_id in sequence_ids:
            for processor in self._logits_processors:
                processor.remove_sequence(sequence_id)

    def sample_with_logprobs(self, logits: Tensor, requests: list[SampleRequest]) -> SamplerOutput:
        num_top_by_row = {
            row: r.params.logprobs for row, r in enumerate(requests) if r.params.logprobs is not None
        }
        if num_top_by_row:
            rows = copy_to_device(list(num_top_by_row), np.int64, logits.device)
            raw_logits = logits if len(num_top_by_row) == len(requests) else logits.index_select(0, rows)
            logprobs = compute_logprobs(self._logprobs_buffer.resize_(raw_logits.shape).copy_(raw_logits))
        max_logits = logits.amax(1)  # propagates NaN, which a logits processor could mask out
        token_ids = self.sample_tokens(logits, requests)
        pending = (
            PendingLogprobs(logprobs, token_ids[rows], max(num_top_by_row.values()))
            if num_top_by_row
            else None
        )
        return SamplerOutput(requests, token_ids, max_logits, pending)

    def sample_tokens(self, logits: Tensor, requests: list[SampleRequest]) -> Tensor:
        """Modifies `logits`. The result is on the device, and valid until the next call."""
        for processor in self._logits_processors:
            processor.apply(logits, requests)
        return self._sample(logits, *_create_sampling_tensors(requests, logits.shape[1], logits.device))


def _create_sampling_tensors(
    requests: list[SampleRequest], vocab_size: int, device: torch.device
) -> SamplingTensors:
    params = [request.params for request in requests]
    keys = [(request.noise_key + request.position * _GOLDEN_RATIO_64) % 2**64 for request in requests]
    temperatures = [p.temperature * (p.temperature >= _MIN_TEMPERATURE) for p in params]
    return SamplingTensors(
        temperature=copy_to_device(temperatures, np.float32, device),
        min_p=copy_to_device([p.min_p for p in params], np.float32, device),
        top_k=copy_to_device([p.top_k * (p.top_k < vocab_size) for p in params], np.int32, device),
        top_p=copy_to_device([max(p.top_p, 1e-30) for p in params], np.float32, device),
        noise_keys=copy_to_device(np.array(keys, np.uint64).view(np.int32).reshape(-1, 2), np.int32, device),
    )
