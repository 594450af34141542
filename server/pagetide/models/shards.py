"""Lists a checkpoint's safetensors files. Imports no torch."""

import json
from pathlib import Path, PurePosixPath

from pagetide.errors import StartupError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def find_shards(directory: Path) -> list[Path]:
    """The single file takes precedence, as in transformers: an index next to it is often stale."""
    if (directory / SINGLE_FILE).exists():
        return [directory / SINGLE_FILE]
    if not (directory / INDEX_FILE).exists():
        raise StartupError(f"{directory} has no {SINGLE_FILE} or index: convert the weights to safetensors.")
    return [directory / name for name in read_shard_names(directory / INDEX_FILE)]


def read_shard_names(index_path: Path) -> list[str]:
    """The files that the index lists, relative to its directory."""
    try:
        paths = {PurePosixPath(name) for name in json.loads(index_path.read_bytes())["weight_map"].values()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{index_path} is malformed ({error}): download it again.") from None
    for path in paths:
        if path.is_absolute() or ".." in path.parts or path.suffix != ".safetensors":
            raise StartupError(
                f"{index_path} lists {str(path)!r}: shards must be .safetensors files in the model directory."
            )
    return sorted(map(str, paths))
