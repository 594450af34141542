"""Quantized checkpoints give transformers' logprobs on the dequantized weights, in float32."""

import os
import re
from functools import cache

import pytest
import torch
from compressed_tensors.entrypoints.convert.converters.moe_expert_packer import MoEExpertPacker

from benchmarks.quantized_formats import (
    FORMATS,
    create_compressed_tensors_format,
    create_fp8_format,
    create_gpt_oss_format,
    create_scheme,
)
from benchmarks.quantized_models import DECODER_MATRICES, select_matrices
from pagetide.config.engine import EngineConfig
from pagetide.config.speculative import SpeculativeConfig
from pagetide.distributed.group import TensorParallelGroup
from pagetide.engine.core import Engine
from pagetide.errors import StartupError
from pagetide.models.config import ModelConfig
from pagetide.models.loader import load_model
from pagetide_kernels.cpu import CpuKernels
from pagetide_kernels.reference import ReferenceKernels
from tests.layers.test_tensor_parallel import CPU, compute_sharded_logprobs
from tests.support.engine import create_greedy_params, generate
from tests.support.quantized_checkpoints import (
    PROMPT,
    edit_config,
    edit_tensors,
    write_quantized,
    write_source,
)

ALL_VARIANTS = bool(os.environ.get("PAGETIDE_ALL_VARIANTS"))
ALL_FORMATS = FORMATS | {
    "gpt-oss": create_gpt_oss_format(),
    "fp8-ue8m0": create_fp8_format((128, 128), "ue8m0"),
    "ct-mxfp8": create_compressed_tensors_format(create_scheme("MXFP8")),
    "ct-w8a16": create_compressed_tensors_format(create_scheme("W8A16", group_size=32)),
    "ct-w8a8-asym": create_compressed_tensors_format(create_scheme("W8A8", symmetric=False)),
}


@pytest.fixture(scope="module")
def get_source(tmp_path_factory):
    @cache
    def write_family(family):
        directory = tmp_path_factory.mktemp(family)
        return directory, write_source(directory, family)

    return write_family


@pytest.fixture
def write_format(get_source, tmp_path):
    def write_checkpoint_in_format(family, format_name, pattern=DECODER_MATRICES):
        matrix_format = ALL_FORMATS[format_name]
        pattern = r"\.experts\." if format_name == "gpt-oss" else pattern
        selection = select_matrices(matrix_format, pattern)
        return write_quantized(*get_source(family), tmp_path, matrix_format.config, selection)

    return write_checkpoint_in_format


def compute_logprobs(directory, world_size=1, backend=ReferenceKernels, **options):
    return compute_sharded_logprobs(directory, world_size, backend=backend, prompt=PROMPT, **options)


def assert_logprobs_match(directory, expected, world_size=1, **options):
    torch.testing.assert_close(
        compute_logprobs(directory, world_size, **options), expected, atol=2e-3, rtol=0
    )


# Other tests load the rest, or they differ from one of these only in a tensor's shape or dtype.
QUICK_FORMATS = [
    *("fp8-tensor", "fp8-block", "ct-fp8-block", "modelopt-fp8", "ct-w8a8", "ct-w4a16-asym"),
    *("awq", "gptq-desc-act", "ct-mxfp4", "modelopt-nvfp4"),
]


@pytest.mark.parametrize(
    "format_name", sorted(ALL_FORMATS.keys() - {"gpt-oss"}) if ALL_VARIANTS else QUICK_FORMATS
)
def test_dense_and_expert_layers(write_format, tmp_path, format_name):
    expected = write_format("qwen3_moe", format_name)  # its first layer is dense
    for world_size in (1, 2) if ALL_VARIANTS or format_name in ("fp8-block", "gptq-desc-act") else (2,):
        assert_logprobs_match(tmp_path, expected, world_size)


