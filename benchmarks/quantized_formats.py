"""Quantizes a matrix to each published format by round-to-nearest, and back, with the reference libraries.

transformers writes its own FP8, and compressed-tensors computes and packs the rest. AWQ, GPTQ, ModelOpt and
gpt-oss are its tensors rearranged, and all but GPTQ are read back by a library's own reader for that format.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from compressed_tensors.compressors import BaseCompressor, pack_to_int32, unpack_from_int32
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.entrypoints.convert.converters.modelopt import ModelOptConverter
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch import Tensor
from torch.nn import functional
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

type Tensors = dict[str, Tensor]  # of one linear layer, by suffix

GROUP_SIZE = 64  # SmolLM2-360M is 960 wide
_AWQ_OUTPUT_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


class Format(NamedTuple):
    config: dict[str, Any]  # `quantization_config`, or the content of `hf_quant_config.json`
    # Takes the weight and an order of its columns, which only formats with activation ordering use.
    quantize: Callable[[Tensor, Tensor], Tensors]
    dequantize: Callable[[Tensors], Tensor]  # to float32


def create_scheme(preset: str, **changes: Any) -> QuantizationScheme:
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    scheme.format = infer_module_format(torch.nn.Linear, scheme)
    return scheme


def _compress_weight(
    scheme: QuantizationScheme, weight: Tensor, scale_dtype: torch.dtype | None = None
) -> Tensors:
    args, scale_dtype, weight = scheme.weights, scale_dtype or weight.dtype, weight.float()
    height, width = args.block_structure or (1, args.group_size or weight.shape[1])
    blocks = _pad_to_blocks(weight, height, width).unflatten(1, (-1, width)).unflatten(0, (-1, height))
    low, high = weight.aminmax() if args.strategy == "tensor" else (blocks.amin((1, 3)), blocks.amax((1, 3)))
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(low.min(), high.max())
    scale, zero_point = calculate_qparams(low, high, args, state.get("weight_global_scale"))
    state |= {"weight_scale": scale.to(scale_dtype), "weight_zero_point": zero_point}
    return _get_compressor(scheme).compress(state, scheme)


def _decompress_weight(scheme: QuantizationScheme, tensors: Tensors) -> Tensor:
    scale = tensors["weight_scale"]
    if scheme.weights.strategy == "tensor_group":  # its decompressor rounds to bfloat16
        num_rows, num_bytes = tensors["weight_packed"].shape
        values = unpack_fp4_from_uint8(tensors["weight_packed"], num_rows, 2 * num_bytes).float()
        return dequantize(
            values, scale.float(), args=scheme.weights, global_scale=tensors["weight_global_scale"]
        )
    tensors = tensors | {"weight_scale": scale.float() if scale.is_floating_point() else scale}
    return _get_compressor(scheme).decompress(tensors, scheme)["weight"].float()


def _get_compressor(scheme: QuantizationScheme) -> Any:
    return BaseCompressor.get_value_from_registry(scheme.format)


def _pad_to_blocks(matrix: Tensor, height: int, width: int) -> Tensor:
    return functional.pad(matrix, (0, -matrix.shape[1] % width, 0, -len(matrix) % height))


def _reorder_columns(scheme: QuantizationScheme, tensors: Tensors, order: Tensor) -> Tensors:
    bits = scheme.weights.num_bits
    values = unpack_from_int32(tensors["weight_packed"], bits, tensors["weight_shape"])
    return tensors | {"weight_packed": pack_to_int32(values[:, order], bits)}


def _compress_reordered(
    scheme: QuantizationScheme, weight: Tensor, order: Tensor, scale_dtype: torch.dtype | None = None
) -> Tensors:
    """compressed-tensors does not write `g_idx`, so this quantizes the permuted matrix and restores it."""
    tensors = _reorder_columns(
        scheme, _compress_weight(scheme, weight[:, order], scale_dtype), order.argsort()
    )
    return tensors | {"weight_g_idx": (order.argsort() // scheme.weights.group_size).int()}


def _decompress_reordered(scheme: QuantizationScheme, tensors: Tensors) -> Tensor:
    order = tensors["weight_g_idx"].argsort(stable=True)
    return _decompress_weight(scheme, _reorder_columns(scheme, tensors, order))[:, order.argsort()]


def create_compressed_tensors_format(scheme: QuantizationScheme, *, is_reordered: bool = False) -> Format:
    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=scheme.format,
        quantization_status="compressed",
        ignore=["lm_head"],
    ).model_dump(mode="json")
    if is_reordered:
        config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
        return Format(config, partial(_compress_reordered, scheme), partial(_decompress_reordered, scheme))
    activations = scheme.input_activations
    static_scales = {"input_scale": torch.ones(1)} if activations and not activations.dynamic else {}
    return Format(
        config,
        lambda weight, _: _compress_weight(scheme, weight) | static_scales,
        partial(_decompress_weight, scheme),
    )


def create_fp8_format(block_size: tuple[int, int] | None, scale_fmt: str = "float") -> Format:
    """As Qwen and DeepSeek publish it, or with no blocks as Ministral 3 does."""
    config = FineGrainedFP8Config("dynamic" if block_size else "static", block_size, scale_fmt=scale_fmt)
    quantizer, block = SimpleNamespace(quantization_config=config), block_size or (1, 1)

    def quantize_weight(
        weight: Tensor, _: Tensor
    ) -> Tensors:  # transformers skips a matrix with partial blocks
        codes, scales = Fp8Quantize(quantizer).convert({"x.weight": _pad_to_blocks(weight, *block)}).values()
        if block_size:
            return {"weight": codes[: len(weight), : weight.shape[1]], "weight_scale_inv": scales}
        return {
            "weight": codes,
            "weight_scale_inv": scales.reshape(()),
            "activation_scale": torch.tensor(1.0),
        }

    def dequantize_weight(tensors: Tensors) -> Tensor:
        codes, scales = tensors["weight"], torch.atleast_2d(tensors["weight_scale_inv"])
        padded = _pad_to_blocks(codes.float(), *block)
        return Fp8Dequantize(quantizer)._dequantize_one(padded, scales, torch.float32)[
            : len(codes), : codes.shape[1]
        ]

    return Format(config.to_dict(), quantize_weight, dequantize_weight)


def create_modelopt_format(algorithm: str) -> Format:
    scheme = create_scheme(algorithm)
    quantization = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    config = {"producer": {"name": "modelopt"}, "quantization": quantization}

    def quantize_weight(weight: Tensor, _: Tensor) -> Tensors:
        tensors = _compress_weight(scheme, weight, torch.float32) | {"input_scale": torch.tensor(1.0)}
        if algorithm == "FP8":
            return tensors | {"weight_scale": tensors["weight_scale"].reshape(())}
        tensors["weight"] = tensors.pop("weight_packed")
        tensors["weight_scale_2"] = 1 / tensors.pop("weight_global_scale").reshape(())
        return tensors

    return Format(
        config,
        quantize_weight,
        lambda tensors: _decompress_weight(scheme, _convert_tensors(ModelOptConverter(config), tensors)),
    )


def create_awq_format() -> Format:
    scheme = create_scheme("W4A16_ASYM", group_size=GROUP_SIZE)
    config = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": GROUP_SIZE,
        "zero_point": True,
        "version": "gemm",
    }

    def pack_outputs(values: Tensor) -> Tensor:
        return pack_to_int32(values.T.unflatten(1, (-1, 8))[..., _AWQ_OUTPUT_ORDER].flatten(1), 4)

    def quantize_weight(weight: Tensor, _: Tensor) -> Tensors:
        tensors = _compress_weight(scheme, weight, torch.float16)
        scales = tensors["weight_scale"]
        return {
            "qweight": pack_outputs(unpack_from_int32(tensors["weight_packed"], 4, weight.shape)),
            "qzeros": pack_outputs(unpack_from_int32(tensors["weight_zero_point"], 4, scales.shape, 0)),
            "scales": scales.T,
        }

    converter = AutoAWQConverter.from_autoawq_config(config)
    return Format(
        config,
        quantize_weight,
        lambda tensors: _decompress_weight(scheme, _convert_tensors(converter, tensors)),
    )


def create_gptq_format(bits: int, *, sym: bool, desc_act: bool = False, version: str = "gptq") -> Format:
    """Its tensors are compressed-tensors' transposed, with zero points minus 1 in the first version."""
    scheme = create_scheme("W4A16", num_bits=bits, group_size=GROUP_SIZE, symmetric=sym)
    config = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": GROUP_SIZE,
        "sym": sym,
        "desc_act": desc_act,
    }
    decrement = int(("1" if bits == 4 else "01") * (32 // bits), 16) if version == "gptq" else 0

    def quantize_weight(weight: Tensor, order: Tensor) -> Tensors:
        tensors = _compress_reordered(
            scheme, weight, order if desc_act else order.sort().values, torch.float16
        )
        scales = tensors["weight_scale"]
        zero_points = pack_to_int32(torch.zeros_like(scales, dtype=torch.int8), bits, 0)
        return {
            "qweight": tensors["weight_packed"].T,
            "qzeros": tensors.get("weight_zero_point", zero_points).T - decrement,
            "scales": scales.T,
            "g_idx": tensors["weight_g_idx"],
        }

    def dequantize_weight(tensors: Tensors) -> Tensor:
        converted = {
            "weight_packed": tensors["qweight"].T.contiguous(),
            "weight_zero_point": (tensors["qzeros"] + decrement).T,
            "weight_scale": tensors["scales"].T,
            "weight_g_idx": tensors["g_idx"],
            "weight_shape": torch.tensor([tensors["scales"].shape[1], len(tensors["g_idx"])]),
        }
        if sym:
            del converted["weight_zero_point"]
        return _decompress_reordered(scheme, converted)

    return Format(config | {"checkpoint_format": version}, quantize_weight, dequantize_weight)


def create_gpt_oss_format() -> Format:
    """For one expert as gpt-oss stores it unquantized: [inputs, outputs]."""
    scheme = create_scheme("MXFP4A16")

    def quantize_weight(weight: Tensor, _: Tensor) -> Tensors:
        tensors = _compress_weight(scheme, weight.T.contiguous())
        return {
            "weight_blocks": tensors["weight_packed"].unflatten(1, (-1, 16)),
            "weight_scales": tensors["weight_scale"],
        }

    def dequantize_weight(tensors: Tensors) -> Tensor:
        return convert_moe_packed_tensors(*(each[None] for each in tensors.values()), dtype=torch.float32)[0]

    return Format({"quant_method": "mxfp4"}, quantize_weight, dequantize_weight)


def _convert_tensors(converter: Any, tensors: Tensors) -> Tensors:
    converted = converter.process({f"layer.{suffix}": tensor for suffix, tensor in tensors.items()})
    return {name.removeprefix("layer."): tensor for name, tensor in converted.items()}


# Those for linear layers.
FORMATS = {
    "fp8-tensor": create_fp8_format(None),
    "fp8-block": create_fp8_format((128, 128)),
    "ct-fp8-tensor": create_compressed_tensors_format(create_scheme("FP8")),
    "ct-fp8-channel": create_compressed_tensors_format(create_scheme("FP8_DYNAMIC")),
    "ct-fp8-block": create_compressed_tensors_format(create_scheme("FP8_BLOCK")),
    "modelopt-fp8": create_modelopt_format("FP8"),
    "ct-w8a8": create_compressed_tensors_format(create_scheme("W8A8")),
    "gptq-8bit": create_gptq_format(8, sym=True),
    "ct-w4a16": create_compressed_tensors_format(create_scheme("W4A16", group_size=GROUP_SIZE)),
    "ct-w4a16-asym": create_compressed_tensors_format(create_scheme("W4A16_ASYM", group_size=GROUP_SIZE)),
    "ct-w4a16-g-idx": create_compressed_tensors_format(
        create_scheme("W4A16", group_size=GROUP_SIZE), is_reordered=True
    ),
    "awq": create_awq_format(),
    "gptq": create_gptq_format(4, sym=True),
    "gptq-desc-act": create_gptq_format(4, sym=False, desc_act=True),
    "gptq-v2": create_gptq_format(4, sym=False, version="gptq_v2"),
    "ct-mxfp4": create_compressed_tensors_format(create_scheme("MXFP4A16")),
    "ct-nvfp4": create_compressed_tensors_format(create_scheme("NVFP4")),
    "modelopt-nvfp4": create_modelopt_format("NVFP4"),
}
