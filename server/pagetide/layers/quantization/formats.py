"""The tensors in which each `quant_method` stores a matrix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from pagetide.errors import StartupError
from pagetide.layers.loading import FLOAT_DTYPES, Weights
from pagetide.layers.quantization.config import MXFP4, NVFP4, QuantizationConfig, WeightScheme
from pagetide.layers.quantization.stored_matrix import CodeReader, StoredMatrix, select_rows
from pagetide_kernels.reference.quantized import DEFAULT_ZERO_POINTS

CODE_SUFFIXES = ("qweight", "weight_packed", "weight_blocks", "weight")
_SCALE_SUFFIXES = ("weight_scale", "weight_scale_inv", "weight_scales")  # all multiply the codes
TENSOR_SUFFIXES = (
    *CODE_SUFFIXES,
    *_SCALE_SUFFIXES,
    *("weight_global_scale", "weight_scale_2", "weight_zero_point", "weight_g_idx"),
    *("scales", "qzeros", "g_idx"),
)
_EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)  # of scales that are powers of two
_AWQ_NIBBLES = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])  # where a word holds each of its eight outputs

type Shape = tuple[int, ...]


class _NamedTensor(NamedTuple):
    name: str
    tensor: Tensor | None


@dataclass(frozen=True)
class _MatrixTensors:
    """The tensors of one linear layer or expert, by suffix."""

    find_tensor: Callable[[str], _NamedTensor]
    num_rows: int
    num_columns: int
    expert_index: int | None = None  # if the first axis of each tensor is the expert
    is_transposed: bool = False

    def find_suffix(self, *suffixes: str) -> str | None:
        return next((each for each in suffixes if self.find_tensor(each).tensor is not None), None)

    def read_tensor(self, suffix: str, dtypes: tuple[torch.dtype, ...], *shapes: Shape) -> Tensor:
        name, stored = self.find_tensor(suffix)
        if stored is None:
            raise StartupError(
                f"The weights lack {name}, which the quantization config implies: download the model again."
            )
        tensor = stored if self.expert_index is None else stored[self.expert_index]
        tensor = tensor.T if self.is_transposed and tensor.ndim == 2 else tensor
        if tensor.dtype not in dtypes or tensor.shape not in shapes:
            expected = shapes[0][::-1] if self.is_transposed else shapes[0]
            expected = expected if self.expert_index is None else (len(stored), *expected)
            raise StartupError(
                f"{name} is {stored.dtype} {list(stored.shape)} where config.json implies "
                f"{tensor.dtype if tensor.dtype in dtypes else dtypes[0]} {list(expected)}: "
                "use the config.json that was published with these weights."
            )
        return tensor

    def read_blocks(self, suffix: str, dtypes: tuple[torch.dtype, ...], scheme: WeightScheme) -> Tensor:
        """[row blocks, groups]"""
        num_groups = -(-self.num_columns // (scheme.group_size or self.num_columns))
        num_blocks = -(-self.num_rows // (scheme.block_rows or self.num_rows))
        shapes: list[Shape] = [(num_blocks, num_groups), (num_blocks, 1, num_groups, 1)]
        shapes += [(num_blocks,)] * (num_groups == 1) + [()] * (num_blocks == num_groups == 1)
        if scheme.block_rows is None and ".gate_up_proj" in self.find_tensor(suffix).name:
            shapes += [(2,), (2, 1)] * (self.expert_index is not None)  # one for each half
        return self.read_tensor(suffix, dtypes, *shapes).reshape(-1, num_groups)

    def create_error(self, suffix: str, problem: str) -> StartupError:
        return StartupError(f"{self.find_tensor(suffix).name} {problem}: download the model again.")


def open_quantized_matrix(
    config: QuantizationConfig, weights: Weights, name: str, num_rows: int, num_columns: int
) -> StoredMatrix | None:
    """None if the linear layer `name` is not quantized."""

    def find_tensor(suffix: str) -> _NamedTensor:
        return _NamedTensor(f"{name}.{suffix}", weights.read_stored_tensor(f"{name}.{suffix}"))

    tensors = _MatrixTensors(cache(find_tensor), num_rows, num_columns)
    return _open_matrix(config, tensors) if _is_quantized(tensors) else None


def open_quantized_stack(
    config: QuantizationConfig, weights: Weights, name: str, shape: tuple[int, int, int], is_transposed: bool
) -> list[StoredMatrix] | None:
    """A matrix for each expert, of a stack [experts, outputs, inputs]. None if it is not quantized."""
    num_experts, num_rows, num_columns = shape

    def find_tensor(suffix: str) -> _NamedTensor:
        tensor = weights.read_stored_tensor(tensor_name := find_stack_tensor(weights, name, suffix))
        if tensor is not None and tensor.shape[:1] != (num_experts,):
            raise StartupError(
                f"{tensor_name} is {list(tensor.shape)} where config.json implies {num_experts} experts: "
                "use the config.json that was published with these weights."
            )
        return _NamedTensor(tensor_name, tensor)

    tensors = _MatrixTensors(cache(find_tensor), num_rows, num_columns)
    if not _is_quantized(tensors):
        return None
    suffix = tensors.find_suffix(*CODE_SUFFIXES)
    if is_transposed and suffix not in ("weight", "weight_blocks"):  # gpt-oss's blocks are never transposed
        raise StartupError(
            f"{tensors.find_tensor(suffix or '').name} is not supported for a model with transposed experts: "
            "use an MXFP4 or FP8 checkpoint."
        )
    tensors = replace(tensors, is_transposed=is_transposed and suffix == "weight")
    return [_open_matrix(config, replace(tensors, expert_index=index)) for index in range(num_experts)]


def find_stack_tensor(weights: Weights, stack_name: str, suffix: str) -> str:
    """compressed-tensors appends the suffix to the stack's name, and transformers drops its `weight`."""
    name = f"{stack_name}.{suffix}"
    if suffix.startswith("weight") and weights.get_shape(name) is None:
        return stack_name + suffix.removeprefix("weight")
    return name


