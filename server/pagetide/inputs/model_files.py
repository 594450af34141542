"""Locates a model's directory, and reads its configuration files."""

import json
from pathlib import Path
from typing import Any

from pagetide.config.engine import EngineConfig
from pagetide.errors import StartupError
from pagetide.layers.quantization.config import check_quantization_flag
from pagetide.models.hub import locate_model
from pagetide.models.resolve import read_checkpoint_quantization, resolve_model_config, select_implementation


def prepare_model_directory(config: EngineConfig) -> Path:
    """Resolve the model once, so that the tokenizer and the engine load the same revision."""
    if config.quantization or config.tensor_parallel_size > 1:  # Validate them before the weights download.
        config_directory = locate_model(config.model, config.revision, config.download_dir, weights=False)
        check_quantization_flag(config.quantization, read_checkpoint_quantization(config_directory))
    if config.tensor_parallel_size > 1:
        resolve_model_config(config_directory, config.model_impl, isolated=True).get_shard_config(
            config.tensor_parallel_size
        )
    weights = config.load_format != "dummy"
    directory = locate_model(
        config.model, config.revision, config.download_dir, weights=weights, model_impl=config.model_impl
    )
    select_implementation(
        directory, config.model_impl
    )  # Report a wrong directory before a missing tokenizer.
    return directory


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"{path} cannot be read ({error}): it must be a UTF-8 file.") from None


def read_json_config(path: Path) -> dict[str, Any]:
    """Read an optional JSON file. Return {} if it does not exist."""
    try:
        config = json.loads(read_text(path)) if path.exists() else {}
    except json.JSONDecodeError as error:
        raise StartupError(f"{path} is not JSON ({error}): fix it or download it again.") from None
    if not isinstance(config, dict):
        raise StartupError(f"{path} is not a JSON object: fix it or download it again.")
    return config