@pytest.mark.parametrize(
    ("family", "format_name", "world_size"),
    [
        ("gpt_oss", "gpt-oss", 4),
        ("qwen3_vl_moe", "fp8-block", 1),  # transposed stacks
        ("qwen3_5_moe", "fp8-block", 2),  # DeltaNet's input projection is partly quantized
        *[
            ("gpt_oss", "gpt-oss", 1),
            ("gpt_oss", "gpt-oss", 6),  # more ranks than groups
            ("qwen2", "gptq-desc-act", 6),  # with biases, and a few columns of each group on each rank
            ("ministral3", "fp8-tensor", 1),
            ("mixtral", "awq", 2),
            ("qwen3_vl_moe", "fp8-block", 2),
            ("gemma4_moe", "fp8-block", 2),
            ("gemma4_moe", "fp8-tensor", 1),
            ("qwen3_5_moe", "modelopt-nvfp4", 1),
        ]
        * ALL_VARIANTS,
    ],
)
def test_families(write_format, tmp_path, family, format_name, world_size):
    assert_logprobs_match(tmp_path, write_format(family, format_name), world_size)


@pytest.mark.parametrize("format_name", ["ct-nvfp4", *["ct-w4a16-asym", "ct-fp8-tensor"] * ALL_VARIANTS])
def test_experts_stacked_by_compressed_tensors(write_format, tmp_path, format_name):
    expected = write_format("qwen3_moe", format_name)
    edit_tensors(tmp_path, MoEExpertPacker.from_pretrained(tmp_path).process)
    assert_logprobs_match(tmp_path, expected, 2)


@pytest.mark.parametrize(
    "pattern",
    [
        r"(q_proj|v_proj|gate_proj|experts\.[0-2]\..*)\.weight",  # parts of fused layers, and of experts
        r"embed_tokens|lm_head|mlp\.gate\.",
    ],
)
def test_any_subset_of_layers_may_be_quantized(write_format, tmp_path, pattern):
    assert_logprobs_match(tmp_path, write_format("qwen3_moe", "ct-w4a16", pattern), 2)


def write_mixed_checkpoint(source, directory):
    names = {"k_proj": "ct-w4a16-g-idx", "up_proj": "ct-w8a8", "_attn": "ct-fp8-channel", "_proj": "ct-nvfp4"}
    groups = {name: FORMATS[name].config["config_groups"]["group_0"] for name in names.values()}
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}

    def select_format(name):
        return next((FORMATS[names[part]] for part in names if part in name), None)

    return write_quantized(*source, directory, config, select_format)


def test_each_layer_may_have_its_own_scheme(get_source, tmp_path):
    assert_logprobs_match(tmp_path, write_mixed_checkpoint(get_source("qwen3_moe"), tmp_path), 2)


def test_method_records_the_layouts_that_the_self_check_must_run(get_source, tmp_path):
    write_mixed_checkpoint(get_source("qwen2"), tmp_path)
    kernels, model_config = ReferenceKernels(CPU, torch.float32), ModelConfig.from_directory(tmp_path)
    model = load_model(EngineConfig(model=str(tmp_path)), model_config, kernels, TensorParallelGroup())
    assert model.context.linear_method.packed_layouts == {
        ("linear", ("uint4", 64, False, False, True)),
        ("linear", ("uint8", None, False, False, False)),
        ("linear", ("e4m3", None, False, False, False)),
        ("linear", ("e2m1", 16, False, True, False)),
    }


@pytest.mark.parametrize(
    ("family", "format_name", "world_size"),
    [
        ("phi3", "gptq-desc-act", 2),  # it stores qkv and gate_up fused
        ("gpt_oss", "gpt-oss", 1),
        ("qwen3_moe", "awq", 1),  # transformers merges its experts
        *[("mixtral", "ct-nvfp4", 2)] * ALL_VARIANTS,  # and renames these
        *[("deepseek_v3", "fp8-block", 2), ("gemma4_moe", "fp8-block", 1)] * ALL_VARIANTS,
    ],
)
def test_transformers_backend(write_format, tmp_path, family, format_name, world_size):
    assert_logprobs_match(tmp_path, write_format(family, format_name), world_size, model_impl="transformers")


