"""The ranks' collectives, on torch.distributed: NCCL between GPUs, and gloo between CPUs."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

# Idle ranks wait on a socket, so this bounds only how far one rank may lag another in a call.
_TIMEOUT = timedelta(minutes=30)
# Between one machine's GPUs, NCCL moves data by NVLink, PCIe or shared memory, whatever its network is.
_LOOPBACK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo", "NCCL_NET": "Socket"}


class CollectiveError(RuntimeError):
    """Usually a consequence of another rank's death."""


class TensorParallelGroup:
    """A group of one rank. In a larger group, all ranks call each method together."""

    rank = 0
    size = 1

    def all_reduce(self, tensor: Tensor) -> None:
        """Replace `tensor` with its sum over the ranks."""

    def all_reduce_min(self, value: int) -> int:
        return value

    def broadcast(self, tensor: Tensor) -> None:
        """Replace `tensor` with rank 0's."""

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's `tensor` on rank 0, and an empty list on the others."""
        return [tensor]


class TorchGroup(TensorParallelGroup):
    """Not torch's default process group, which a program that creates an `LLM` may use itself."""

    def __init__(self, store_directory: Path, rank: int, size: int, device: torch.device) -> None:
        """Returns once every rank has joined. The rendezvous uses a file, so it needs no port."""
        self.rank, self.size, self._device = rank, size, device
        if device.type == "cuda":
            torch.cuda.set_device(device)  # the current device is per thread
        with _raise_collective_error():
            store = distributed.FileStore(str(store_directory / "store"), size)
            self._backend = create_backend(store, rank, size, device)
        # NCCL allocates its buffers at first use, which must precede sizing the KV cache.
        for collective in self.all_reduce, self.broadcast, self.gather:
            collective(torch.zeros(1, device=device))

    def all_reduce(self, tensor: Tensor) -> None:
        _run_collective(self._backend.allreduce, distributed.AllreduceOptions(), [tensor])

    def all_reduce_min(self, value: int) -> int:
        values = torch.zeros(self.size, dtype=torch.int64, device=self._device)
        values[self.rank] = value
        self.all_reduce(values)
        return int(values.min())

    def broadcast(self, tensor: Tensor) -> None:
        _run_collective(self._backend.broadcast, distributed.BroadcastOptions(), [tensor])

    def gather(self, tensor: Tensor) -> list[Tensor]:
        outputs = [torch.empty_like(tensor) for _ in range(self.size)] if self.rank == 0 else []
        _run_collective(
            self._backend.gather, distributed.GatherOptions(), [outputs] if outputs else [], [tensor]
        )
        return outputs

    def abort(self) -> None:
        """Unblock a GPU that is waiting for a dead rank. Its results are then invalid.

        With NCCL this returns only once every CUDA graph that recorded a collective has been freed.
        """
        self._backend.abort()


def create_backend(store: distributed.Store, rank: int, size: int, device: torch.device) -> Any:
    if device.type == "cpu":
        return distributed.ProcessGroupGloo(store, rank, size, _TIMEOUT)
    options = distributed.ProcessGroupNCCL.Options()
    options._timeout = _TIMEOUT
    # From torch 2.16 this is the only NCCL backend. It connects in its constructor, so it needs the device.
    if distributed.ProcessGroupNCCL is getattr(distributed, "ProcessGroupNCCL2", None):
        return distributed.ProcessGroupNCCL2(store, rank, size, options, device)
    return distributed.ProcessGroupNCCL(store, rank, size, options)


@contextmanager
def bind_to_loopback() -> Iterator[None]:
    """Groups created within this listen on loopback only. Both libraries read the environment."""
    previous = {name: os.environ[name] for name in _LOOPBACK_ENVIRONMENT if name in os.environ}
    os.environ.update(_LOOPBACK_ENVIRONMENT)
    try:
        yield
    finally:
        for name in _LOOPBACK_ENVIRONMENT:
            del os.environ[name]
        os.environ.update(previous)


def _run_collective(collective: Callable[..., Any], options: Any, *tensors: Any) -> None:
    options.asyncOp = False  # NCCL then uses the current stream, like any kernel, and a graph can record it
    with _raise_collective_error():
        if work := collective(*tensors, options):
            work.wait()


@contextmanager
def _raise_collective_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CollectiveError(str(error)) from None
