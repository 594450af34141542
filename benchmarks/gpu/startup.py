"""From a new process to a ready engine, on a checkpoint that was just written and so is in the page cache."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.gpu import harness
from benchmarks.gpu.harness import DTYPE, Metrics, select_by_mode
from benchmarks.gpu.models import LLAMA_8B
from pagetide.models.config import ModelConfig
from pagetide.models.loader import create_model
from pagetide.models.weights import RandomWeights
from pagetide_kernels.reference import ReferenceKernels

SHARDS = 4
_START_ENGINE = """
import sys, time
from benchmarks.gpu import harness
harness.create_engine(sys.argv[1], load_format="auto")
harness.IS_DRY_RUN or harness.torch.cuda.synchronize()
print(time.time())
"""


def measure_startup(directory: Path) -> Iterator[Metrics]:
    """A new pod has an empty Triton cache, so the first start is the one that counts."""
    _write_checkpoint(harness.write_config(directory, LLAMA_8B))
    environment = os.environ | {"TRITON_CACHE_DIR": str(directory / "triton")}
    for figure in select_by_mode(["seconds", "seconds_with_kernels_cached"], dry_run=["seconds"]):
        started_at = time.time()
        output = subprocess.check_output([sys.executable, "-c", _START_ENGINE, directory], env=environment)
        yield {figure: float(output.split()[-1]) - started_at}


class _ShapeRecorder(RandomWeights):
    """Weights that only record the name and shape of each tensor."""

    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}

    def read_tensor(self, name: str, *shape: int) -> Tensor:
        self.shapes[name] = shape
        return torch.zeros(1).expand(shape)


def _write_checkpoint(directory: Path) -> None:
    recorder, weights = _ShapeRecorder(), RandomWeights()
    create_model(
        ModelConfig.from_directory(directory), recorder, ReferenceKernels(torch.device("meta"), DTYPE)
    )
    files = {name: f"model-{index % SHARDS}.safetensors" for index, name in enumerate(recorder.shapes)}
    for file in set(files.values()):
        shard = {
            name: weights.read_tensor(name, *recorder.shapes[name]).bfloat16()
            for name in files
            if files[name] == file
        }
        save_file(shard, directory / file)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
