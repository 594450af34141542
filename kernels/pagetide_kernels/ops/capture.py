"""Capture and replay of kernel launches: CUDA graphs on a GPU, recorded programs on the CPU."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

# Above these sizes, a step's compute time exceeds its launch overhead.
_CAPTURE_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)


def get_capture_sizes(max_rows: int) -> list[int]:
    """Return the row counts, ascending, that a batch is padded to when a recording has static shapes."""
    return sorted({min(size, max_rows) for size in _CAPTURE_SIZES})


class CaptureOps(Protocol):
    def capture_forward(self, run: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
        """Return a faster `run`, whose result is valid until its next call.

        `run(rows)` reads the first `rows` rows of tensors at fixed addresses, which may include padding.
        Besides this backend's ops, it may call torch operations that treat each row independently.
        """

    def capture_call(self, call: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Like `capture_forward`, for a `call` that takes new tensors each time.

        They are contiguous, have one row for each row of the result, and keep their dtypes and widths.
        """

    def apply_in_place(self, x: Tensor, function: Callable[[Tensor], None]) -> None:
        """Call `function(x)` in order with the kernels. A captured forward pass runs collectives this way."""
