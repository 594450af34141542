"""Launches a kernel at once, or appends it to the program that is being recorded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pagetide_kernels.cpu.compiler import Kernel
from pagetide_kernels.cpu.memory import BufferPool
from pagetide_kernels.cpu.program import Program

ALL_ROWS = 2**31  # as `rows_per_task`, it gives each task the whole batch


class UnrecordableOpError(Exception):
    """A replay would not reproduce an operation, which the message names."""


class Launcher:
    """The state that all op families of one backend share."""

    def __init__(self) -> None:
        self.buffers = BufferPool()
        self.row_count = torch.zeros(1, dtype=torch.int64)  # launches read their row count from here
        self.recording: Program | None = None
        self._recorded_rows = 0

    @contextmanager
    def record_program(self, rows: int, buffers: BufferPool) -> Iterator[Program]:
        """Record launches of `rows` rows. They allocate from `buffers`, which eager calls never overwrite."""
        eager_buffers, eager_row_count = self.buffers, self.row_count
        self.buffers, self.recording, self._recorded_rows = buffers, Program(self.row_count), rows
        try:
            yield self.recording
        finally:
            self.buffers, self.recording, self.row_count = eager_buffers, None, eager_row_count

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.buffers.allocate(shape, dtype)

    def launch(
        self, kernel: Kernel, args: tuple[Any, ...], rows: int | Tensor, rows_per_task: int, columns: int = 1
    ) -> None:
        """`rows` is a tensor if an earlier kernel computes the row count."""
        if self.recording and isinstance(rows, int) and rows != self._recorded_rows:
            # A replay runs every kernel on the batch's row count.
            raise UnrecordableOpError(f"{kernel.__name__} on {rows} rows in a batch of {self._recorded_rows}")
        program = self.recording or Program(self.row_count)
        program.record_kernel(
            kernel, args, rows_per_task, columns, self.row_count if isinstance(rows, int) else rows
        )
        if not self.recording:
            program.run(rows if isinstance(rows, int) else int(self.row_count))
