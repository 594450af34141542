"""Quantization configs, the memory estimate, and the shards of one stored matrix."""

import json
import shutil

import pytest
import torch

from pagetide.config.engine import EngineConfig
from pagetide.distributed.group import TensorParallelGroup
from pagetide.distributed.shard import Shard
from pagetide.errors import StartupError
from pagetide.inputs.model_files import prepare_model_directory
from pagetide.layers.quantization.config import check_quantization_flag, read_quantization_config
from pagetide.layers.quantization.formats import open_quantized_matrix
from pagetide.layers.quantization.matrices import convert_to_tensor
from pagetide.layers.quantization.method import QuantizedLinearMethod
from pagetide.models.config import ModelConfig
from pagetide.models.resolve import select_implementation
from pagetide.models.weights import Checkpoint
from pagetide.worker.memory import estimate_weight_bytes
from pagetide_kernels.reference import ReferenceKernels
from tests.support import auto_round_layers
from tests.support.checkpoints import SMALL

KERNELS = ReferenceKernels(torch.device("cpu"), torch.bfloat16)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
AUTO_ROUND_CONFIGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32},
    "gptq": GPTQ,
    "gptq-8bit": GPTQ | {"bits": 8},
    "gptq-v2": GPTQ | {"checkpoint_format": "gptq_v2"},
    "gptq-desc-act": GPTQ | {"desc_act": True},
}


def read_config(fields):
    return read_quantization_config({"quantization_config": fields})


def create_compressed_tensors_config(**weights):
    group = {"weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128} | weights}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"a": group}}


W4A16 = create_compressed_tensors_config()


@pytest.mark.parametrize("name", AUTO_ROUND_CONFIGS)
def test_every_shard_of_auto_rounds_layer_equals_its_own_reading(tmp_path, name):
    shutil.copy(auto_round_layers.PATH, tmp_path / "model.safetensors")
    checkpoint, shape = Checkpoint(tmp_path), (auto_round_layers.NUM_OUTPUTS, auto_round_layers.NUM_INPUTS)
    matrix = open_quantized_matrix(read_config(AUTO_ROUND_CONFIGS[name]), checkpoint, name, *shape)
    weight = checkpoint.read_tensor(f"{name}.expected", *shape)
    for rows in range(32), range(5, 18), [30, 1, 7]:
        for start, end, padding in (0, 64, 0), (16, 64, 0), (0, 40, 8), (3, 61, 6), (20, 44, 0), (33, 49, 48):
            outputs = Shard(shape[0], rows, len(rows) + 2)
            shard = matrix.select_shard(outputs, Shard(shape[1], range(start, end), end - start + padding))
            expected = torch.nn.functional.pad(weight[list(rows), start:end], (0, padding, 0, 2))
            assert torch.equal(convert_to_tensor(shard, end - start + padding), expected)
            num_columns, group_size = shard.codes.shape[1], shard.group_size
            assert num_columns % 16 == 0 and (group_size in (16, num_columns) or group_size % 32 == 0)
            assert shard.scales.shape[1] == -(-num_columns // group_size)
            assert shard.input_indices is not None or num_columns == end - start + padding


@pytest.mark.parametrize(
    ("size", "world_size", "expected_sizes"),
    [
        (2880, 4, [704, 736, 704, 736]),  # gpt-oss
        (768, 4, [192] * 4),  # whole blocks of 128 would give a rank 256
        (11008, 4, [2688, 2816, 2688, 2816]),
        (176, 2, [96, 80]),
        (48, 3, [16] * 3),
    ],
)
def test_mlp_is_split_on_group_boundaries(size, world_size, expected_sizes):
    shards = []
    for rank in range(world_size):
        group = TensorParallelGroup()
        group.rank, group.size = rank, world_size
        shards.append(QuantizedLinearMethod(KERNELS).split_intermediate_axis(size, group))
    assert [index for shard in shards for index in shard.indices] == list(range(size))
    assert [shard.padded_size for shard in shards] == expected_sizes


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method=bitsandbytes"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt=e5m2"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype=fp4"),
        ({"quant_method": "awq", "version": "GEMV"}, "version=GEMV"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo=W4A8_AWQ"),
        (GPTQ | {"bits": 3}, "bits=3"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 2}}}, "bits=2"),
        (GPTQ | {"group_size": 24}, "group_size=24"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format=marlin"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (W4A16 | {"format": "marlin-24"}, "format=marlin-24"),
        (W4A16 | {"format": "dense"}, "format=dense"),
        (W4A16 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (W4A16 | {"transform_config": {"config_groups": {"R4": {}}}}, "transform_config"),
        (create_compressed_tensors_config(num_bits=6), "num_bits=6"),
        (create_compressed_tensors_config(type="codebook"), "type=codebook"),
        (create_compressed_tensors_config(type="float"), "FP4 with group_size=128"),
    ],
)
@pytest.mark.parametrize("model_type", ["llama", "phi3"])
def test_unknown_scheme_is_rejected_from_the_config(tmp_path, model_type, fields, message):
    config = SMALL | {"model_type": model_type, "quantization_config": fields}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=f"{message}.* in the quantization config is not supported"):
        select_implementation(tmp_path, "auto")


@pytest.mark.parametrize(
    ("fields", "accepted_flags"),
    [
        (None, {"int8", "fp8"}),
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}, {"int8", "fp8"}),
        ({"quant_method": "fp8"}, {"fp8"}),
        ({"quant_algo": "FP8"}, {"modelopt", "fp8"}),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, {"modelopt", "modelopt_fp4"}),
        (W4A16, {"compressed-tensors"}),
        (GPTQ, {"gptq"}),
    ],
)
def test_flag_must_convert_the_checkpoint_or_name_its_format(fields, accepted_flags):
    for flag in "int8", "fp8", "awq", "gptq", "compressed-tensors", "modelopt", "modelopt_fp4", "mxfp4":
        if flag in accepted_flags:
            check_quantization_flag(flag, read_config(fields))
        else:
            with pytest.raises(StartupError, match=f"--quantization {flag} "):
                check_quantization_flag(flag, read_config(fields))


def test_wrong_flag_is_rejected_before_the_weights_are_needed(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": GPTQ}))
    with pytest.raises(StartupError, match=r"--quantization fp8 does not match .* \(gptq\)"):
        prepare_model_directory(EngineConfig(model=str(tmp_path), quantization="fp8"))


def test_memory_estimate_counts_only_gpt_oss_experts_as_quantized():
    fields = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
    config = ModelConfig.from_dict(fields | {"quantization_config": {"quant_method": "mxfp4"}})
    # gpt-oss-20b has 19.1 billion weights in experts, at 4.25 bits, and 1.8 billion others.
    assert estimate_weight_bytes(None, config, KERNELS) == pytest.approx(19.1e9 * 4.25 / 8 + 3.6e9, rel=0.01)
    unquantized = ModelConfig.from_dict(fields)
    assert estimate_weight_bytes(None, unquantized, KERNELS) == 2 * unquantized.num_parameters
    assert (
        estimate_weight_bytes("fp8", unquantized, KERNELS) == unquantized.num_parameters + 2 * 201088 * 2880
    )
