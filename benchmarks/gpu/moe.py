"""One MoE layer in each family's shape, in 16 bits or quantized."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu import harness
from benchmarks.gpu.harness import DEVICE, DTYPE, Metrics, select_by_mode
from benchmarks.gpu.models import FAMILIES
from benchmarks.gpu.quantized_weights import count_bytes, create_matrix
from pagetide.models.config import ModelConfig
from pagetide_kernels import SILU, ExpertWeights, RouterConfig, RouterWeights
from pagetide_kernels.ops.quantized import ElementType
from pagetide_kernels.triton import TritonKernels
from pagetide_kernels.triton.moe import Experts, StackedWeight

DECODE_TOKENS, PREFILL_TOKENS = select_by_mode(((1, 32), 8192), dry_run=((1,), 4))
# Batches that are routed differently run in turn, so that no expert stays in the L2 cache.
NUM_DECODE_BATCHES = select_by_mode(8, dry_run=1)
# The element types in which these families are published.
QUANTIZED_FAMILIES: dict[str, ElementType] = {
    "qwen3-30b-a3b": "uint4",
    "qwen3.5-35b-a3b": "e4m3",
    "gpt-oss-20b": "e2m1",
}

_create_random = partial(torch.randn, dtype=DTYPE, device=DEVICE)
_measure_seconds = partial(harness.measure_seconds, graph_ms=5)


def measure_experts(_: Path, is_quantized: bool = False) -> Iterator[Metrics]:
    bandwidth, shares, ratios = harness.measure_memory_bandwidth(), [], []
    for name, fields in FAMILIES.items():
        if is_quantized and name not in QUANTIZED_FAMILIES:
            continue
        layer = _MoELayer(ModelConfig.from_dict(fields), QUANTIZED_FAMILIES[name] if is_quantized else None)
        for num_tokens in DECODE_TOKENS:
            routing_seconds, seconds, num_bytes = layer.measure_batches(num_tokens, NUM_DECODE_BATCHES)
            shares.append(num_bytes / seconds / bandwidth)
            yield {f"{name}_routing_us_at_{num_tokens}": 1e6 * routing_seconds}
            yield {f"{name}_us_at_{num_tokens}": 1e6 * seconds, f"{name}_share_at_{num_tokens}": shares[-1]}
        seconds = sum(layer.measure_batches(PREFILL_TOKENS, 1)[:2])
        ratios.append(layer.measure_dense_seconds(PREFILL_TOKENS) / seconds)
        yield {f"{name}_ms_at_{PREFILL_TOKENS}": 1000 * seconds, f"{name}_times_dense": ratios[-1]}
    yield {"min_share_of_bandwidth": min(shares), "min_times_dense": min(ratios)}


class _MoELayer:
    def __init__(self, config: ModelConfig, element_type: ElementType | None) -> None:
        moe, hidden_size = config.layers[-1].moe, config.hidden_size
        kernels, self._top_k, self._hidden_size = TritonKernels(DEVICE, DTYPE), moe.top_k, hidden_size
        self._ops = kernels.quantized_moe if element_type else kernels.moe
        router = RouterWeights(torch.randn(moe.num_experts, hidden_size) / hidden_size**0.5)
        self._router = self._ops.pack_router(router, RouterConfig(moe.top_k))
        shapes = (2 * moe.intermediate_size, hidden_size), (hidden_size, moe.intermediate_size)
        self._matrices = [_create_random(moe.num_experts, *shape).div_(shape[1] ** 0.5) for shape in shapes]
        if element_type:
            gate = create_matrix(element_type, moe.intermediate_size, hidden_size)
            expert = ExpertWeights(gate, gate, create_matrix(element_type, *shapes[1]))
            self._experts = self._ops.pack_experts([expert] * moe.num_experts, moe.num_experts)
            self._expert_bytes = sum(map(count_bytes, self._experts)) // moe.num_experts
        else:
            self._experts = Experts(*(StackedWeight(each, None) for each in self._matrices))
            self._expert_bytes = sum(each[0].nbytes for each in self._matrices)

    def measure_batches(self, num_tokens: int, num_batches: int) -> tuple[float, float, float]:
        """Return a batch's mean seconds in routing and in the experts, and the bytes of its experts."""
        ops, batches = self._ops, [_create_random(num_tokens, self._hidden_size) for _ in range(num_batches)]
        table_rows = torch.zeros(num_tokens, dtype=torch.int32, device=DEVICE)
        route_tokens = partial(ops.route_tokens, router=self._router, table_rows=table_rows)
        apply_experts = partial(ops.apply_experts, experts=self._experts, activation=SILU)
        routings = list(map(route_tokens, batches))
        num_selected = sum(len(routing.expert_ids.unique()) for routing in routings)
        return (
            _measure_seconds(lambda: list(map(route_tokens, batches))) / num_batches,
            _measure_seconds(lambda: list(map(apply_experts, batches, routings))) / num_batches,
            num_selected * self._expert_bytes / num_batches,
        )

    def measure_dense_seconds(self, num_tokens: int) -> float:
        """The same number of operations in cuBLAS, as if all assignments had one expert."""
        inputs = [_create_random(num_tokens * self._top_k, each.shape[2]) for each in self._matrices]
        return _measure_seconds(
            lambda: [x @ each[0].T for x, each in zip(inputs, self._matrices, strict=True)]
        )
