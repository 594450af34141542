"""A recorded sequence of kernel calls, replayed by all threads without returning to Python.

The threads are torch's own OpenMP pool, so that two pools never compete for cores. Each call is a grid of
tasks, scheduled by work stealing: a thread runs its own share in order, then takes from the others. So a
preempted thread delays at most one task.
"""

import ctypes
import functools
import platform
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numpy import ndarray
from torch import Tensor

from pagetide_kernels.cpu.compiler import Kernel, compile_call, compile_function
from pagetide_kernels.cpu.simd import I64, Emitter, Operand, define_intrinsic, view_address

# The fields of a call record. ROW_COUNT is the address of an int64.
CODE, ARGS, ROW_COUNT, ROWS_PER_TASK, COLUMNS = range(5)
_CALL_WORDS = 5
_CACHE_LINE_WORDS = 8
_SPINS_BEFORE_YIELDING = 256


class Program:
    def __init__(self, rows: Tensor) -> None:
        self._row_count = rows.numpy()  # [1] int64, which `run` sets
        self._args: list[ndarray] = []  # each call's arguments, as words
        # A preempted thread reads a call's row count after the others have moved on, so no later call may
        # reuse that buffer.
        self._call_row_counts: list[Tensor] = []
        self._calls: list[tuple[int, ...]] = []
        self._stages: list[Callable[[], None]] = []  # the stages that precede `_calls`

    def record_kernel(
        self, kernel: Kernel, args: tuple[Any, ...], rows_per_task: int, columns: int, row_count: Tensor
    ) -> None:
        """The caller must keep the memory of the tensors in `args` alive for as long as this program."""
        code, words = compile_call(kernel, args)
        self._args.append(np.array(words))
        self._call_row_counts.append(row_count)
        self._calls.append((code, self._args[-1].ctypes.data, row_count.data_ptr(), rows_per_task, columns))

    def record_python(self, function: Callable[[], None]) -> None:
        """Add a Python stage: the parallel region ends, `function` runs, and a new region starts."""
        self._end_stage()
        self._stages.append(function)

    def find_address_words(self, tensor: Tensor) -> list[ndarray]:
        """Return a view of each argument word that holds the address of `tensor`."""
        address = tensor.data_ptr()
        return [
            words[index : index + 1] for words in self._args for index in np.flatnonzero(words == address)
        ]

    def run(self, rows: int) -> None:
        self._end_stage()
        self._row_count[0] = rows
        for stage in self._stages:
            stage()

    def _end_stage(self) -> None:
        if self._calls:
            self._stages.append(_ParallelRegion(np.array(self._calls)))
            self._calls = []


class _ParallelRegion:
    def __init__(self, calls: ndarray) -> None:
        self._calls = calls
        self._num_threads = num_threads = torch.get_num_threads()
        # Per call: the tasks claimed from each thread's share, then the tasks done. One cache line each.
        self._counters = np.zeros((len(calls), num_threads + 1, _CACHE_LINE_WORDS), np.int64)
        addresses = calls.ctypes.data, self._counters.ctypes.data, _get_sched_yield_address()
        self._frame = np.array([0, num_threads, len(calls), *addresses])
        self._entry = compile_worker().address, self._frame.ctypes.data

    def __call__(self) -> None:
        self._frame[0] = 0
        self._counters.fill(0)
        _load_gomp_parallel()(*self._entry, self._num_threads, 0)


def _run_worker(frame_address: int) -> None:
    frame = view_address(np.int64, frame_address, (6,))
    thread_index, num_threads = _fetch_add(frame, 0, 1), frame[1]
    calls = view_address(np.int64, frame[3], (frame[2], _CALL_WORDS))
    counters = view_address(np.int64, frame[4], (frame[2], num_threads + 1, _CACHE_LINE_WORDS))
    for index in range(len(calls)):
        rows = view_address(np.int64, calls[index, ROW_COUNT], (1,))[0]
        rows_per_task = calls[index, ROWS_PER_TASK]
        row_tasks = (rows + rows_per_task - 1) // rows_per_task
        num_tasks, num_done = row_tasks * calls[index, COLUMNS], 0
        for offset in range(num_threads if num_tasks else 0):
            owner = (thread_index + offset) % num_threads
            first = (num_tasks * owner + num_threads - 1) // num_threads
            end = (num_tasks * (owner + 1) + num_threads - 1) // num_threads
            while first < end:
                task = first + _fetch_add(counters, (index, owner), 1)
                if task >= end:
                    break
                # Row-major, so that across calls a thread keeps working on the rows that are in its cache.
                row_task, column = divmod(task, calls[index, COLUMNS])
                start, stop = rows * row_task // row_tasks, rows * (row_task + 1) // row_tasks
                call_address(calls[index, CODE], calls[index, ARGS], start, stop, column)
                num_done += 1
        if num_done:
            _fetch_add(counters, (index, num_threads), num_done)
        spins = 0
        while _poll_counter(counters, (index, num_threads)) < num_tasks:
            spins += 1
            if spins > _SPINS_BEFORE_YIELDING:
                call_address(frame[5])


@define_intrinsic(types.int64)
def _fetch_add(emitter: Emitter, array: Operand, index: Operand, amount: Operand) -> ir.Value:
    return emitter.builder.atomic_rmw(
        "add", emitter.get_pointer(array, index), emitter.to_int64(amount), "acq_rel"
    )


@define_intrinsic(types.int64)
def _poll_counter(emitter: Emitter, array: Operand, index: Operand) -> ir.Value:
    """One iteration of a spin wait: pause, then load a counter that other threads write."""
    if platform.machine() == "x86_64":
        emitter.call("llvm.x86.sse2.pause", ir.VoidType())
    return emitter.builder.load_atomic(emitter.get_pointer(array, index), "acquire", 8, typ=I64)


@define_intrinsic(types.none)
def call_address(emitter: Emitter, code: Operand, *args: Operand) -> None:
    signature = ir.FunctionType(ir.VoidType(), [I64] * len(args))
    emitter.builder.call(
        emitter.builder.inttoptr(code.value, signature.as_pointer()), list(map(emitter.to_int64, args))
    )


@functools.cache
def compile_worker() -> Any:
    return compile_function(_run_worker, types.int64)


@functools.cache
def _load_gomp_parallel() -> Any:
    parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


@functools.cache
def _get_sched_yield_address() -> int | None:
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