def test_transformers_backend_rejects_a_matrix_that_it_would_have_to_convert(
    write_format, tmp_path, monkeypatch
):
    from transformers.core_model_loading import Transpose, WeightConverter

    from pagetide.models.transformers_backend import weights

    write_format("qwen2", "gptq")
    converter = WeightConverter("o_proj.weight", "o_proj.weight", [Transpose()])
    monkeypatch.setattr(weights, "get_model_conversion_mapping", lambda _: [converter])
    with pytest.raises(StartupError, match=r"o_proj\.\w+ belongs to a quantized matrix"):
        compute_logprobs(tmp_path, model_impl="transformers")


@pytest.mark.parametrize(
    ("family", "format_name"),
    [("qwen3_moe", "gptq-desc-act")]
    + [("qwen3_5_moe", "fp8-block"), ("gpt_oss", "gpt-oss")] * ALL_VARIANTS
    + [("qwen3_moe", name) for name in ("ct-w8a8", "awq", "ct-nvfp4")] * ALL_VARIANTS,
)
def test_cpu_engine(write_format, tmp_path, family, format_name):
    expected = write_format(family, format_name)[range(len(PROMPT) - 1), PROMPT[1:]]
    options = {
        "dtype": "float32",
        "device": "cpu",
        "kv_cache_memory_bytes": 2**24,
        "max_num_batched_tokens": 32,
    }
    engine = Engine(EngineConfig(model=str(tmp_path), **options))
    (output,) = generate(engine, [PROMPT], create_greedy_params(1, prompt_logprobs=0))
    actual = torch.tensor([entry.logprob for entry in output.prompt_logprobs])
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


@pytest.mark.skipif(not ALL_VARIANTS, reason="compiles more kernels")
@pytest.mark.parametrize(("family", "format_name"), [("qwen3_moe", "gptq-desc-act"), ("gpt_oss", "gpt-oss")])
def test_cpu_kernels_on_two_ranks(write_format, tmp_path, family, format_name):
    assert_logprobs_match(tmp_path, write_format(family, format_name), 2, backend=CpuKernels)


def test_fp8_at_load_equals_the_per_channel_checkpoint(write_format, get_source):
    expected = write_format("qwen3_moe", "ct-fp8-channel")
    assert_logprobs_match(get_source("qwen3_moe")[0], expected, quantization="fp8")


@pytest.mark.parametrize(("quantization", "element_type"), [("int8", "uint8"), ("fp8", "e4m3")])
def test_experts_quantized_at_load_are_close_to_the_unquantized(get_source, quantization, element_type):
    directory, _ = get_source("gpt_oss")
    kernels = ReferenceKernels(CPU, torch.float32)
    config, model_config = EngineConfig(model=str(directory)), ModelConfig.from_directory(directory)
    models = [
        load_model(each, model_config, kernels, TensorParallelGroup())
        for each in (config, EngineConfig(model=str(directory), quantization=quantization))
    ]
    assert {each[1].element_type for each in models[1].context.linear_method.packed_layouts} == {element_type}
    expected, actual = (model.layers[0].mlp._experts.weights[3] for model in models)
    for index in range(3):
        error = (actual[index] - expected[index]).norm() / expected[index].norm()
        assert 0 < error < (0.01 if quantization == "int8" else 0.03)
        assert torch.equal(actual[3 + index], expected[3 + index])  # the biases


@pytest.mark.parametrize(
    "format_name", ["gpt-oss", "gptq-desc-act", *["fp8-block", "modelopt-nvfp4"] * ALL_VARIANTS]
)
def test_dummy_weights_use_the_configs_format(write_format, tmp_path, format_name):
    write_format("gpt_oss" if format_name == "gpt-oss" else "qwen3_moe", format_name)
    (tmp_path / "model.safetensors").unlink()
    config = EngineConfig(model=str(tmp_path), load_format="dummy", kv_cache_memory_bytes=2**24)
    engine = Engine(config, ReferenceKernels(CPU, torch.float32))
    (output,) = generate(engine, [PROMPT], create_greedy_params(1, prompt_logprobs=0))
    assert -9 < sum(entry.logprob for entry in output.prompt_logprobs) / len(PROMPT) < -4
    model = load_model(
        config,
        ModelConfig.from_directory(tmp_path),
        ReferenceKernels(CPU, torch.float32),
        TensorParallelGroup(),
    )
    expected_ops = {"experts"} if format_name == "gpt-oss" else {"experts", "linear", "gated"}
    assert {each[0] for each in model.context.linear_method.packed_layouts} == expected_ops


