"""Where a model's tensors come from, one at a time: safetensors files, or a random generator."""

import ctypes
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pagetide.errors import StartupError
from pagetide.layers.loading import FLOAT_DTYPES
from pagetide.layers.quantization.formats import CODE_SUFFIXES
from pagetide.models.config import ModelConfig
from pagetide.models.shards import find_shards

# Multimodal checkpoints nest the text model in one of these.
_WRAPPER_PREFIX = re.compile(r"^(?:model\.)?language_model\.(?:model\.)?")
_LAYER_INDEX = re.compile(r"model\.layers\.(\d+)\.")
_UNUSED_TENSOR = re.compile(
    # Vision and audio encoders, and their projectors.
    r"^(?:model\.)?(?:visual|vision_tower|vision_embedder|audio_tower|embed_vision|embed_audio|multi_modal_projector)\."
    r"|^(?:model\.)?(?:mtp|medusa_head|v_head|value_head|score)\."  # heads for drafting and for training
    r"|rotary_emb\.|\.weight_shape$"  # derived from the config
    r"|\.(?:q|k|v|kv|prob)_(?:scale|zero_point)$"  # of quantized attention
    # Kernels quantize activations dynamically, or not at all.
    r"|(?:\.|_proj_)(?:input|output|activation)_(?:scale|global_scale|zero_point)$"
)
# If one of these is all zeros, so is every logit.
_NONZERO_TENSORS = ("model.embed_tokens.weight", "lm_head.weight")
# A file is mapped again after a share of the checkpoint's bytes, within these bounds. That releases its
# pages, but parses its header again.
_MAPPED_SHARE, _MIN_MAPPED_BYTES, _MAX_MAPPED_BYTES = 1 / 64, 2**22, 2**25


class Checkpoint:
    """Tensors go by their names in a text-only checkpoint."""

    def __init__(self, directory: Path) -> None:
        self._directory, paths = directory, find_shards(directory)
        self._locations = {
            strip_wrapper_prefix(name): (path, name)
            for path in paths
            for name in _open_file(path).keys()  # noqa: SIM118
        }
        share_bytes = _MAPPED_SHARE * sum(path.stat().st_size for path in paths)
        self._remap_bytes = min(max(share_bytes, _MIN_MAPPED_BYTES), _MAX_MAPPED_BYTES)
        self._unread_names = dict.fromkeys(self._locations)
        self._mapped_file: _MappedFile | None = None

    def read_tensor(self, name: str, *shape: int) -> Tensor:
        if name not in self._locations:
            raise StartupError(f"The weights in {self._directory} lack {name}: download the model again.")
        self._unread_names.pop(name, None)
        tensor = self._map_tensor(name)
        if tensor.shape != shape:
            raise StartupError(
                f"{name} is {list(tensor.shape)} where config.json implies {list(shape)}: "
                "use the config.json that was published with these weights."
            )
        if tensor.dtype not in FLOAT_DTYPES:
            raise StartupError(
                f"{name} is stored as {tensor.dtype}, and no supported quantization config covers it: "
                "use the config.json that was published with these weights, or unquantized weights."
            )
        # Checking a few rows first avoids scanning a whole table.
        if name in _NONZERO_TENSORS and not tensor[:64].any() and not tensor.any():
            raise StartupError(
                f"{name} is all zeros, so {self._locations[name][0]} is corrupt: download it again."
            )
        return tensor

    def read_stored_tensor(self, name: str) -> Tensor | None:
        self._unread_names.pop(name, None)
        return self._map_tensor(name) if name in self._locations else None

    def get_shape(self, name: str) -> tuple[int, ...] | None:
        return tuple(self._map_tensor(name).shape) if name in self._locations else None

    def get_stored_names(self) -> dict[str, str]:
        """Each tensor's name in the files."""
        return {name: stored_name for name, (_, stored_name) in self._locations.items()}

    def skip_tensors(self, prefixes: Iterable[str]) -> None:
        skipped = tuple(prefixes)
        self._unread_names = {name: None for name in self._unread_names if not name.startswith(skipped)}

    def list_tied_names(self, embedding_name: str, lm_head_name: str) -> list[str]:
        """Either may have been saved. Two that differ were trained separately, so both are used."""
        names = [
            name
            for name in (embedding_name, lm_head_name)
            if any(f"{name}.{suffix}" in self._locations for suffix in CODE_SUFFIXES)
        ]
        if len(names) == 2 and not self._are_equal_floats(*(f"{name}.weight" for name in names)):
            return names
        self.skip_tensors(f"{name}.weight" for name in names[1:])
        return names[:1] or [embedding_name]

    def reject_unread_tensors(self, num_layers: int) -> None:
        """Raise if a tensor was never read and is not known to be unused. Then release the last file."""
        for name in self._unread_names:
            layer = _LAYER_INDEX.match(name)  # later layers are multi-token prediction heads
            if _UNUSED_TENSOR.search(name) or (layer and int(layer[1]) >= num_layers):
                continue
            if not name.endswith(".bias") or self._map_tensor(name).any():  # a zero bias changes nothing
                raise StartupError(
                    f"The weights in {self._directory} include {name}, which config.json does not declare: "
                    "use the config.json that was published with these weights, or a supported model."
                )
        self._mapped_file = None
        _release_free_heap()

    def _are_equal_floats(self, *names: str) -> bool:
        tensors = [self._map_tensor(name) for name in names if name in self._locations]
        return sum(each.dtype in FLOAT_DTYPES for each in tensors) == 2 and torch.equal(*tensors)

    def _map_tensor(self, name: str) -> Tensor:
        path, stored_name = self._locations[name]
        file = self._mapped_file
        if not file or file.path != path or (file.num_bytes > self._remap_bytes and name not in file.names):
            file = self._mapped_file = _MappedFile(path, _open_file(path))
            _release_free_heap()
        tensor = file.handle.get_tensor(stored_name)
        file.num_bytes += 0 if name in file.names else tensor.nbytes
        file.names.add(name)
        return tensor


