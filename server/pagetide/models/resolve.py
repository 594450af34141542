"""Chooses the implementation that serves a checkpoint. It reads no weights, and imports no torch itself."""

import json
import pickle
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pagetide.config.engine import ModelImplementation
from pagetide.errors import StartupError
from pagetide.layers.quantization.config import QuantizationConfig, read_quantization_config
from pagetide.models.config import ModelConfig, parse_config_file
from pagetide.models.registry import MODELS, find_native_model
from pagetide.models.transformers_backend.allowlist import check_allowlist, read_survey

_BACKEND_PACKAGE = "pagetide.models.transformers_backend"


def resolve_model_config(
    directory: Path, model_impl: ModelImplementation, *, isolated: bool = False
) -> ModelConfig:
    """Raises StartupError if nothing can serve the model.

    The transformers backend traces the model. With `isolated`, a subprocess imports torch for that.
    """
    selection = select_implementation(directory, model_impl)
    if isinstance(selection, ModelConfig):
        return selection
    if not isolated:
        return resolve_name(f"{_BACKEND_PACKAGE}.config:create_model_config")(selection)
    process = subprocess.run(
        [sys.executable, "-m", _BACKEND_PACKAGE], input=json.dumps(selection).encode(), stdout=subprocess.PIPE
    )
    if process.returncode:
        raise StartupError(
            f"Tracing the model failed with exit status {process.returncode}: see the log above."
        )
    if isinstance(result := pickle.loads(process.stdout), StartupError):
        raise result
    return result


def select_implementation(directory: Path, model_impl: ModelImplementation) -> ModelConfig | dict[str, Any]:
    """A native model's config, or the fields for the transformers backend. It makes only the cheap checks."""

    def select_from_fields(fields: dict[str, Any]) -> ModelConfig | dict[str, Any]:
        if find_native_model(fields):
            # Validated for both implementations, or transformers would ignore a field that vLLM applies.
            native_fields = _remove_transformers_features(fields)
            config = ModelConfig.from_dict(native_fields)
            if model_impl == "auto" and native_fields == fields:
                return config
        check_allowlist(fields)
        return fields

    return parse_config_file(directory, select_from_fields)


def read_checkpoint_quantization(directory: Path) -> QuantizationConfig | None:
    return parse_config_file(directory, read_quantization_config)


def _remove_transformers_features(fields: dict[str, Any]) -> dict[str, Any]:
    """Remove the features of a native family that only the transformers backend implements."""
    fields, model_type = dict(fields), fields.get("model_type", "")
    if model_type not in read_survey().architectures:
        return fields
    reads_hidden_act = model_type in MODELS and "hidden_act" not in MODELS[model_type].supported_values
    if reads_hidden_act and fields.get("hidden_act") not in (None, "silu", "swish"):
        del fields["hidden_act"]
    if model_type == "llama" and fields.get("mlp_bias"):
        del fields["mlp_bias"]
    for name in "rope_scaling", "rope_parameters":
        if (rope := fields.get(name)) and rope.get("rope_type", rope.get("type")) == "longrope":
            fields[name] = rope | {"rope_type": "default"}
    return fields