@pytest.mark.parametrize(
    ("format_name", "suffix", "change", "message"),
    [
        ("fp8-block", "weight_scale_inv", lambda _: None, "lack {}"),
        ("fp8-block", "weight_scale_inv", lambda scale: scale[:1], r"{} is .* \[1, 2\] where .* \[2, 2\]"),
        ("fp8-block", "weight_scale_inv", lambda scale: scale * torch.nan, "{} is not finite"),
        ("fp8-block", "weight", lambda codes: codes.bfloat16(), "{} is torch.bfloat16"),
        ("fp8-block", "weight", lambda codes: codes.view(torch.float8_e5m2), "{} is torch.float8_e5m2"),
        ("ct-w4a16-asym", "weight_zero_point", lambda _: None, "lack {}"),
        ("ct-w4a16", "weight_zero_point", lambda _: torch.ones(192, 3, dtype=torch.int8), "{} is asymmetric"),
        ("ct-w4a16-g-idx", "weight_g_idx", lambda _: None, "lack {}"),
        ("ct-nvfp4", "weight_global_scale", lambda _: None, "lack {}"),
        ("ct-nvfp4", "weight_global_scale", lambda scale: 0 * scale, r"{} is \[0.0\]"),
        ("modelopt-nvfp4", "pre_quant_scale", lambda _: torch.ones(192), "include {}"),
        ("awq", "qzeros", lambda _: None, "lack {}"),
        ("gptq", "scales", lambda scales: scales.T, r"{} is .* \[192, 3\]"),
        ("gptq-desc-act", "g_idx", lambda indices: indices + 1, "{} has a group index outside"),
    ],
)
def test_wrong_tensor_is_rejected_by_name(write_format, tmp_path, format_name, suffix, change, message):
    write_format("qwen2", format_name, r"layers\.1\.self_attn\.o_proj")
    name = f"model.layers.1.self_attn.o_proj.{suffix}"
    edit_tensors(tmp_path, lambda tensors: tensors | {name: change(tensors.get(name))})
    with pytest.raises(StartupError, match=message.format(re.escape(name))):
        compute_logprobs(tmp_path)


@pytest.mark.parametrize("quantization", ["awq", "fp8"])
def test_draft_model_need_not_have_the_targets_format(write_format, get_source, tmp_path, quantization):
    write_format("qwen2", "awq")
    directories = [str(tmp_path), str(get_source("qwen2")[0])]
    target, draft = directories if quantization == "awq" else directories[::-1]
    config = EngineConfig(
        model=target,
        quantization=quantization,
        speculative_config=SpeculativeConfig(model=draft),
        kv_cache_memory_bytes=2**24,
    )
    (output,) = generate(
        Engine(config, ReferenceKernels(CPU, torch.float32)), [PROMPT], create_greedy_params(3)
    )
    assert len(output.token_ids) == 3


def test_gptq_with_the_wrong_zero_point_format_is_rejected(write_format, tmp_path):
    write_format("qwen2", "gptq")
    edit_config(tmp_path, checkpoint_format="gptq_v2")
    with pytest.raises(StartupError, match="qzeros is asymmetric"):
        compute_logprobs(tmp_path)


def test_quantized_weights_without_a_config_are_rejected(write_format, tmp_path):
    write_format("qwen2", "modelopt-fp8")
    (tmp_path / "hf_quant_config.json").unlink()
    with pytest.raises(StartupError, match=r"q_proj\.weight is stored as torch\.float8_e4m3fn"):
        compute_logprobs(tmp_path)