@dataclass
class _MappedFile:
    """Its pages stay resident for as long as it or any of its tensors exists."""

    path: Path
    handle: safe_open
    names: set[str] = field(default_factory=set)  # of the tensors that were read
    num_bytes: int = 0


class RandomWeights:
    """The same weights at every start, scaled so that activations stay near 1."""

    def __init__(self, config: ModelConfig | None = None) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._attention_scale = config.attention_layers[0].scale if config else None
        self._norm_offset = config.norm_offset if config else 0

    def read_tensor(self, name: str, *shape: int) -> Tensor:
        if not shape:
            return self.read_tensor(name, 1)[0]
        # Generating billions of numbers would take minutes, so the rows are overlapping views of one vector.
        values = torch.randn(sum(shape), generator=self._generator)
        if ".k_norm." in name and self._attention_scale == 1:  # then this norm must keep the scores near 1
            return (1 + 0.1 * values) / math.sqrt(len(values))
        if name.endswith("A_log"):  # a slow decay, so that recurrent states hold many tokens
            return 0.1 * values - 3
        if "norm" in name and "linear_attn" not in name:
            return 0.1 * values + 1 - self._norm_offset
        if len(shape) == 1:
            return 0.1 * values + ("norm" in name or "scal" in name)
        matrices = (values / math.sqrt(shape[-1])).bfloat16().as_strided(shape, [1] * len(shape))
        return matrices.clone(memory_format=torch.contiguous_format) if len(shape) == 2 else matrices

    def read_stored_tensor(self, name: str) -> Tensor | None:
        return None

    def get_shape(self, name: str) -> tuple[int, ...] | None:
        return None

    def skip_tensors(self, prefixes: Iterable[str]) -> None:
        pass

    def list_tied_names(self, embedding_name: str, lm_head_name: str) -> list[str]:
        return [embedding_name]


def strip_wrapper_prefix(name: str) -> str:
    return _WRAPPER_PREFIX.sub("model.", name).replace("model.lm_head.", "lm_head.")


def _release_free_heap() -> None:
    """glibc keeps the copies that packing frees, and small allocations then prevent their reuse."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def _open_file(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is missing, truncated or corrupt ({error}): download it again.") from None
