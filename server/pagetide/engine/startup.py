"""The order of the engine's start-up: load the model and any draft model, then size the KV cache."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pagetide.config.engine import EngineConfig, ModelImplementation
from pagetide.errors import StartupError
from pagetide.executor.local import Executor
from pagetide.executor.multiprocess import MultiprocessExecutor
from pagetide.layers.quantization.config import LOAD_TIME_METHODS
from pagetide.models.hub import locate_model
from pagetide.models.resolve import read_checkpoint_quantization, resolve_model_config
from pagetide.protocol.engine import EngineInfo
from pagetide.worker.device import check_device
from pagetide.worker.memory import resolve_engine_infos
from pagetide_kernels import Kernels


class Executors(NamedTuple):
    target: Executor
    draft: Executor | None
    info: EngineInfo


def start_executors(
    config: EngineConfig, kernels: Kernels | None, on_failure: Callable[[str], None] | None
) -> Executors:
    check_device(config)
    target = _create_executor(config, on_failure)
    with target.guard_workers(StartupError):
        # First, so that an incompatible draft model is rejected before the target's weights load.
        draft = _load_draft_model(config, kernels)
        target.load_model(_download_model(config), kernels)
        executors = [target, draft] if draft else [target]
        profiles = [executor.worker.get_memory_profile() for executor in executors]
        infos = resolve_engine_infos(config, profiles, target.get_free_memory())
        target.initialize_cache(infos[0], profiles[0].layout)
        if draft:
            draft.initialize_cache(infos[1], profiles[1].layout, is_draft=True)
    return Executors(target, draft, replace(infos[0], kv_cache_dtype=target.kv_cache_dtype))


def _create_executor(config: EngineConfig, on_failure: Callable[[str], None] | None) -> Executor:
    if (world_size := config.tensor_parallel_size) == 1:
        return Executor()
    # Validated first, or a typo could start thousands of processes.
    resolve_model_config(_locate_config(config), config.model_impl).get_shard_config(world_size)
    return MultiprocessExecutor(world_size, on_failure)


def _load_draft_model(config: EngineConfig, kernels: Kernels | None) -> Executor | None:
    if not (speculative := config.speculative_config) or not speculative.model:
        return None
    # Unsharded on rank 0: it is too small to gain from tensor parallelism, and its heads need not divide.
    draft_config = replace(
        config,
        model=speculative.model,
        revision=speculative.revision,
        max_model_len=None,
        tensor_parallel_size=1,
    )
    if difference := _compare_vocabularies(
        _locate_config(config), _locate_config(draft_config), config.model_impl
    ):
        raise StartupError(
            f"The draft model {speculative.model!r} has a different vocabulary ({difference}): "
            "give --speculative-config a model that shares the target's tokenizer."
        )
    if config.quantization not in LOAD_TIME_METHODS or read_checkpoint_quantization(
        _locate_config(draft_config)
    ):
        draft_config = replace(draft_config, quantization=None)  # its format need not be the target's
    draft = Executor()
    draft.load_model(_download_model(draft_config), kernels)
    return draft


def _locate_config(config: EngineConfig) -> Path:
    return locate_model(config.model, config.revision, config.download_dir, weights=False)


def _download_model(config: EngineConfig) -> EngineConfig:
    """Returns `config` with a local directory as its model."""
    weights = config.load_format != "dummy"
    return replace(
        config,
        model=str(
            locate_model(
                config.model,
                config.revision,
                config.download_dir,
                weights=weights,
                model_impl=config.model_impl,
            )
        ),
    )


def _compare_vocabularies(target: Path, draft: Path, model_impl: ModelImplementation) -> str | None:
    target_size, draft_size = (resolve_model_config(each, model_impl).vocab_size for each in (target, draft))
    if target_size != draft_size:
        return f"vocab_size={draft_size}, expected {target_size}"
    files = [target / "tokenizer.json", draft / "tokenizer.json"]
    if all(file.exists() for file in files) and _read_vocabulary(files[0]) != _read_vocabulary(files[1]):
        return "its tokenizer.json maps tokens to other ids"
    return None


def _read_vocabulary(tokenizer_file: Path) -> object:
    try:
        return json.loads(tokenizer_file.read_bytes())["model"]["vocab"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise StartupError(f"Cannot read {tokenizer_file} ({error}): download it again.") from None
