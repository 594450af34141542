"""Sizes the KV cache, and the limits that the user left unset, from the model and the free memory."""

import logging
from bisect import bisect_right
from dataclasses import replace
from typing import NamedTuple

import torch

from pagetide.config import host
from pagetide.config.engine import DEFAULT_MAX_NUM_SEQS, EngineConfig
from pagetide.config.speculative import MAX_STEP_DRAFT_TOKENS
from pagetide.errors import ExitReason, StartupError
from pagetide.layers.quantization.registry import create_linear_method
from pagetide.models.config import ModelConfig
from pagetide.protocol.engine import EngineInfo
from pagetide.protocol.kv_cache import KVCacheLayout
from pagetide_kernels import BLOCK_SIZE_UNIT, Kernels

logger = logging.getLogger(__name__)

GIB = 2**30
# Host memory is shared with other processes, and a prefix cache grows to fill its allocation.
CPU_CACHE_FRACTION = 0.5
CPU_CACHE_BYTES = 4 * GIB  # or one full context, if that is more
# Compiled kernels, CUDA graphs and library workspaces.
RUNTIME_BYTES = {"cpu": GIB // 4, "cuda": GIB}
NCCL_BYTES = GIB
DEFAULT_MAX_NUM_BATCHED_TOKENS = {"cpu": 256, "cuda": 8192}
# With windows or states, a token's share of the cache depends on its sequence's length. This one is assumed.
TYPICAL_SEQUENCE_BLOCKS = 256


class MemoryProfile(NamedTuple):
    """One rank's shard of a loaded model."""

    kernels: Kernels
    shard_config: ModelConfig
    vocab_size: int  # unsharded
    layout: KVCacheLayout


def measure_free_memory(config: EngineConfig, device: torch.device) -> int:
    """The bytes that one rank may still allocate."""
    if device.type == "cpu":
        return host.get_available_memory() // config.tensor_parallel_size
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return min(
        free_bytes, int(total_bytes * config.gpu_memory_utilization) - torch.cuda.memory_reserved(device)
    )


def check_model_fits(
    config: EngineConfig, shard_config: ModelConfig, kernels: Kernels, free_bytes: int
) -> None:
    """Reject what cannot work before any time goes into loading it."""
    if config.block_size % BLOCK_SIZE_UNIT:
        raise StartupError(f"--block-size {config.block_size} is not supported: use a multiple of 16.")
    if (config.max_model_len or 0) > shard_config.max_positions:
        raise StartupError(
            f"--max-model-len {config.max_model_len} exceeds the model's context length: "
            f"use at most {shard_config.max_positions}."
        )
    if (weight_bytes := estimate_weight_bytes(config.quantization, shard_config, kernels)) > free_bytes:
        remedies = ["more memory" if kernels.device.type == "cpu" else "more GPUs (--tensor-parallel-size)"]
        remedies += [] if config.quantization or shard_config.quantization else ["--quantization int8 or fp8"]
        scope = " on each rank" * (config.tensor_parallel_size > 1)
        raise _create_out_of_memory_error(
            f"the weights need {weight_bytes / GIB:.2f} GiB{scope} and {free_bytes / GIB:.2f} GiB is "
            f"available: use {', '.join(remedies)} or a smaller model."
        )


def estimate_weight_bytes(quantization: str | None, config: ModelConfig, kernels: Kernels) -> float:
    """A lower bound, since a quantized checkpoint may leave any layer unquantized."""
    get_size = create_linear_method(kernels, quantization, config.quantization).get_bytes_per_parameter
    num_embedding, num_expert = config.num_embedding_parameters, config.num_expert_parameters
    num_linear = config.num_parameters - num_embedding - num_expert
    return (
        num_embedding * get_size("embedding")
        + num_expert * get_size("expert")
        + num_linear * get_size("linear")
    )


def resolve_engine_infos(
    config: EngineConfig, models: list[MemoryProfile], free_bytes: int
) -> list[EngineInfo]:
    """One for each of `models`: the target, and any draft model."""
    target = models[0]
    device = target.kernels.device.type
    max_model_len = config.max_model_len or target.shard_config.max_positions
    max_num_seqs = config.max_num_seqs or DEFAULT_MAX_NUM_SEQS[device]
    default_budget = (
        DEFAULT_MAX_NUM_BATCHED_TOKENS[device] if config.enable_chunked_prefill else max_model_len
    )
    budget = config.max_num_batched_tokens or max(default_budget, max_num_seqs)
    if budget < (config.max_num_seqs or 0):
        raise StartupError(f"--max-num-batched-tokens {budget} is below --max-num-seqs: raise it to match.")
    max_num_seqs = min(max_num_seqs, budget)

    num_logit_rows = max_num_seqs + (MAX_STEP_DRAFT_TOKENS if config.speculative_config else 0)
    reserved_bytes = RUNTIME_BYTES[device] + sum(
        _estimate_activation_bytes(each, budget, num_logit_rows) for each in models
    )
    if device == "cuda" and config.tensor_parallel_size > 1:
        reserved_bytes += NCCL_BYTES
    layout = target.layout
    context_blocks = layout.count_peak_blocks(max_model_len, budget)
    block_counts = _count_blocks(config, models, context_blocks, max(0, free_bytes - reserved_bytes))
    num_blocks = block_counts[0]
    max_model_len = _fit_context_length(config, layout, num_blocks, max_model_len, budget)
    if layout.num_state_blocks:  # so that a router sends no more sequences than have a state
        max_num_seqs = min(max_num_seqs, num_blocks // sum(layout.count_columns(1)))
    if not config.enable_chunked_prefill and budget < max_model_len:
        raise StartupError(
            f"Without chunked prefill a whole prompt must fit in a step: "
            f"raise --max-num-batched-tokens from {budget} to {max_model_len}, or lower --max-model-len."
        )
    typical_capacity = (
        num_blocks * TYPICAL_SEQUENCE_BLOCKS * config.block_size // _count_typical_blocks(layout)
    )
    info = EngineInfo(
        device=device,
        dtype=str(target.kernels.dtype).removeprefix("torch."),
        vocab_size=target.vocab_size,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=budget,
        block_size=config.block_size,
        num_blocks=num_blocks,
        kv_capacity_tokens=max(typical_capacity, max_model_len),
    )
    return [replace(info, num_blocks=count) for count in block_counts]


def _count_blocks(
    config: EngineConfig, models: list[MemoryProfile], context_blocks: int, free_bytes: int
) -> list[int]:
    """Each model's pool holds as many typical sequences. The target's longest takes `context_blocks`."""
    layouts = [model.layout for model in models]

    def count_bytes(block_counts: list[int]) -> int:
        return sum(n * layout.total_block_bytes for n, layout in zip(block_counts, layouts, strict=True))

    typical_counts = [_count_typical_blocks(layout) for layout in layouts]
    typical_bytes = count_bytes(typical_counts)

    def count_cache_bytes(num_target_blocks: int) -> int:
        return -(-num_target_blocks * typical_bytes // typical_counts[0])

    override_counts = None
    if config.num_gpu_blocks_override:
        # That many blocks of tokens in every attention layer, and the states of one sequence.
        num_tokens = config.num_gpu_blocks_override * config.block_size
        override_counts = [layout.count_peak_blocks(num_tokens, num_tokens) for layout in layouts]
        cache_bytes = count_bytes(override_counts)
    elif config.kv_cache_memory_bytes:
        cache_bytes = config.kv_cache_memory_bytes
    elif models[0].kernels.device.type == "cpu":
        max_bytes = max(CPU_CACHE_BYTES // config.tensor_parallel_size, count_cache_bytes(context_blocks))
        cache_bytes = min(int(free_bytes * CPU_CACHE_FRACTION), max_bytes)
    else:
        cache_bytes = free_bytes
    min_bytes = 0 if override_counts else count_cache_bytes(layouts[0].count_peak_blocks(1, 1))
    if (required_bytes := max(cache_bytes, min_bytes)) > free_bytes:
        raise _create_out_of_memory_error(
            f"the KV cache needs {required_bytes / GIB:.2f} GiB and {free_bytes / GIB:.2f} GiB is left "
            "after the weights: give it more memory, or lower --kv-cache-memory-bytes."
        )
    if cache_bytes < min_bytes:
        states = ", with a sequence's recurrent states" * bool(layouts[0].num_state_blocks)
        raise StartupError(f"One KV block takes {min_bytes} bytes{states}: raise --kv-cache-memory-bytes.")
    return override_counts or [max(1, cache_bytes * count // typical_bytes) for count in typical_counts]


def _count_typical_blocks(layout: KVCacheLayout) -> int:
    """The blocks that a typical sequence holds while it decodes, which is with one state."""
    peak_blocks = layout.count_peak_blocks(TYPICAL_SEQUENCE_BLOCKS * layout.block_size, 1)
    return peak_blocks - layout.num_state_blocks


def _fit_context_length(
    config: EngineConfig, layout: KVCacheLayout, num_blocks: int, max_model_len: int, chunk_tokens: int
) -> int:
    """The longest sequence that can always run."""
    lengths = range(1, max_model_len + 1)
    capacity = bisect_right(lengths, num_blocks, key=lambda n: layout.count_peak_blocks(n, chunk_tokens))
    if capacity < max_model_len:
        if config.max_model_len:
            raise _create_out_of_memory_error(
                f"the KV cache holds {capacity} tokens, fewer than --max-model-len {max_model_len}: "
                "lower that, or give the cache more memory."
            )
        logger.warning(
            "The context length is reduced from %d to %d tokens to fit the KV cache.", max_model_len, capacity
        )
    return capacity


def _estimate_activation_bytes(model: MemoryProfile, max_tokens: int, num_logit_rows: int) -> int:
    """An upper bound on a step's activations and its copies of the logits, in float32."""
    config = model.shard_config
    values_per_token = 4 * config.hidden_size + max(
        2 * (layer.mixer.projection_width + layer.intermediate_size)
        + (layer.moe.top_k * (config.hidden_size + layer.moe.intermediate_size) if layer.moe else 0)
        for layer in config.layers
    )
    return 4 * (max_tokens * values_per_token + 4 * num_logit_rows * model.vocab_size)


def _create_out_of_memory_error(detail: str) -> StartupError:
    return StartupError(f"Out of memory: {detail}", reason=ExitReason.OUT_OF_MEMORY)
