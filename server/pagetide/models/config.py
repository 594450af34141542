"""Reads and validates `config.json`. Imports no torch."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pagetide.distributed.shard import get_padded_shard_size
from pagetide.errors import StartupError
from pagetide.layers.quantization.config import QuantizationConfig, read_quantization_config
from pagetide.models.layer_config import AttentionConfig, LayerConfig
from pagetide.models.layer_readers import read_size
from pagetide.models.registry import MODELS, ModelEntry, find_native_model
from pagetide.models.rope_config import derive_context_length
from pagetide.models.shards import INDEX_FILE, SINGLE_FILE

MODELOPT_CONFIG_FILE = "hf_quant_config.json"

# Fields that change the output in transformers or vLLM, each with its supported values besides null.
# They may be at the top level or among the RoPE parameters.
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "ada_rms_norm_t_cond": (False,),
    "attention_chunk_size": (),
    "compression_config": (),
    "dual_chunk_attention_config": (),
    "extrapolation_factor": (1,),
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "llama_4_scaling": (),
    "logit_scale": (1,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({},),
    "rope_dim": (),
    "rotary_emb_fraction": (1,),
    "rotary_pct": (1,),
    "transformers_weights": (SINGLE_FILE, INDEX_FILE),
    "use_fope": (False,),
}


@dataclass(frozen=True)
class ModelConfig:
    """What the engine needs to know of any model. A model class reads its own fields from `hf_config`."""

    model_class: str  # as module:name
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerConfig, ...]
    max_positions: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    dtype: str
    hf_config: dict[str, Any] = field(
        compare=False, repr=False
    )  # the text model's, in a multimodal checkpoint
    norm_offset: float = 0  # the checkpoint stores RMSNorm weights minus this
    self_check_class: str | None = None  # a model class that builds `layers`, if `model_class` does not
    supports_cuda_graphs: bool = True
    quantization: QuantizationConfig | None = None  # of the stored weights

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def attention_layers(self) -> list[AttentionConfig]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionConfig)]

    @property
    def num_active_parameters(self) -> int:
        """Of the matrices that each token is multiplied by. Norms and biases are negligible."""
        return self.hidden_size * (self.vocab_size + sum(layer.active_width for layer in self.layers))

    @property
    def num_parameters(self) -> int:
        width = sum(layer.active_width + layer.inactive_width for layer in self.layers)
        return self.hidden_size * width + self.num_embedding_parameters

    @property
    def num_embedding_parameters(self) -> int:
        """Including the LM head's."""
        width = sum(layer.per_layer_input_size for layer in self.layers)
        return self.vocab_size * (width + self.hidden_size * (1 if self.tie_word_embeddings else 2))

    @property
    def num_expert_parameters(self) -> int:
        moes = [layer.moe for layer in self.layers if layer.moe]
        return 3 * self.hidden_size * sum(moe.num_experts * moe.intermediate_size for moe in moes)

    def get_self_check_config(self) -> Self:
        return replace(self, model_class=self.self_check_class or self.model_class)

    def get_shard_config(self, world_size: int) -> Self:
        """The sizes of one tensor-parallel rank's shard. Raises StartupError if the heads do not divide."""
        if world_size == 1:
            return self
        mixers = [layer.mixer for layer in self.layers]
        if mixer := next((each for each in mixers if not each.can_shard(world_size)), None):
            sizes = range(1, self.hidden_size + 1)
            valid_sizes = [size for size in sizes if all(each.can_shard(size) for each in mixers)]
            raise StartupError(
                f"--tensor-parallel-size {world_size} does not divide the model's {mixer.describe_heads()}: "
                f"use one of {', '.join(map(str, valid_sizes))}."
            )
        return replace(
            self,
            layers=tuple(layer.get_shard_config(world_size) for layer in self.layers),
            vocab_size=get_padded_shard_size(self.vocab_size, world_size, min_padding=1),
        )

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        return parse_config_file(directory, cls.from_dict)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        if (native_model := find_native_model(fields)) is None:
            name = (fields.get("architectures") or [fields["model_type"]])[0]
            raise StartupError(f"{name} is not supported: use a model that docs/models.md lists.")
        entry = MODELS[native_model[0]]
        fields = entry.config_defaults | native_model[1] | entry.config_overrides
        quantization = read_quantization_config(fields)
        _reject_unsupported_fields(fields, entry)
        vocab_size, hidden_size, num_layers, _ = (
            read_size(fields, name)
            for name in ("vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings")
        )
        layers = tuple(entry.read_layer(fields, index) for index in range(num_layers))
        all_rope_parameters = [
            each.mixer.rope_parameters for each in layers if isinstance(each.mixer, AttentionConfig)
        ]
        if not all_rope_parameters:
            raise StartupError(
                "A model with no full_attention layer is not supported: use one that has some."
            )
        for rope_parameters in all_rope_parameters:
            _reject_unsupported_fields(rope_parameters, entry)
        return cls(
            model_class=entry.model_class,
            vocab_size=vocab_size,
            hidden_size=hidden_size,
            layers=layers,
            max_positions=min(derive_context_length(fields, each) for each in all_rope_parameters),
            rms_norm_eps=fields.get("rms_norm_eps", 1e-6),
            tie_word_embeddings=fields.get("tie_word_embeddings", False),
            dtype=fields.get("dtype") or fields.get("torch_dtype") or "float32",
            hf_config=fields,
            norm_offset=entry.norm_offset,
            quantization=quantization,
        )


def parse_config_file[T](directory: Path, parse: Callable[[dict[str, Any]], T]) -> T:
    path = directory / "config.json"
    try:
        return parse(_merge_modelopt_config(json.loads(path.read_bytes()), directory / MODELOPT_CONFIG_FILE))
    except OSError as error:
        raise StartupError(f"Cannot read {path} ({error.strerror}): give a Hugging Face model.") from None
    except KeyError as error:
        raise StartupError(f"{path} lacks {error}: restore the file as it was published.") from None
    except (ValueError, TypeError, AttributeError, IndexError, ArithmeticError) as error:
        raise StartupError(f"{path} is malformed ({error}): restore it as it was published.") from None


def _merge_modelopt_config(fields: dict[str, Any], path: Path) -> dict[str, Any]:
    """ModelOpt describes its quantization in this file, and only its later releases in `config.json` too."""
    declared = fields.get("quantization_config") or {}
    if not path.exists() or not declared.get("quant_method", "modelopt").startswith("modelopt"):
        return fields
    try:
        content = json.loads(path.read_bytes())
        merged = {"quant_method": "modelopt"} | content.get("quantization", content) | declared
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise StartupError(f"{path} is malformed ({error}): restore it as it was published.") from None
    return fields | {"quantization_config": merged}


def _reject_unsupported_fields(fields: dict[str, Any], entry: ModelEntry) -> None:
    for name, supported in (_SUPPORTED_VALUES | entry.supported_values).items():
        if supported is not None and (value := fields.get(name)) is not None and value not in supported:
            setting = name if isinstance(value, dict | list) else f"{name}={value}"
            remedy = f"with {name}={supported[0]}" if supported else "without it"
            raise StartupError(f"{setting} in config.json is not supported: use a model {remedy}.")