def _is_quantized(tensors: _MatrixTensors) -> bool:
    if (suffix := tensors.find_suffix(*CODE_SUFFIXES)) != "weight":
        return suffix is not None
    weight = tensors.find_tensor(suffix).tensor
    # Reading a float weight that has a scale as codes rejects it.
    return weight is None or weight.dtype not in FLOAT_DTYPES or bool(tensors.find_suffix(*_SCALE_SUFFIXES))


def _open_matrix(config: QuantizationConfig, tensors: _MatrixTensors) -> StoredMatrix:
    """With the first scheme that the tensors fit."""
    code_errors, scale_errors = [], []
    for scheme in config.schemes:
        try:
            read_codes = _open_codes(config.method, scheme, tensors)
        except StartupError as error:
            code_errors.append(error)
            continue
        try:
            if config.method in ("awq", "gptq"):
                return _open_input_major_matrix(config, scheme, tensors, read_codes)
            return _open_output_major_matrix(config, scheme, tensors, read_codes)
        except StartupError as error:
            scale_errors.append(error)
    raise (scale_errors or code_errors)[0]


def _open_codes(method: str, scheme: WeightScheme, tensors: _MatrixTensors) -> CodeReader:
    rows, columns, bits = tensors.num_rows, tensors.num_columns, scheme.bits
    num_words = -(-columns * bits // 32)
    if method == "awq":
        return partial(_unpack_awq, tensors.read_tensor("qweight", (torch.int32,), (columns, -(-rows // 8))))
    if method == "gptq":
        return partial(
            _unpack_words, tensors.read_tensor("qweight", (torch.int32,), (num_words, rows)).T, bits
        )
    suffix = tensors.find_suffix(*CODE_SUFFIXES) or "weight"
    if scheme.element_type == "e4m3":
        words = tensors.read_tensor("weight", (torch.float8_e4m3fn,), (rows, columns)).view(torch.uint8)
    elif scheme.element_type == "e2m1":
        shape = (rows, -(-columns // 32), 16) if suffix == "weight_blocks" else (rows, -(-columns // 2))
        words = tensors.read_tensor(suffix, (torch.uint8,), shape).flatten(1)
    elif suffix == "weight" and bits == 8:
        signed = tensors.read_tensor("weight", (torch.int8,), (rows, columns)).view(torch.uint8)
        return lambda *selection: _unpack_words(signed, 8, *selection) ^ 128
    else:
        words = tensors.read_tensor("weight_packed", (torch.int32,), (rows, num_words))
    return partial(_unpack_words, words, bits)


def _open_output_major_matrix(
    config: QuantizationConfig, scheme: WeightScheme, tensors: _MatrixTensors, read_codes: CodeReader
) -> StoredMatrix:
    """transformers' FP8, compressed-tensors, ModelOpt and gpt-oss."""
    default_suffix = {"fp8": "weight_scale_inv", "mxfp4": "weight_scales"}.get(config.method, "weight_scale")
    suffix = tensors.find_suffix(default_suffix, *_SCALE_SUFFIXES) or default_suffix
    dtypes = {MXFP4: _EXPONENT_DTYPES, NVFP4: (torch.float8_e4m3fn,)}.get(
        scheme, FLOAT_DTYPES + _EXPONENT_DTYPES * (scheme.element_type == "e4m3")
    )
    scales = tensors.read_blocks(suffix, dtypes, scheme)
    group_size = scheme.group_size or tensors.num_columns
    return StoredMatrix(
        scheme.element_type,
        range(tensors.num_rows),
        read_codes,
        tensors.find_tensor(suffix).name,
        scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales,
        scheme.block_rows or tensors.num_rows // len(scales),
        group_size,
        _read_signed_zero_points(scheme, tensors, scales.shape[1]),
        _read_global_scales(config.method, tensors) if scheme == NVFP4 else None,
        _read_group_indices(scheme, tensors, "weight_g_idx", group_size),
    )


def _open_input_major_matrix(
    config: QuantizationConfig, scheme: WeightScheme, tensors: _MatrixTensors, read_codes: CodeReader
) -> StoredMatrix:
    """AWQ and GPTQ, whose scales are [groups, outputs]."""
    rows, group_size = tensors.num_rows, scheme.group_size or tensors.num_columns
    num_groups = -(-tensors.num_columns // group_size)
    scales, zero_points = tensors.read_tensor("scales", FLOAT_DTYPES, (num_groups, rows)), None
    if config.method == "gptq" or scheme.has_zero_points or tensors.find_suffix("qzeros"):
        words = tensors.read_tensor("qzeros", (torch.int32,), (num_groups, -(-rows * scheme.bits // 32)))
        if config.has_decremented_zero_points:  # in whole words, so a zero point of 0 borrows from the next
            words = words + (0x11111111 if scheme.bits == 4 else 0x01010101)
        zero_points = (
            _unpack_awq(words, torch.arange(rows), range(num_groups))
            if config.method == "awq"
            else _unpack_words(words, scheme.bits, torch.arange(num_groups), range(rows)).T
        )
    return StoredMatrix(
        scheme.element_type,
        range(rows),
        read_codes,
        tensors.find_tensor("scales").name,
        scales.T,
        1,
        group_size,
        _drop_default_zero_points(scheme, tensors, "qzeros", zero_points),
        None,
        _read_group_indices(scheme, tensors, "g_idx", group_size),
    )


def _read_signed_zero_points(scheme: WeightScheme, tensors: _MatrixTensors, num_groups: int) -> Tensor | None:
    suffix, rows = "weight_zero_point", tensors.num_rows
    stored = tensors.find_tensor(suffix).tensor
    if stored is None and not scheme.has_zero_points:
        return None
    if stored is None or stored.dtype == torch.int32:  # packed along the outputs
        words = tensors.read_tensor(suffix, (torch.int32,), (-(-rows * scheme.bits // 32), num_groups))
        zero_points = _unpack_words(words.T, scheme.bits, torch.arange(num_groups), range(rows)).T
    elif scheme.has_zero_points:
        signed = tensors.read_blocks(suffix, (torch.int8,), scheme)
        zero_points = (signed.int() + DEFAULT_ZERO_POINTS[scheme.element_type]).byte()
        zero_points = zero_points.repeat_interleave(rows // len(signed), dim=0)
    else:
        zero_points = stored.float() + DEFAULT_ZERO_POINTS[scheme.element_type]
    return _drop_default_zero_points(scheme, tensors, suffix, zero_points)


def _drop_default_zero_points(
    scheme: WeightScheme, tensors: _MatrixTensors, suffix: str, zero_points: Tensor | None
) -> Tensor | None:
    """Symmetric checkpoints may store them too. Other values reveal a wrong config, such as GPTQ's format."""
    if zero_points is None or scheme.has_zero_points:
        return zero_points
    if (zero_points != DEFAULT_ZERO_POINTS[scheme.element_type]).any():
        raise tensors.create_error(suffix, "is asymmetric, though the quantization config is symmetric")
    return None


def _read_global_scales(method: str, tensors: _MatrixTensors) -> Tensor:
    """For each row. ModelOpt stores the multiplier, and compressed-tensors its reciprocal."""
    suffix = "weight_scale_2" if method == "modelopt" else "weight_global_scale"
    stored = tensors.read_blocks(suffix, FLOAT_DTYPES, WeightScheme("e2m1", block_rows=None)).float()
    scales = stored if method == "modelopt" else stored.reciprocal()
    if not (stored.isfinite() & scales.isfinite()).all():
        raise tensors.create_error(suffix, f"is {stored.flatten().tolist()}, so it is corrupt")
    return scales.repeat_interleave(tensors.num_rows // len(scales))


def _read_group_indices(
    scheme: WeightScheme, tensors: _MatrixTensors, suffix: str, group_size: int
) -> Tensor | None:
    if not scheme.is_reordered and not tensors.find_suffix(suffix):
        return None
    indices = tensors.read_tensor(suffix, (torch.int32, torch.int64), (tensors.num_columns,)).long()
    adjacent = torch.arange(tensors.num_columns) // group_size
    # compressed-tensors initializes the tensor to -1.
    if torch.equal(indices, adjacent) or (not scheme.is_reordered and (indices == -1).all()):
        return None
    if indices.min() < 0 or indices.max() > adjacent[-1]:
        raise tensors.create_error(suffix, f"has a group index outside [0, {adjacent[-1]}]")
    return indices


def _unpack_words(words: Tensor, bits: int, rows: Tensor, columns: range) -> Tensor:
    """Each word holds adjacent columns, the first in its lowest bits."""
    per_word = 8 * words.itemsize // bits
    selected = select_rows(words[:, columns.start // per_word : -(-columns.stop // per_word)], rows)
    codes = selected.flatten().view(torch.uint8).view(len(rows), -1)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
    return codes.narrow(1, columns.start % per_word, len(columns))


def _unpack_awq(words: Tensor, rows: Tensor, columns: range) -> Tensor:
    """`words` is [columns, rows / 8]."""
    nibbles = rows // 8 * 8 + _AWQ_NIBBLES[rows % 8]
    pairs = select_rows(words[columns.start : columns.stop].view(torch.uint8).T, nibbles // 2)
    return pairs >> (nibbles % 2 * 4).byte()[:, None] & 15
