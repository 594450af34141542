"""One rank's shard of the model. An executor makes each call on all ranks together."""

from torch import Tensor

from pagetide.config.engine import EngineConfig
from pagetide.distributed.group import TensorParallelGroup
from pagetide.models.config import ModelConfig
from pagetide.models.loader import load_model
from pagetide.protocol.engine import EngineInfo
from pagetide.protocol.executor import SchedulerOutput
from pagetide.protocol.kv_cache import KVCacheLayout, KVCacheSpec, plan_kv_cache_layout
from pagetide.worker.memory import MemoryProfile, measure_free_memory
from pagetide.worker.model_runner import ModelRunner
from pagetide.worker.self_check import check_kernels
from pagetide_kernels import Kernels


class Worker:
    def __init__(
        self, config: EngineConfig, model_config: ModelConfig, kernels: Kernels, group: TensorParallelGroup
    ) -> None:
        """`config.model` must be a local directory."""
        self._config, self._kernels, self._group = config, kernels, group
        self._model_config = model_config
        self.shard_config = self._model_config.get_shard_config(group.size)

    @property
    def kv_cache_specs(self) -> list[KVCacheSpec]:
        return [layer.kv_cache_spec for layer in self._model.cached_layers]

    def get_memory_profile(self) -> MemoryProfile:
        layout = plan_kv_cache_layout(self.kv_cache_specs, self._config.block_size)
        return MemoryProfile(self._kernels, self.shard_config, self._model_config.vocab_size, layout)

    def get_free_memory(self) -> int:
        return self._group.all_reduce_min(measure_free_memory(self._config, self._kernels.device))

    def load_model(self) -> None:
        self._model = load_model(self._config, self._model_config, self._kernels, self._group)

    def initialize_cache(self, info: EngineInfo, layout: KVCacheLayout, is_draft: bool = False) -> None:
        config, on_gpu = self._config, info.device != "cpu"
        eager = config.enforce_eager or (on_gpu and not self.shard_config.supports_cuda_graphs)
        if on_gpu and not is_draft:
            checked_config = self.shard_config.get_self_check_config()
            check_kernels(
                self._kernels,
                checked_config,
                info,
                config.quantization,
                eager=eager,
                kv_cache_dtype=config.kv_cache_dtype,
                packed_layouts=self._model.context.linear_method.packed_layouts,
            )
        self.model_runner = ModelRunner(self._model, self._kernels, layout, info, eager=eager)
        if on_gpu:
            self.model_runner.reserve_activation_memory()

    def execute_model(self, batch: SchedulerOutput) -> None:
        self.model_runner.execute_model(batch)

    def compute_logits(self, batch_indices: range | list[int]) -> Tensor:
        return self.model_runner.compute_logits(batch_indices)
