"""Capture on the CPU: a program is recorded once and replayed, saving 0.1 ms of Python for each kernel.

A program of kernels takes its row count at run time. Torch operations have static shapes, so a forward
pass that calls them is recorded once for each padded size, as CUDA graphs are.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from numpy import ndarray
from torch import Tensor

from pagetide_kernels.cpu.launcher import Launcher, UnrecordableOpError
from pagetide_kernels.cpu.memory import BufferPool
from pagetide_kernels.cpu.program import Program
from pagetide_kernels.cpu.torch_ops import RecordTorchOps, RejectHostReads, RejectTorchOps
from pagetide_kernels.ops.capture import get_capture_sizes

logger = logging.getLogger(__name__)


class CpuCaptureOps:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def capture_forward(self, run: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
        try:
            return _record_kernels(self._launcher, partial(run, max_rows), max_rows, BufferPool())
        except UnrecordableOpError:
            return PaddedForward(self._launcher, run, max_rows)

    def capture_call(self, call: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return CapturedCall(self._launcher, call)

    def apply_in_place(self, x: Tensor, function: Callable[[Tensor], None]) -> None:
        if self._launcher.recording:
            alias, row_count = self._launcher.buffers.create_alias(x), self._launcher.row_count
            self._launcher.recording.record_python(lambda: function(alias[: int(row_count)]))
        else:
            function(x)


@dataclass(frozen=True)
class Replay:
    """A program holds only addresses, so this keeps the memory behind them alive."""

    program: Program
    result: Tensor
    source: Callable[[], Tensor]  # keeps the inputs and weights alive
    buffers: BufferPool

    def __call__(self, rows: int) -> Tensor:
        self.program.run(rows)
        return self.result[:rows]


class PaddedForward:
    """Records each padded size on first use. Only the torch operations process the padding rows."""

    def __init__(self, launcher: Launcher, run: Callable[[int], Tensor], max_rows: int) -> None:
        self._launcher, self._run = launcher, run
        self._sizes = get_capture_sizes(max_rows)
        self._buffers = BufferPool()
        self._replays: dict[int, Replay] = {}
        self._record_size(self._sizes[-1])  # so that a fallback is logged at startup

    def __call__(self, rows: int) -> Tensor:
        index = bisect_left(self._sizes, rows)
        if index < len(self._sizes):
            size = self._sizes[index]
            if replay := self._replays.get(size) or self._record_size(size):
                with torch.inference_mode():  # stages write to buffers that may be inference tensors
                    replay.program.run(rows)
                return replay.result[:rows]
        return self._run(rows)

    def _record_size(self, size: int) -> Replay | None:
        source = partial(self._run, size)
        try:
            with (
                self._launcher.record_program(size, self._buffers) as program,
                RejectHostReads(),
                RecordTorchOps(program, self._buffers),
            ):
                self._replays[size] = Replay(program, source(), source, self._buffers)
        except UnrecordableOpError as error:
            _log_fallback(error)
            self._sizes = []
        return self._replays.get(size)


class CapturedCall:
    """A replay whose addresses are patched for each call. A call with torch operations runs eagerly."""

    def __init__(self, launcher: Launcher, call: Callable[..., Tensor]) -> None:
        self._launcher, self._call = launcher, call
        self._buffers = BufferPool()
        self._replay: Replay | None = None
        self._is_eager = False
        self._address_words: list[list[ndarray]] = []  # for each argument, the words that hold its address

    def __call__(self, *tensors: Tensor) -> Tensor:
        if self._is_eager:
            return self._call(*tensors)
        rows = len(tensors[0])
        if self._replay is None or rows > len(self._replay.result):
            self._replay = None  # frees its buffers for the next recording
            placeholders = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in tensors]
            source = partial(self._call, *placeholders)
            try:
                self._replay = _record_kernels(self._launcher, source, rows, self._buffers)
            except UnrecordableOpError as error:
                _log_fallback(error)
                self._is_eager = True
                return self._call(*tensors)
            self._address_words = [self._replay.program.find_address_words(x) for x in placeholders]
        for tensor, words in zip(tensors, self._address_words, strict=True):
            for word in words:
                word[0] = tensor.data_ptr()
        return self._replay(rows)


def _record_kernels(
    launcher: Launcher, source: Callable[[], Tensor], rows: int, buffers: BufferPool
) -> Replay:
    with launcher.record_program(rows, buffers) as program, RejectTorchOps():
        return Replay(program, source(), source, buffers)


def _log_fallback(error: UnrecordableOpError) -> None:
    logger.warning("Running eagerly, which is slower: %s cannot be recorded.", error)
