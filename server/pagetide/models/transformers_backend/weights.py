"""Reads a checkpoint by the model's parameter names, through transformers' renamings and conversions."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.pytorch_utils import Conv1D

from pagetide.errors import StartupError
from pagetide.layers.loading import Weights
from pagetide.layers.quantization.formats import TENSOR_SUFFIXES
from pagetide.models.weights import Checkpoint

# Buffers that older releases of transformers saved: causal masks, and the positions 0 to n.
_LEGACY_BUFFERS = r"\.(?:attn|attention)\.(?:masked_)?bias$", r"\.position_ids$"
# A quantized matrix's tensor: a linear layer's name and a suffix, or a stack's name and the end of one.
_LAYER_SUFFIXES = "|".join(each for each in TENSOR_SUFFIXES if each != "weight")
_STACK_SUFFIXES = "|".join(each.removeprefix("weight") for each in TENSOR_SUFFIXES if "weight_" in each)
_QUANTIZED_TENSOR = re.compile(
    rf"(?P<layer>.+)\.(?:{_LAYER_SUFFIXES})|(?P<stack>.+\.(?:gate_up|down)_proj)(?:{_STACK_SUFFIXES})"
)
# What transformers does to separately stored experts, for `gate_up_proj` and then for `down_proj`.
_EXPERT_OPERATIONS = [(MergeModulelist, 0), (Concatenate, 1), (MergeModulelist, 0)]


@dataclass
class _Conversion:
    converter: WeightConverter
    first_target: str
    sources_by_pattern: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    quantized_source: str | None = None  # any one


class ConvertedWeights:
    """A `Weights` in which every linear layer's matrix is [outputs, inputs]."""

    def __init__(self, model: PreTrainedModel, weights: Weights) -> None:
        self._model, self.source = model, weights
        self._transposed_names = {
            f"{name}.weight" for name, module in model.named_modules() if isinstance(module, Conv1D)
        }
        self._sources: dict[str, str] = {}
        self._conversions: dict[str, _Conversion] = {}
        if isinstance(weights, Checkpoint):
            self._map_names(weights)

    def read_tensor(self, name: str, *shape: int) -> Tensor:
        if name in self._transposed_names:
            return self._read_parameter(name, shape[::-1]).T.contiguous()
        return self._read_parameter(name, shape)

    def read_stored_tensor(self, name: str) -> Tensor | None:
        if name not in self._sources or name in self._transposed_names:
            return None
        return self.source.read_stored_tensor(self._sources[name])

    def is_converted(self, name: str) -> bool:
        return name in self._conversions

    def list_quantized_expert_layers(self, name: str, module: Any) -> list[tuple[str, ...]]:
        """The names in `source` of each expert's gate, up and down, if it stores them so, and quantized."""
        gate_up, down = (self._conversions.get(f"{name}.{each}") for each in ("gate_up_proj", "down_proj"))
        if not gate_up or not down or not (gate_up.quantized_source or down.quantized_source):
            return []
        operations = [
            (type(op), getattr(op, "dim", None))
            for each in (gate_up, down)
            for op in each.converter.operations
        ]
        if (
            operations != _EXPERT_OPERATIONS
            or module.is_transposed
            or module.has_bias
            or not module.is_concatenated
        ):
            return []  # converting them raises an error
        patterns = [(each, pattern) for each in (gate_up, down) for pattern in each.converter.source_patterns]
        sources = [each.sources_by_pattern[pattern] for each, pattern in patterns]
        _check_expert_count(name, sources, len(module.down_proj))
        return [tuple(each.removesuffix(".weight") for each in names) for names in zip(*sources, strict=True)]

    def iterate_experts(self, name: str, *shape: int) -> Iterator[Tensor]:
        """Yields [1, ...] for each expert, so that experts stored separately are never all in memory."""
        conversion = self._conversions.get(name)
        if conversion and isinstance(conversion.converter.operations[0], MergeModulelist):
            _check_expert_count(name, conversion.sources_by_pattern.values(), shape[0])
            for index in range(shape[0]):
                yield self._convert_tensors(name, (1, *shape[1:]), slice(index, index + 1))
        else:
            yield from self._read_parameter(name, shape).split(1)

    def get_shape(self, name: str) -> tuple[int, ...] | None:
        return self.source.get_shape(self._sources.get(name, name))

    def skip_tensors(self, prefixes: Iterable[str]) -> None:
        skipped = tuple(prefixes)
        names = [source for name, source in self._sources.items() if name.startswith(skipped)]
        for name, conversion in self._conversions.items():
            if name.startswith(skipped):
                names += [source for sources in conversion.sources_by_pattern.values() for source in sources]
        self.source.skip_tensors(names)

    def list_tied_names(self, embedding_name: str, lm_head_name: str) -> list[str]:
        names = {
            self._sources.get(f"{name}.weight", f"{name}.weight").removesuffix(".weight"): name
            for name in (embedding_name, lm_head_name)
        }
        return [names[stored_name] for stored_name in self.source.list_tied_names(*names)]

    def _map_names(self, checkpoint: Checkpoint) -> None:
        model, parameters = self._model, self._model.state_dict()
        transforms = get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        unused = re.compile("|".join([*_LEGACY_BUFFERS, *(model._keys_to_ignore_on_load_unexpected or ())]))
        stored_names, unused_names = checkpoint.get_stored_names(), []
        # transformers knows only the name that a quantized matrix had, so its tensors follow that name.
        quantized_tensors = _group_quantized_tensors(stored_names)
        for source in sorted(stored_names, key=dot_natural_key):
            stored_name, prefix = stored_names[source], model.base_model_prefix
            name, pattern = rename_source_key(stored_name, renamings, converters, prefix, parameters)
            if name not in parameters and stored_name in parameters:
                name, pattern = stored_name, None
            if name not in parameters:
                is_unused = unused.search(stored_name) or unused.search(name)
                unused_names += [source, *quantized_tensors[source]] if is_unused else []
            elif pattern is None:
                stem, new_stem = source.removesuffix(".weight"), name.removesuffix(".weight")
                self._sources[name] = source
                self._sources |= {
                    new_stem + each.removeprefix(stem): each for each in quantized_tensors[source]
                }
            else:
                converter = next(each for each in converters if pattern in each.source_patterns)
                conversion = self._conversions.get(name) or _Conversion(converter, name)
                conversion.sources_by_pattern[pattern].append(source)
                conversion.quantized_source = next(
                    iter(quantized_tensors[source]), conversion.quantized_source
                )
                for target in converter.target_patterns:
                    self._conversions[name.replace(converter.target_patterns[0], target)] = conversion
        checkpoint.skip_tensors(unused_names)

    def _read_parameter(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name in self._conversions:
            return self._convert_tensors(name, shape, slice(None))
        # Only one of several tied parameters is saved.
        ties = self._model.all_tied_weights_keys
        origin = ties.get(name, name)
        aliases = name, origin, *(alias for alias in ties if ties[alias] == origin)
        source = next((self._sources[alias] for alias in aliases if alias in self._sources), name)
        return self.source.read_tensor(source, *shape)

    def _convert_tensors(self, name: str, shape: tuple[int, ...], selection: slice) -> Tensor:
        conversion, weights = self._conversions[name], self.source
        if conversion.quantized_source:
            raise StartupError(
                f"{conversion.quantized_source} belongs to a quantized matrix that transformers must convert "
                f"to {name}, which is not supported: use the model's unquantized weights."
            )
        converter = copy.deepcopy(conversion.converter)
        for pattern, sources in conversion.sources_by_pattern.items():
            for source in sources[selection]:
                tensor: Any = weights.read_tensor(source, *weights.get_shape(source) or ())
                converter.add_tensor(conversion.first_target, source, pattern, tensor)
        try:
            result = converter.convert(conversion.first_target, model=self._model, config=self._model.config)[
                name
            ]
        except (RuntimeError, KeyError, ValueError) as error:
            raise StartupError(
                f"Cannot convert the tensors of {name} ({error}): download them again."
            ) from None
        result = result[0] if isinstance(result, list) else result
        if result.shape != shape:
            raise StartupError(
                f"{name} is {list(result.shape)} where config.json implies {list(shape)}: "
                "use the config.json that was published with these weights."
            )
        return result


def _group_quantized_tensors(stored_names: dict[str, str]) -> defaultdict[str, list[str]]:
    """Replace them in `stored_names` with their matrices' unquantized names, and return them by those."""
    groups = defaultdict(list)
    for source, stored_name in list(stored_names.items()):
        if match := _QUANTIZED_TENSOR.fullmatch(source):
            stem = match["layer"] or match["stack"]
            is_stack = match["stack"] or stem.endswith((".experts.gate_up_proj", ".experts.down_proj"))
            suffix = "" if is_stack else ".weight"
            stored_names.setdefault(stem + suffix, stored_name.removesuffix(source[len(stem) :]) + suffix)
            groups[stem + suffix].append(source)
    return groups


def _check_expert_count(name: str, source_lists: Iterable[list[str]], num_experts: int) -> None:
    if any(len(names) != num_experts for names in source_lists):
        raise StartupError(
            f"The weights do not have the {num_experts} experts of {name} that config.json declares: "
            "download the model again."
        )
