"""Reads a checkpoint's `quantization_config`, and rejects what no reader implements. Imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pagetide.errors import StartupError

if TYPE_CHECKING:
    from pagetide_kernels.ops.quantized import ElementType

type Fields = dict[str, Any]

LOAD_TIME_METHODS = ("int8", "fp8")  # the values of --quantization that convert a 16-bit checkpoint


@dataclass(frozen=True)
class WeightScheme:
    """Each block of `block_rows` by `group_size` weights has one scale. None stands for a whole axis."""

    element_type: "ElementType"
    group_size: int | None = None
    block_rows: int | None = 1
    has_zero_points: bool = False
    is_reordered: bool = False  # a `g_idx` tensor assigns the columns to groups

    def __post_init__(self) -> None:
        if (size := self.group_size) is not None and (size <= 0 or (size % 32 and size != 16)):
            raise _create_unsupported_error(f"group_size={size}", "16 or a multiple of 32")
        if self.block_rows is not None and self.block_rows <= 0:
            raise _create_unsupported_error(f"A block of {self.block_rows} rows", "a positive size")

    @property
    def bits(self) -> int:
        return 4 if self.element_type in ("uint4", "e2m1") else 8

    @property
    def bytes_per_parameter(self) -> float:
        bytes_per_group = (1 if self.element_type == "e2m1" else 2) + self.has_zero_points * self.bits / 8
        return self.bits / 8 + (bytes_per_group / self.group_size if self.group_size else 0)


@dataclass(frozen=True)
class QuantizationConfig:
    """The stored tensors decide whether a layer is quantized, and with which of `schemes`."""

    method: str  # `quant_method`
    schemes: tuple[WeightScheme, ...]
    has_decremented_zero_points: bool = False  # GPTQ's first format stores them minus 1

    @property
    def quantizes_only_experts(self) -> bool:
        return self.method == "mxfp4"

    def list_flag_values(self) -> list[str]:
        """The values of --quantization that name this format."""
        values, types = [self.method], {scheme.element_type for scheme in self.schemes}
        if types == {"e4m3"}:
            values.append("fp8")
        if types == {"uint8"}:
            values.append("int8")
        if self.schemes == (MXFP4,):
            values.append("mxfp4")
        if self.method == "modelopt" and NVFP4 in self.schemes:
            values.append("modelopt_fp4")
        return list(dict.fromkeys(values))


def read_quantization_config(model_fields: Fields) -> QuantizationConfig | None:
    """From the fields of `config.json`. None if the weights are not quantized."""
    text_fields = model_fields.get("text_config") or {}
    if not (fields := model_fields.get("quantization_config") or text_fields.get("quantization_config")):
        return None
    method = str(fields.get("quant_method") or ("modelopt" if "quant_algo" in fields else None)).lower()
    method = "modelopt" if method.startswith("modelopt") else method
    if method not in _SCHEME_READERS:
        raise _create_unsupported_error(f"quant_method={method}", ", ".join(_SCHEME_READERS))
    for name in _UNSUPPORTED_FEATURES:
        if fields.get(name):
            raise _create_unsupported_error(name, "none")
    if not (schemes := tuple(dict.fromkeys(_SCHEME_READERS[method](fields)))):
        return None
    return QuantizationConfig(method, schemes, method == "gptq" and _read_gptq_format(fields) == "gptq")


def check_quantization_flag(flag: str | None, checkpoint: QuantizationConfig | None) -> None:
    """Raise StartupError unless --quantization `flag` converts the checkpoint or names its format."""
    if flag is None:
        return
    if checkpoint is None and flag not in LOAD_TIME_METHODS:
        raise StartupError(
            f"--quantization {flag} names a checkpoint format, and this model's weights are not quantized: "
            f"omit it, or use {' or '.join(LOAD_TIME_METHODS)} to quantize them at load time."
        )
    if checkpoint and flag not in (values := checkpoint.list_flag_values()):
        raise StartupError(
            f"--quantization {flag} does not match the checkpoint, which is already quantized "
            f"({', '.join(values)}): omit it."
        )


def _read_choice(fields: Fields, name: str, *supported: Any) -> Any:
    """The first supported value is the default."""
    value = supported[0] if fields.get(name) is None else fields[name]
    if (normalized := value.lower() if isinstance(value, str) else value) not in supported:
        raise _create_unsupported_error(f"{name}={value}", " or ".join(map(str, supported)))
    return normalized


def _read_fp8_schemes(fields: Fields) -> list[WeightScheme]:
    _read_choice(fields, "fmt", "e4m3")
    for name in "expert_dtype", "store_dtype":
        _read_choice(fields, name, "fp8")
    if "weight_block_size" not in fields:  # vLLM then assumes one scale, and transformers assumes blocks
        return [FP8_TENSOR, FP8_BLOCK]
    if fields["weight_block_size"] is None:
        return [FP8_TENSOR]
    block_rows, group_size = fields["weight_block_size"]
    return [WeightScheme("e4m3", group_size, block_rows)]


def _read_compressed_tensors_schemes(fields: Fields) -> list[WeightScheme]:
    # A sparse model that is stored densely is an ordinary one, some of whose weights are 0.
    if (sparse_format := (fields.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _create_unsupported_error(f"sparsity_config with format={sparse_format}", "format=dense")
    schemes = []
    for group in (fields.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            _read_choice(group if group.get("format") else fields, "format", *_COMPRESSED_TENSORS_FORMATS)
            schemes.append(_read_compressed_tensors_scheme(weights))
    return schemes


def _read_compressed_tensors_scheme(fields: Fields) -> WeightScheme:
    kind = _read_choice(fields, "type", "int", "float"), _read_choice(fields, "num_bits", 8, 4)
    group_size = None if fields.get("group_size") == -1 else fields.get("group_size")
    default_strategy = "group" if group_size else "channel" if fields.get("group_size") else "tensor"
    strategy = fields.get("strategy") or default_strategy
    blocks: dict[str, Any] = {
        "tensor": (None, None),
        "channel": (1, None),
        "group": (1, group_size),
        "tensor_group": (1, group_size),
        "block": fields.get("block_structure"),
    }
    block_rows, group_size = blocks[_read_choice({"strategy": strategy}, "strategy", *blocks)]
    if kind[0] == "float" or strategy == "block":
        _read_choice(fields, "symmetric", True)
    _read_choice(fields, "dynamic", False)
    scheme = WeightScheme(
        _ELEMENT_TYPES[kind],
        group_size,
        block_rows,
        has_zero_points=fields.get("symmetric") is False,
        is_reordered=fields.get("actorder") in (True, "group", "dynamic"),
    )
    if scheme.element_type == "e2m1" and scheme not in (MXFP4, NVFP4):
        raise _create_unsupported_error(f"FP4 with group_size={group_size}", "NVFP4 or MXFP4")
    return scheme


def _read_modelopt_schemes(fields: Fields) -> list[WeightScheme]:
    if not fields["quant_algo"]:  # only the KV cache was calibrated
        return []
    layers = [fields]
    if fields["quant_algo"].upper() == "MIXED_PRECISION":
        entries = fields["quantized_layers"].values()
        layers = [each if isinstance(each, dict) else {"quant_algo": each} for each in entries]
    return [_MODELOPT_SCHEMES[_read_choice(each, "quant_algo", *_MODELOPT_SCHEMES)] for each in layers]


def _read_awq_schemes(fields: Fields) -> list[WeightScheme]:
    for name in "version", "format":
        _read_choice(fields, name, "gemm")
    for name in "bits", "w_bit":
        _read_choice(fields, name, 4)
    return [WeightScheme("uint4", _read_group_size(fields), has_zero_points=fields.get("zero_point", True))]


def _read_gptq_schemes(fields: Fields) -> list[WeightScheme]:
    _read_choice(fields, "pack_dtype", "int32")
    # `dynamic` overrides fields for the layers that match a pattern.
    layers = [fields, *(fields | each for each in (fields.get("dynamic") or {}).values() if each)]
    return [
        WeightScheme(
            _ELEMENT_TYPES["int", _read_choice(each, "bits", 4, 8)],
            _read_group_size(each),
            has_zero_points=not each.get("sym", True),
            is_reordered=bool(each.get("desc_act") and _read_group_size(each)),
        )
        for each in layers
    ]


def _read_gptq_format(fields: Fields) -> str:
    name = "checkpoint_format" if fields.get("checkpoint_format") else "format"
    return _read_choice(fields, name, "gptq", "gptq_v2")


def _read_group_size(fields: Fields) -> int | None:
    size = fields.get("group_size", fields.get("q_group_size", 128))
    return None if size == -1 else size


def _create_unsupported_error(setting: str, supported: str) -> StartupError:
    return StartupError(
        f"{setting} in the quantization config is not supported: use a checkpoint with {supported}."
    )


FP8_TENSOR = WeightScheme("e4m3", block_rows=None)
FP8_CHANNEL = WeightScheme("e4m3")
FP8_BLOCK = WeightScheme("e4m3", 128, 128)
MXFP4 = WeightScheme("e2m1", 32)
NVFP4 = WeightScheme("e2m1", 16)  # it also has a global scale

# Each changes the function that the stored weights compute, or how they are stored.
_UNSUPPORTED_FEATURES = (
    "transform_config",
    "moe_sparsity_config",
    "rotation",
    "rotation_config",
    "hadamard_config",
    "adapter",
    "pre_quant_scale",
    "is_marlin_format",
)
_ELEMENT_TYPES: dict[tuple[str, int], "ElementType"] = {
    ("int", 8): "uint8",
    ("int", 4): "uint4",
    ("float", 8): "e4m3",
    ("float", 4): "e2m1",
}
_COMPRESSED_TENSORS_FORMATS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "mxfp8-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)
_MODELOPT_SCHEMES = {
    "fp8": FP8_TENSOR,
    "fp8_per_channel_per_token": FP8_CHANNEL,
    "fp8_pb_wo": FP8_BLOCK,
    "nvfp4": NVFP4,
    "w4a16_nvfp4": NVFP4,
}
_SCHEME_READERS: dict[str, Callable[[Fields], list[WeightScheme]]] = {
    "fp8": _read_fp8_schemes,
    "compressed-tensors": _read_compressed_tensors_schemes,
    "modelopt": _read_modelopt_schemes,
    "awq": _read_awq_schemes,
    "gptq": _read_gptq_schemes,
    "mxfp4": lambda _: [MXFP4],
}
