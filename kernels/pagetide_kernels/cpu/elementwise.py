"""Elementwise ops. Each is compiled for the dtypes that it is called with."""

import math
from typing import Any

import torch
from torch import Tensor

from pagetide_kernels.cpu.activation import (
    apply_gated_activation,
    apply_sigmoid_gate,
    apply_softcap,
    get_activation_args,
)
from pagetide_kernels.cpu.compiler import Kernel
from pagetide_kernels.cpu.launcher import Launcher
from pagetide_kernels.cpu.simd import LANES, get_elements_per_word, load, load_scalar, splat, store
from pagetide_kernels.ops.activation import GatedActivation

_ROWS_PER_TASK = 8
_LOGITS_PER_TASK = 8192


class CpuElementwiseOps:
    def __init__(self, launcher: Launcher, dtype: torch.dtype) -> None:
        self._launcher, self._dtype = launcher, dtype

    def add_and_scale(self, x: Tensor, y: Tensor | None, scale: float, dtype: torch.dtype) -> Tensor:
        addend = x if y is None else y
        return self._launch_rows(_add_and_scale_kernel, dtype, x, addend, y is not None, float(scale))

    def apply_sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return self._launch_rows(_sigmoid_gate_kernel, self._dtype, x, gate)

    def apply_gated_activation(self, gate: Tensor, up: Tensor, activation: GatedActivation) -> Tensor:
        return self._launch_rows(
            _gated_activation_kernel, self._dtype, gate, up, get_activation_args(activation)
        )

    def apply_softcap(self, logits: Tensor, cap: float) -> Tensor:
        out = self._launcher.allocate(logits.shape, torch.float32)
        columns = -(-out.shape[1] // _LOGITS_PER_TASK)
        self._launcher.launch(_softcap_kernel, (logits, float(cap), out), len(out), 1, columns)
        return out

    def _launch_rows(self, kernel: Kernel, dtype: torch.dtype, x: Tensor, *args: Any) -> Tensor:
        if x.shape[1] % LANES:
            raise ValueError(
                f"Elementwise ops require a width that is a multiple of {LANES}, got {x.shape[1]}"
            )
        out = self._launcher.allocate(x.shape, dtype)
        self._launcher.launch(kernel, (x, *args, out), len(out), _ROWS_PER_TASK)
        return out


def _add_and_scale_kernel(args: Any, first_row: int, end_row: int, _: int) -> None:
    x, y, has_y, scale, out = args[0]
    for row in range(first_row, end_row):
        for column in range(0, out.shape[1], LANES):
            total = load(x, (row, column))
            if has_y:
                total += load(y, (row, column))
            store(out, (row, column), total * scale)


def _sigmoid_gate_kernel(args: Any, first_row: int, end_row: int, _: int) -> None:
    x, gates, out = args[0]
    precise = get_elements_per_word(out) == 1
    for row in range(first_row, end_row):
        for column in range(0, out.shape[1], LANES):
            gate = splat(load_scalar(gates, row)) if gates.shape[1] == 1 else load(gates, (row, column))
            store(out, (row, column), apply_sigmoid_gate(load(x, (row, column)), gate, precise))


def _gated_activation_kernel(args: Any, first_row: int, end_row: int, _: int) -> None:
    gates, ups, activation, out = args[0]
    precise = get_elements_per_word(out) == 1
    for row in range(first_row, end_row):
        for column in range(0, out.shape[1], LANES):
            gate, up = load(gates, (row, column)), load(ups, (row, column))
            store(out, (row, column), apply_gated_activation(gate, up, activation, precise))


def _softcap_kernel(args: Any, row: int, _: int, task: int) -> None:
    logits, cap, out = args[0]
    end = min((task + 1) * _LOGITS_PER_TASK, out.shape[1])
    for column in range(task * _LOGITS_PER_TASK, end - LANES + 1, LANES):
        store(out, (row, column), apply_softcap(load(logits, (row, column)), cap))
    for column in range(end - end % LANES, end):
        out[row, column] = cap * math.tanh(load_scalar(logits, (row, column)) / cap)
