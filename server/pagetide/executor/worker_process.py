"""The process of a rank other than 0: it repeats each call that rank 0 makes of its own worker."""

import gc
import shutil
import socket
import sys
import time
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from pagetide.errors import StartupError
from pagetide.protocol.exit_reasons import encode_startup_error
from pagetide.subprocesses import run_child

_ERROR_REPORT_DELAY = 5  # seconds


def main(parent: socket.socket, rank: str, store_directory: str) -> None:
    from pagetide.distributed.group import (
        CollectiveError,
    )  # here, so that `run_child` starts before torch loads

    connection = Connection(parent.detach())
    try:
        _serve_calls(connection, int(rank), Path(store_directory))
    except StartupError as error:
        connection.send_bytes(encode_startup_error(error).encode())
    except CollectiveError as error:
        time.sleep(_ERROR_REPORT_DELAY)  # if another rank died, rank 0 is about to name it and kill this one
        connection.send_bytes(f"Rank {rank} lost its connection to the other ranks ({error}).".encode())


def _serve_calls(connection: Connection, rank: int, store_directory: Path) -> None:
    import torch

    from pagetide.distributed.group import TorchGroup, bind_to_loopback
    from pagetide.models.resolve import resolve_model_config
    from pagetide.worker.device import get_rank_device
    from pagetide.worker.worker import Worker

    config, kernels_class, first_device, dtype, num_threads = connection.recv()
    device = get_rank_device(first_device, rank)
    torch.set_num_threads(num_threads)
    with bind_to_loopback():
        group = TorchGroup(store_directory, rank, config.tensor_parallel_size, device)
    model_config = resolve_model_config(Path(config.model), config.model_impl)
    worker = Worker(config, model_config, kernels_class(device, dtype), group)
    gc.freeze()
    while True:
        method, arguments = connection.recv()
        getattr(worker, method)(*arguments)


if __name__ == "__main__":
    run_child(main, clean_up=partial(shutil.rmtree, sys.argv[-1], ignore_errors=True))
