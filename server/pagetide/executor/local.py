"""The executor for one device: its only worker is in the engine's process."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from pagetide.config.engine import EngineConfig
from pagetide.distributed.group import TensorParallelGroup
from pagetide.models.kv_cache_dtype import resolve_kv_cache_dtype
from pagetide.models.resolve import resolve_model_config
from pagetide.protocol.engine import EngineInfo, TokenParams
from pagetide.protocol.executor import (
    BlockTableUpdate,
    ModelOutput,
    SampleRequest,
    SamplingInput,
    ScheduledSequence,
    SchedulerOutput,
)
from pagetide.protocol.kv_cache import KVCacheLayout
from pagetide.worker.device import select_kernels
from pagetide.worker.memory import check_model_fits
from pagetide.worker.worker import Worker
from pagetide_kernels import Kernels

_WARM_UP_TOKENS = 2  # a single token skips a GPU's prefill kernel


class Executor:
    """`worker` is rank 0, the only rank that samples. `MultiprocessExecutor` adds the other ranks."""

    worker: Worker
    info: EngineInfo
    kv_cache_dtype: str
    kv_cache_layout: KVCacheLayout

    def load_model(self, config: EngineConfig, kernels: Kernels | None) -> None:
        """`config.model` must be a local directory."""
        model_config = resolve_model_config(Path(config.model), config.model_impl)
        shard_config = model_config.get_shard_config(config.tensor_parallel_size)
        kernels = kernels or select_kernels(config, shard_config)
        self.kv_cache_dtype = resolve_kv_cache_dtype(config, str(kernels.dtype).removeprefix("torch."))
        config = replace(config, kv_cache_dtype="fp8" if self.kv_cache_dtype == "fp8" else "auto")
        self.worker = Worker(config, model_config, kernels, self._create_group(config, kernels))
        check_model_fits(config, shard_config, kernels, self.get_free_memory())
        self._call_all_workers("load_model")

    def get_free_memory(self) -> int:
        """In bytes, on the rank that has least."""
        return self._call_all_workers("get_free_memory")

    def initialize_cache(self, info: EngineInfo, layout: KVCacheLayout, *, is_draft: bool = False) -> None:
        self.info, self.kv_cache_layout = info, layout
        self._call_all_workers("initialize_cache", info, layout, is_draft)
        # A draft model's cache may be too small for any sequence.
        if layout.count_peak_blocks(_WARM_UP_TOKENS, _WARM_UP_TOKENS) <= info.num_blocks:
            self._warm_up(info)

    def execute_model(self, batch: SchedulerOutput) -> None:
        """Launch the forward pass. On a GPU it returns before the pass has run."""
        self._call_all_workers("execute_model", batch)

    def sample_tokens(self, sampling: SamplingInput) -> Callable[[], ModelOutput]:
        """Launch sampling from the last forward pass. The returned function waits for the output."""
        return self.worker.model_runner.sample_tokens(sampling, self._compute_logits)

    def sample_draft_tokens(self, sampling: SamplingInput) -> list[int]:
        """One token for each of `sampling.samples`, with no verification or logprobs."""
        return self.worker.model_runner.sample_draft_tokens(sampling, self._compute_logits)

    def check_health(self) -> None:
        """Raise if a worker has died, since the device's results are then invalid."""

    def guard_workers(self, error_type: type[Exception]) -> AbstractContextManager[None]:
        """Within this, an error stops the other workers, and a worker's death raises `error_type`."""
        return nullcontext()

    def _create_group(self, config: EngineConfig, kernels: Kernels) -> TensorParallelGroup:
        return TensorParallelGroup()

    def _call_all_workers(self, method: str, *arguments: object) -> Any:
        """Returns rank 0's result."""
        return getattr(self.worker, method)(*arguments)

    def _compute_logits(self, batch_indices: range | list[int]) -> Any:
        return self._call_all_workers("compute_logits", batch_indices)

    def _warm_up(self, info: EngineInfo) -> None:
        """Load every kernel now, so that the first request does not wait for one."""
        token_ids = [0] * min(_WARM_UP_TOKENS, info.max_num_batched_tokens)
        scheduled = ScheduledSequence(-1, 0, 0, len(token_ids), token_ids, True, True, True)
        block_ids = itertools.count()
        updates = [
            BlockTableUpdate(group_index, 0, 0, list(itertools.islice(block_ids, num_columns)))
            for group_index, num_columns in enumerate(self.kv_cache_layout.count_columns(len(token_ids)))
        ]
        self.execute_model(SchedulerOutput([scheduled], updates))
        request = SampleRequest(
            -1, len(token_ids) - 1, TokenParams(max_tokens=1), 0, token_ids, len(token_ids)
        )
        self.sample_tokens(SamplingInput([request]))
