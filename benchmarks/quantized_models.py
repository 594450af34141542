"""Writes a model in each quantized format, by round-to-nearest with no calibration data."""

import argparse
import json
import re
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks.context import log_progress
from benchmarks.quantized_formats import FORMATS, Format, Tensors
from pagetide.models.config import MODELOPT_CONFIG_FILE
from pagetide.models.hub import locate_model
from pagetide.models.shards import INDEX_FILE, SINGLE_FILE, find_shards

# The decoder's matrices, apart from routers and DeltaNet's narrow projections, as most publishers choose.
DECODER_MATRICES = r"layers\.\d+\.(?!.*(?:gate|router|router\.proj|in_proj_b?a?)\.weight$)"


def write_quantized_model(
    source: Path,
    output_directory: Path,
    config: dict,
    select_format: Callable[[str], Format | None],
    *,
    dequantize: bool = False,
) -> Tensors:
    """`select_format` takes a matrix's name. With `dequantize`, returns the model's dequantized tensors."""
    shutil.copytree(
        source,
        output_directory,
        ignore=shutil.ignore_patterns("*.safetensors", INDEX_FILE),
        dirs_exist_ok=True,
    )
    if "quantization" in config:
        (output_directory / MODELOPT_CONFIG_FILE).write_text(json.dumps(config))
    else:
        fields = json.loads((source / "config.json").read_text()) | {"quantization_config": config}
        (output_directory / "config.json").write_text(json.dumps(fields, indent=2))
    stored, dequantized = {}, {}
    for path in find_shards(source):
        for name, weight in load_file(path).items():
            is_stack = weight.ndim == 3 and name.endswith(("gate_up_proj", "down_proj"))
            is_matrix = is_stack or (weight.ndim == 2 and name.endswith(".weight"))
            if not (matrix_format := is_matrix and select_format(name)):
                stored[name] = dequantized[name] = weight
                continue
            parts = [
                matrix_format.quantize(each, _create_column_order(name, each))
                for each in (weight if is_stack else [weight])
            ]
            for suffix in parts[0]:
                if is_stack:
                    stack_suffix = (
                        suffix.removeprefix("weight") if suffix.startswith("weight") else f"_{suffix}"
                    )
                    stored[name + stack_suffix] = torch.stack([part[suffix] for part in parts])
                else:
                    stored[name.removesuffix("weight") + suffix] = parts[0][suffix].clone(
                        memory_format=torch.contiguous_format
                    )
            if dequantize:
                dequantized[name] = torch.stack([matrix_format.dequantize(part) for part in parts]).view(
                    weight.shape
                )
    save_file(stored, output_directory / SINGLE_FILE, {"format": "pt"})
    return dequantized if dequantize else {}


def _create_column_order(name: str, weight: Tensor) -> Tensor:
    """Arbitrary, but shared by the layers of one module that have one width, as a calibrated order is."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.rsplit(".", 2)[0].encode()))
    return torch.randperm(weight.shape[1], generator=generator)


def select_matrices(matrix_format: Format, pattern: str = DECODER_MATRICES) -> Callable[[str], Format | None]:
    return lambda name: matrix_format if re.search(pattern, name) else None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantized_models", description=__doc__)
    parser.add_argument("output_directory", type=Path, help="It gets a subdirectory for each format")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="A Hub name or a directory"
    )
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS), help="Default: all")
    args = parser.parse_args()
    source = locate_model(args.model)
    for name in args.formats:
        log_progress(f"Writing {args.output_directory / name}")
        write_quantized_model(
            source, args.output_directory / name, FORMATS[name].config, select_matrices(FORMATS[name])
        )


if __name__ == "__main__":
    main()
