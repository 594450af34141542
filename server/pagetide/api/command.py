"""`pagetide serve`: the flags, and the order of start-up."""

import argparse
import ctypes
import gc
import logging
import os
import signal
import sys
from dataclasses import replace

from pagetide.config import options
from pagetide.config.engine import EngineConfig
from pagetide.config.http import read_keys_from_environment
from pagetide.config.kv_transfer import KVTransferConfig
from pagetide.config.server import ServerConfig
from pagetide.config.text import TextConfig
from pagetide.errors import StartupError

logger = logging.getLogger(__name__)

FLAG_GROUPS: dict[str, type] = {
    "Server": ServerConfig,
    "Text": TextConfig,
    "Engine": EngineConfig,
    "Disaggregation": KVTransferConfig,
}
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8  # from malloc.h


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [options]"
    parser.add_argument(
        "model_name", nargs="?", metavar="MODEL", help="A Hugging Face Hub name, or a directory"
    )
    for title, config in FLAG_GROUPS.items():
        options.add_flags(parser, config, title.lower())


def run(args: argparse.Namespace) -> int:
    values = vars(args)
    model = values.setdefault("model", args.model_name)
    if not model or args.model_name not in (None, model):
        raise StartupError(
            "Specify exactly one model, as in: pagetide serve HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    engine_config = options.build_config(EngineConfig, values)
    text_config = options.build_config(TextConfig, values)
    config = options.build_config(
        ServerConfig, {"served_model_name": [model], "api_key": read_keys_from_environment()} | values
    )
    kv_transfer_config = options.build_config(KVTransferConfig, values)
    kv_transfer_config.check_compatibility(engine_config, behind_router=config.behind_router)

    # Nothing needs draining yet. PID 1 in a container ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    gc.disable()  # Start-up creates many objects and little garbage.
    _configure_malloc()  # It must run before any thread starts.

    # The engine's start-up is the critical path, so each import is deferred until the engine has its input.
    from pagetide.api.engine_process import EngineProcess
    from pagetide.http.listener import Listener
    from pagetide.protocol.engine_channel import LoadModel, StartConnector

    with (
        Listener(config.host, config.port) as listener,
        EngineProcess(config.max_batch_wait_ms / 1000) as engine,
    ):
        from pagetide.inputs.model_files import prepare_model_directory
        from pagetide.logs import configure_logging

        configure_logging()
        logger.info("Resolving %s and downloading any missing files.", model)
        model_directory = prepare_model_directory(engine_config)
        logger.info("Loading %s. A first start also compiles kernels.", model_directory)
        engine.send_message(LoadModel(replace(engine_config, model=str(model_directory)), kv_transfer_config))

        from pagetide.api.resumption import compute_fingerprint
        from pagetide.api.server import serve
        from pagetide.inputs.processor import InputProcessor, TextAssets

        text = TextAssets(model_directory, text_config, engine_config.download_dir)
        fingerprint = (
            compute_fingerprint(model_directory, engine_config, text) if config.behind_router else None
        )
        engine.send_message(StartConnector(fingerprint or ""))
        input_processor = InputProcessor(text, engine_config, engine.wait_until_ready())
        return serve(config, input_processor, engine, listener, fingerprint)


def _configure_malloc() -> None:
    """By default glibc retains the largest response's memory, in each thread's arena."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_ARENA_MAX, 1)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**20)
