"""The start-up self-check passes correct kernels for every family, and rejects a faulty one of each kind."""

import os
from functools import partial

import pytest
import torch

from pagetide.errors import StartupError
from pagetide.layers.quantization.matrices import MatrixLayout
from pagetide.models.config import ModelConfig
from pagetide.models.registry import WRAPPERS
from pagetide.protocol.engine import EngineInfo
from pagetide.protocol.kv_cache import FullAttentionSpec, plan_kv_cache_layout
from pagetide.worker import self_check
from pagetide_kernels.reference import ReferenceKernels
from tests.kernels.conftest import HAS_GPU, create_kernels
from tests.support.checkpoints import SMALL, VOCAB_SIZE
from tests.support.families import FAMILIES
from tests.support.scheduler import PAGE_FORMAT

DEVICE = torch.device("cpu")
LAYER_ERROR = "a layer's output is off"


def create_config(family, **fields):
    model_type, settings = FAMILIES[family]
    text_fields = SMALL | settings | fields
    is_wrapper = model_type in WRAPPERS
    return ModelConfig.from_dict(
        {"model_type": model_type} | ({"text_config": text_fields} if is_wrapper else text_fields)
    )


@pytest.fixture
def run_self_check(monkeypatch):
    monkeypatch.setattr(self_check, "PREFIX_TOKENS", 32)
    monkeypatch.setattr(self_check, "SUFFIX_LENGTHS", (1, 5))
    info = EngineInfo(DEVICE.type, "", VOCAB_SIZE, 512, 2, 64, block_size=16, num_blocks=0)
    return lambda kernels, config, quantization=None, **options: self_check.check_kernels(
        kernels, config, info, quantization, eager=False, **options
    )


def round_linear_outputs(ops):
    """As on a GPU."""
    apply_linear = ops.apply_linear
    ops.apply_linear = lambda x, weight: apply_linear(x, weight).bfloat16()


@pytest.mark.parametrize("quantization", [None, *["int8"] * HAS_GPU])
def test_self_check_passes_triton_kernels(run_self_check, quantization):
    config = create_config("qwen3", num_attention_heads=3, num_key_value_heads=1)
    run_self_check(create_kernels("triton-float16"), config, quantization)


@pytest.mark.parametrize("family", FAMILIES)
def test_self_check_passes_products_rounded_to_bfloat16(run_self_check, monkeypatch, family):
    monkeypatch.setattr(self_check, "PREFIX_TOKENS", 192)
    kernels = ReferenceKernels(DEVICE, torch.bfloat16)
    round_linear_outputs(kernels.linear)
    head_dims = (
        {"head_dim": 256, "global_head_dim": 512} if "gemma4" in family else {}
    )  # its scores are unscaled
    run_self_check(kernels, create_config(family, **head_dims))


def test_self_check_passes_int8_products_rounded_to_bfloat16(run_self_check, monkeypatch):
    monkeypatch.setattr(self_check, "PREFIX_TOKENS", 400)  # enough for one row to be over 4% off
    kernels = ReferenceKernels(DEVICE, torch.bfloat16)
    round_linear_outputs(kernels.int8_linear)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "head_dim": 64}
    run_self_check(
        kernels, create_config("qwen3", num_attention_heads=9, num_key_value_heads=3, **sizes), "int8"
    )


def test_self_check_allows_for_the_fp8_cache_and_rejects_its_faults(run_self_check, monkeypatch):
    monkeypatch.setattr(self_check, "PREFIX_TOKENS", 256)
    kernels, config = ReferenceKernels(DEVICE, torch.bfloat16), create_config("gpt_oss", head_dim=128)
    round_linear_outputs(kernels.linear)
    run_self_check(kernels, config, kv_cache_dtype="fp8")
    corrupt_op(monkeypatch, kernels.fp8_attention, "compute_attention", lambda result: result * 0.5)
    with pytest.raises(StartupError, match=LAYER_ERROR):
        run_self_check(kernels, config, kv_cache_dtype="fp8")


def corrupt_op(monkeypatch, ops, op_name, corrupt_result):
    op = getattr(ops, op_name)
    monkeypatch.setattr(ops, op_name, lambda *args, **kwargs: corrupt_result(op(*args, **kwargs)))


@pytest.mark.parametrize(
    ("op_family", "op_name", "corrupt_result", "message"),
    [
        ("attention", "compute_attention", lambda result: result.roll(1, 1), LAYER_ERROR),
        ("attention", "compute_attention", lambda result: result * 1.3, LAYER_ERROR),
        ("attention", "apply_rope_and_cache", lambda result: result * torch.nan, LAYER_ERROR),
        ("linear", "apply_gated_linear", lambda result: result * 0.7, LAYER_ERROR),
        ("sampling", "sample_tokens", lambda result: result + 1, "sampled tokens differ"),
    ],
)
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_self_check_rejects_faulty_kernels(
    run_self_check, monkeypatch, quantization, op_family, op_name, corrupt_result, message
):
    kernels = ReferenceKernels(DEVICE, torch.bfloat16)
    ops = kernels.int8_linear if op_family == "linear" and quantization else getattr(kernels, op_family)
    corrupt_op(monkeypatch, ops, op_name, corrupt_result)
    with pytest.raises(StartupError, match=message):
        run_self_check(kernels, create_config("qwen3"), quantization)


