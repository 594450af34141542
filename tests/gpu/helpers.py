"""Checks that dense models and the MoE and hybrid families share."""

import copy
import gc
import itertools
import random
import warnings
from contextlib import contextmanager
from unittest import mock

import torch
import triton

from benchmarks.gpu.harness import DEVICE, DTYPE, select_by_mode
from pagetide.models.config import ModelConfig
from pagetide.models.loader import create_model
from pagetide.models.weights import RandomWeights
from pagetide.protocol.engine import EngineInfo
from pagetide.protocol.executor import BlockTableUpdate, ScheduledSequence, SchedulerOutput
from pagetide.protocol.kv_cache import plan_kv_cache_layout
from pagetide.worker.model_runner import ModelRunner
from pagetide_kernels.triton import TritonKernels
from pagetide_kernels.triton.graphs import TritonCaptureOps
from tests.support.engine import create_random_prompts

PRECISIONS = {
    "unquantized": {},
    "int8": {"quantization": "int8"},
    "fp8": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}


def unload_kernels():
    """Kernels that earlier tests loaded would hide a late compilation."""
    for each in gc.get_objects():
        if type(each) is triton.JITFunction:
            each.device_caches.clear()


def record_compilations(names):
    return mock.patch.object(triton.knobs.compilation, "listener", lambda src, **_: names.append(src.name))


@contextmanager
def record_synchronizations(locations):
    set_mode = select_by_mode(torch.cuda.set_sync_debug_mode, dry_run=lambda _: None)
    with warnings.catch_warnings(record=True, action="always") as caught:
        set_mode("warn")
        try:
            yield
        finally:
            set_mode("default")
    locations += [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]


def assert_graphs_match_eager_launches(directory, tolerance, pads_eager_steps):
    """Prefill one sequence, in chunks of every captured size in a random order."""
    config, kernels = ModelConfig.from_directory(directory), TritonKernels(DEVICE, DTYPE)
    sizes = select_by_mode([*range(1, 20), *range(31, 530, 16), 256, 512, 513], dry_run=[3, 1])
    rng = random.Random(0)
    rng.shuffle(sizes)
    (prompt,) = create_random_prompts(config.vocab_size, sum(sizes))

    model = create_model(config, RandomWeights(config), kernels)
    layout = plan_kv_cache_layout([layer.kv_cache_spec for layer in model.cached_layers], 16)
    column_counts = layout.count_columns(len(prompt))
    num_blocks = sum(column_counts)
    blocks = rng.sample(range(num_blocks), num_blocks)
    updates = [
        BlockTableUpdate(group, 1, 0, [blocks.pop() for _ in range(count)])
        for group, count in enumerate(column_counts)
    ]
    max_length, max_tokens = select_by_mode((16384, 1024), dry_run=(16, 4))
    info = EngineInfo(DEVICE.type, "", config.vocab_size, max_length, 2, max_tokens, 16, num_blocks)

    def compute_hidden_states(backend, eager):
        runner, results = ModelRunner(model, backend, layout, info, eager=eager), []
        for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
            scheduled = ScheduledSequence(0, 1, start, end, prompt[start:end], start == 0, False, True)
            results.append(runner.execute_model(SchedulerOutput([scheduled], updates)).float())
        return results

    padding_kernels = copy.copy(kernels)
    padding_kernels.capture = TritonCaptureOps(torch.device("cpu"))  # it pads each step, and records nothing
    replayed = compute_hidden_states(kernels, eager=False)
    launched = compute_hidden_states(padding_kernels, eager=not pads_eager_steps)
    for actual, expected in zip(replayed, launched, strict=True):
        assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance, len(actual)
