"""Tensor parallelism: rank 0 is the engine's process, and forwards each call to the other ranks."""

import os
import pickle
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from pagetide.config import host
from pagetide.config.engine import EngineConfig
from pagetide.distributed.group import CollectiveError, TensorParallelGroup, TorchGroup, bind_to_loopback
from pagetide.executor.local import Executor
from pagetide.protocol.exit_reasons import format_exit_message
from pagetide.subprocesses import ChildProcess, describe_exit, get_exit_reason
from pagetide_kernels import Kernels

WORKER_MODULE = "pagetide.executor.worker_process"
_EXIT_TIMEOUT = 2  # seconds. A broken connection is seen just before the exit that broke it


class MultiprocessExecutor(Executor):
    def __init__(self, world_size: int, on_failure: Callable[[str], None] | None) -> None:
        self._processes = WorkerProcesses(world_size - 1, on_failure)
        # At interpreter exit the workers stop by themselves, and aborting the group could block.
        weakref.finalize(self, self._processes.kill_all, "The engine was deleted.").atexit = False
        if "OMP_NUM_THREADS" not in os.environ:
            num_threads = torch.get_num_threads()
            torch.set_num_threads(max(1, min(num_threads, host.count_usable_cores()) // world_size))
            weakref.finalize(self, torch.set_num_threads, num_threads)

    def check_health(self) -> None:
        if self._processes.exit_cause.done():
            raise RuntimeError(self._processes.exit_cause.result())

    @contextmanager
    def guard_workers(self, error_type: type[Exception]) -> Iterator[None]:
        exit_cause = self._processes.exit_cause
        try:
            self.check_health()
            yield
        except (CollectiveError, ConnectionError) as error:
            wait([exit_cause], _EXIT_TIMEOUT)
            self._processes.kill_all(f"Rank 0 lost its connection to the other ranks ({error}).")
        except BaseException as error:
            # Workers left in the middle of a call would pair its collectives with those of the next.
            if self._processes.kill_all(
                f"The other ranks were stopped after an error in rank 0 ({error!r})."
            ):
                raise
        else:
            return
        raise error_type(exit_cause.result())

    def _create_group(self, config: EngineConfig, kernels: Kernels) -> TensorParallelGroup:
        processes, device = self._processes, kernels.device
        processes.broadcast_message((config, type(kernels), device, kernels.dtype, torch.get_num_threads()))
        with bind_to_loopback():
            # On a thread, because nothing interrupts a rendezvous with a process that has died.
            rendezvous: Future[Any] = _start_daemon_thread(
                TorchGroup, processes.store_directory, 0, config.tensor_parallel_size, device
            )
            wait([rendezvous, processes.exit_cause], return_when=FIRST_COMPLETED)
        self.check_health()
        group = rendezvous.result()
        # `abort` blocks while this executor's CUDA graphs exist, so interpreter exit must not wait for it.
        executor = weakref.ref(self)
        processes.exit_cause.add_done_callback(
            lambda _: threading.Thread(target=group.abort, daemon=executor() is not None).start()
        )
        return group

    def _call_all_workers(self, method: str, *arguments: object) -> Any:
        with self.guard_workers(RuntimeError):
            self._processes.broadcast_message((method, arguments))
            return super()._call_all_workers(method, *arguments)


class WorkerProcesses:
    """The processes of ranks 1 and up. When one exits, all are killed."""

    def __init__(self, count: int, on_failure: Callable[[str], None] | None) -> None:
        """If one dies, `on_failure` gets the cause on another thread, before `exit_cause` does."""
        self.store_directory = Path(tempfile.mkdtemp(prefix="pagetide-"))  # for the rendezvous
        self.exit_cause: Future[str] = Future()
        self._on_failure = on_failure
        self._kill_lock = threading.Lock()  # acquired once, and never released
        self._processes = [
            ChildProcess(WORKER_MODULE, rank, self.store_directory) for rank in range(1, count + 1)
        ]
        self._connections = [Connection(process.socket.detach()) for process in self._processes]
        for index in range(count):
            threading.Thread(target=self._monitor_process, args=[index], daemon=True).start()

    def broadcast_message(self, message: object) -> None:
        """Pickle is safe here: no other process can reach these sockets."""
        data = pickle.dumps(message)
        for connection in self._connections:
            connection.send_bytes(data)

    def kill_all(self, cause: str, report_cause: Callable[[str], None] | None = None) -> bool:
        """Returns False if they were already killed."""
        if not self._kill_lock.acquire(blocking=False):
            return False
        for process in self._processes:
            process.kill()  # workers have no state to save
        shutil.rmtree(self.store_directory, ignore_errors=True)
        if report_cause:
            report_cause(cause)
        self.exit_cause.set_result(cause)
        for process in self._processes:
            process.wait()
        return True

    def _monitor_process(self, index: int) -> None:
        returncode = self._processes[index].wait()
        message = f"Rank {index + 1} {describe_exit(returncode)}, and the model cannot run without it."
        cause = format_exit_message(message, get_exit_reason(returncode))
        with suppress(EOFError, OSError):
            if self._connections[index].poll():
                cause = self._connections[index].recv_bytes().decode()  # the worker's own error message
        self.kill_all(cause, self._on_failure)


def _start_daemon_thread[Result](function: Callable[..., Result], *arguments: object) -> Future[Result]:
    """A `ThreadPoolExecutor`'s thread would keep the process from exiting."""
    future: Future[Result] = Future()

    def call_function() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call_function, daemon=True).start()
    return future