@pytest.mark.parametrize(
    ("family", "op_family", "op_name", "corrupt_result", "message"),
    [
        ("qwen3_5", "delta_net", "apply_delta_net", lambda result: result * 0.7, LAYER_ERROR),
        ("qwen3_5", "elementwise", "apply_sigmoid_gate", lambda result: -result, LAYER_ERROR),
        ("gemma4", "elementwise", "apply_gated_activation", lambda result: result.roll(1, 1), LAYER_ERROR),
        ("gpt_oss", "moe", "apply_experts", lambda result: result * 0.7, LAYER_ERROR),
        # Only the routed check has an expert 5.
        (
            "qwen3_moe",
            "moe",
            "route_tokens",
            lambda result: result._replace(expert_ids=result.expert_ids % 5),
            "routed experts",
        ),
    ],
)
def test_self_check_covers_each_kind_of_layer(
    run_self_check, monkeypatch, family, op_family, op_name, corrupt_result, message
):
    kernels = ReferenceKernels(DEVICE, torch.bfloat16)
    corrupt_op(monkeypatch, getattr(kernels, op_family), op_name, corrupt_result)
    with pytest.raises(StartupError, match=message):
        run_self_check(kernels, create_config(family))


@pytest.mark.parametrize("ignored_param", ["window", "sinks"])
def test_self_check_covers_windows_and_sinks(run_self_check, ignored_param):
    kernels = ReferenceKernels(DEVICE, torch.bfloat16)
    compute_attention = kernels.attention.compute_attention
    kernels.attention.compute_attention = lambda *args: compute_attention(
        *args[:3], args[3]._replace(**{ignored_param: None})
    )
    with pytest.raises(StartupError, match=LAYER_ERROR):
        run_self_check(kernels, create_config("gpt_oss"))


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
@pytest.mark.parametrize(
    ("max_model_len", "max_num_seqs", "budget"), [(2, 1, 1), (17, 3, 3), (64, 8, 8), (200, 256, 8192)]
)
def test_self_check_runs_within_any_limits(family, max_model_len, max_num_seqs, budget):
    info = EngineInfo(DEVICE.type, "", VOCAB_SIZE, max_model_len, max_num_seqs, budget, 16, num_blocks=0)
    self_check.check_kernels(
        ReferenceKernels(DEVICE, torch.float32), create_config(family), info, None, eager=True
    )
    batches = self_check._create_batches(info, plan_kv_cache_layout([FullAttentionSpec(PAGE_FORMAT)], 16))
    lengths = [sum(each.end - each.start for each in batch.sequences) for batch in batches]
    assert 0 < min(lengths) <= max(lengths) <= budget


QUANTIZATION_CONFIGS = {
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "gptq": {"quant_method": "gptq", "group_size": 32, "desc_act": True, "sym": False},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "mxfp4": {"quant_method": "mxfp4"},
}


def round_inputs_to_fp8(ops, *op_names):
    """As a backend may."""

    def run_op(op, x, *args, **kwargs):
        scales = x.float().abs().amax(1, keepdim=True).clamp_min(1e-20) / 448
        return op((x / scales).to(torch.float8_e4m3fn).float() * scales, *args, **kwargs)

    for name in op_names:
        setattr(ops, name, partial(run_op, getattr(ops, name)))


@pytest.mark.parametrize(
    ("family", "name"),
    [("qwen3_5_moe", "fp8")]
    + [("qwen3_moe", "gptq"), ("gemma4", "nvfp4"), ("gpt_oss", "mxfp4")]
    * bool(os.environ.get("PAGETIDE_ALL_VARIANTS")),
)
def test_self_check_passes_quantized_products_of_fp8_activations(run_self_check, family, name):
    kernels = ReferenceKernels(DEVICE, torch.bfloat16)
    round_inputs_to_fp8(kernels.quantized_linear, "apply_linear", "apply_gated_linear")
    round_inputs_to_fp8(kernels.quantized_moe, "apply_experts")
    run_self_check(kernels, create_config(family, quantization_config=QUANTIZATION_CONFIGS[name]))


@pytest.mark.parametrize(
    ("op_family", "op_name"),
    [
        ("quantized_linear", "apply_linear"),
        ("quantized_linear", "apply_gated_linear"),
        ("quantized_moe", "apply_experts"),
    ],
)
@pytest.mark.parametrize("source", ["config", "flag", "tensors"])
def test_self_check_rejects_faulty_quantized_kernels(run_self_check, monkeypatch, source, op_family, op_name):
    kernels = ReferenceKernels(DEVICE, torch.bfloat16)
    corrupt_op(monkeypatch, getattr(kernels, op_family), op_name, lambda result: result * 0.5)
    config = create_config(
        "qwen3_moe", quantization_config=QUANTIZATION_CONFIGS["fp8"] if source == "config" else None
    )
    layout = MatrixLayout("uint4", 16, has_zero_points=True)
    layouts = (
        {("linear", layout), ("gated", layout), ("experts", layout, layout)} if source == "tensors" else None
    )
    with pytest.raises(StartupError, match="output is off"):
        run_self_check(kernels, config, "fp8" if source == "flag" else None, packed_layouts=layouts)
