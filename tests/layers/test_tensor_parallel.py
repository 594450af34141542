"""The ranks' shards add up to the whole model. Here the ranks are threads, which start quickly."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors.torch import save_file

from pagetide.config.engine import EngineConfig
from pagetide.distributed.group import TorchGroup, bind_to_loopback
from pagetide.distributed.shard import Shard
from pagetide.errors import StartupError
from pagetide.layers.loading import Projection
from pagetide.models.config import ModelConfig
from pagetide.models.resolve import resolve_model_config
from pagetide.models.weights import Checkpoint
from pagetide.protocol.engine import EngineInfo
from pagetide.protocol.executor import BlockTableUpdate, ScheduledSequence, SchedulerOutput
from pagetide.protocol.kv_cache import plan_kv_cache_layout
from pagetide.worker.worker import Worker
from pagetide_kernels.cpu import CpuKernels
from tests.support.checkpoints import SMALL, VOCAB_SIZE, write_checkpoint
from tests.support.engine import compute_reference_logprobs

CPU = torch.device("cpu")
PROMPT = list(range(VOCAB_SIZE))  # includes the first and last token of every rank's shard
CASES = {
    "Llama, with biases": ("llama", 2, {"attention_bias": True, "max_shard_size": "200KB"}),
    "Llama 2": ("llama", 3, {"num_key_value_heads": 6, "stored_as": torch.float16}),
    "Mistral, sliding window": ("mistral", 2, {"sliding_window": 24}),
    "Qwen2, tied, three ranks for each KV head": ("qwen2", 6, {"tie_word_embeddings": True}),
    "Qwen3, one KV head": ("qwen3", 3, {"num_key_value_heads": 1, "attention_bias": True}),
}


def compute_sharded_logprobs(
    directory,
    world_size,
    quantization=None,
    dtype=torch.float32,
    *,
    backend=CpuKernels,
    prompt=PROMPT,
    model_impl="auto",
):
    length, model_config = len(prompt), resolve_model_config(directory, model_impl)
    config = EngineConfig(model=str(directory), quantization=quantization)

    def run_rank(rank):
        group = TorchGroup(directory, rank, world_size, CPU)
        assert group.all_reduce_min(10 + (rank - 1) % world_size) == 10
        worker = Worker(config, model_config, backend(CPU, dtype), group)
        worker.load_model()
        layout, block_ids = plan_kv_cache_layout(worker.kv_cache_specs, 16), itertools.count()
        updates = [
            BlockTableUpdate(group_index, 0, 0, list(itertools.islice(block_ids, count)))
            for group_index, count in enumerate(layout.count_columns(length))
        ]
        worker.initialize_cache(
            EngineInfo("cpu", "", VOCAB_SIZE, length, 1, length + 9, 16, next(block_ids)), layout
        )
        token_ids = prompt if rank == 0 else [0] * length  # as with overlapped steps
        scheduled = ScheduledSequence(0, 0, 0, length, token_ids, True, True, True)
        worker.execute_model(SchedulerOutput([scheduled], updates))
        return worker.compute_logits(range(length)).log_softmax(1), group

    with bind_to_loopback(), ThreadPoolExecutor(world_size) as threads:
        (logprobs, _), *_ = threads.map(run_rank, range(world_size))
    return logprobs


@pytest.mark.parametrize("case", CASES)
def test_logits_equal_transformers(tmp_path, case):
    family, world_size, settings = CASES[case]
    expected = compute_reference_logprobs(write_checkpoint(tmp_path, family, **settings), PROMPT)
    torch.testing.assert_close(compute_sharded_logprobs(tmp_path, world_size), expected, atol=3e-4, rtol=0)


def test_int8_error_is_close_to_one_ranks(tmp_path):
    expected = compute_reference_logprobs(
        write_checkpoint(tmp_path, "qwen2", tie_word_embeddings=True), PROMPT
    )
    one_rank_error, two_rank_error = (
        (compute_sharded_logprobs(tmp_path, world_size, "int8", torch.bfloat16) - expected).abs().mean()
        for world_size in (1, 2)
    )
    assert two_rank_error < 1.2 * one_rank_error < 0.2


@pytest.mark.parametrize(
    ("heads", "kv_heads", "world_size", "valid_sizes"),
    [(9, 3, 2, "1, 3, 9"), (28, 4, 7, "1, 2, 4, 28"), (64, 8, 128, "1, 2, 4, 8, 16, 32, 64")],
)
def test_invalid_world_size_error_lists_the_valid_ones(heads, kv_heads, world_size, valid_sizes):
    config = ModelConfig.from_dict(
        SMALL | {"model_type": "llama", "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    )
    with pytest.raises(
        StartupError, match=rf"--tensor-parallel-size {world_size} .* one of {valid_sizes}\.$"
    ):
        config.get_shard_config(world_size)


def test_rank_reads_only_its_shard_of_the_file(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"up_proj.weight": torch.ones(8192, 1024)}, path)
    shard = Projection(
        Checkpoint(tmp_path), "up_proj", Shard.from_split(8192, 1, 2), Shard.from_size(1024)
    ).read_weight()
    assert shard.all()
    (mapping,) = [each for each in psutil.Process().memory_maps() if each.path == str(path)]
    assert shard.nbytes <= mapping.rss < 1.5 * shard.nbytes
