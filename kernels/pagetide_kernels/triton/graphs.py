"""CUDA graphs: a small batch is padded to the next captured size."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from pagetide_kernels.ops.capture import get_capture_sizes
from pagetide_kernels.reference.backend import EagerCaptureOps

Launch = Callable[[], Tensor]


class TritonCaptureOps(EagerCaptureOps):
    """`capture_call` stays eager, because its launches overlap the step that is running on the GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def capture_forward(self, run: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
        # The interpreter has no CUDA graphs, and runs the same padded sizes eagerly.
        record = GraphRecorder() if self._device.type == "cuda" else lambda launch: launch
        return capture_padded_sizes(run, max_rows, record)


def capture_padded_sizes(
    run: Callable[[int], Tensor], max_rows: int, record: Callable[[Launch], Launch]
) -> Callable[[int], Tensor]:
    """Wrap `run` to replay the smallest recording that fits. Rows past the batch must be padding."""
    sizes = get_capture_sizes(max_rows)
    # Largest first, so that the smaller graphs reuse its memory.
    replays = {size: record(partial(run, size)) for size in reversed(sizes)}

    def replay_padded(rows: int) -> Tensor:
        return run(rows) if rows > sizes[-1] else replays[sizes[bisect_left(sizes, rows)]]()[:rows]

    return replay_padded


class GraphRecorder:
    """Its graphs share a memory pool, so a result is valid until any of them is replayed."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, launch: Launch) -> Launch:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # Not `torch.cuda.graph`, which empties the allocator's cache before each recording.
        with torch.cuda.stream(self._stream):
            launch()  # warm-up: compilation and cuBLAS's setup for this stream cannot be captured
            self._stream.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            result = launch()
            graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
