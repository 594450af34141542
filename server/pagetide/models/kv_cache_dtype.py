"""Resolves --kv-cache-dtype, whose default follows the checkpoint. Imports no torch."""

from pathlib import Path
from typing import Any

from pagetide.config.engine import EngineConfig
from pagetide.errors import StartupError
from pagetide.models.config import parse_config_file


def resolve_kv_cache_dtype(config: EngineConfig, model_dtype: str) -> str:
    """Return "fp8" or `model_dtype`. `config.model` must be a local directory."""
    if config.kv_cache_dtype == "auto":
        return "fp8" if _declares_fp8_cache(Path(config.model)) else model_dtype
    if config.kv_cache_dtype not in ("fp8", model_dtype):
        raise StartupError(
            f"--kv-cache-dtype {config.kv_cache_dtype} differs from the model's dtype, {model_dtype}: "
            "use auto or fp8, or set --dtype to match."
        )
    return config.kv_cache_dtype


def _declares_fp8_cache(directory: Path) -> bool:
    quantization = parse_config_file(directory, _get_quantization_config)
    scheme = quantization.get("kv_cache_scheme") or quantization.get("kv_cache_quant_algo")
    if isinstance(scheme, dict):
        return (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    return scheme == "FP8"


def _get_quantization_config(fields: dict[str, Any]) -> dict[str, Any]:
    text_fields = fields.get("text_config") or {}
    return fields.get("quantization_config") or text_fields.get("quantization_config") or {}
