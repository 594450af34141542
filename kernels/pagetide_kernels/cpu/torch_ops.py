"""Intercepts the torch operations in a recording, to reject them or to add them as Python stages."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from pagetide_kernels.cpu.launcher import UnrecordableOpError
from pagetide_kernels.cpu.memory import BufferPool
from pagetide_kernels.cpu.program import Program


class RejectTorchOps(TorchDispatchMode):
    """Runs views, which need no replay, and raises UnrecordableOpError for any other operation."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True imports torch._dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.lift_fresh.default:
            func = torch.ops.aten.clone.default  # `torch.tensor(...)`: each replay needs a new copy
        elif func.is_view:
            # In inference mode, `to`, `reshape` and `contiguous` are marked as views even when they copy.
            result = func(*args, **kwargs or {})
            if tree_leaves(result)[0].untyped_storage() is args[0].untyped_storage():
                return result
        return self._handle_op(func, args, kwargs or {})

    def _handle_op(self, func: Any, args: Any, kwargs: Any) -> Any:
        raise UnrecordableOpError(func)


class RecordTorchOps(RejectTorchOps):
    """Records each operation without running it. Its stage copies the results to fixed addresses."""

    def __init__(self, program: Program, buffers: BufferPool) -> None:
        super().__init__()
        self._program, self._buffers = program, buffers

    def _handle_op(self, func: Any, args: Any, kwargs: Any) -> Any:
        meta_args, meta_kwargs = tree_map(_convert_to_meta, (args, kwargs))
        try:
            meta_result = func(*meta_args, **meta_kwargs)
        except RuntimeError as error:  # the result's shape or Python value depends on the data
            raise UnrecordableOpError(func) from error
        pairs = zip(tree_leaves((meta_args, meta_kwargs)), tree_leaves((args, kwargs)), strict=True)
        inputs = {meta: x for meta, x in pairs if isinstance(x, Tensor)}
        if any(meta.shape != x.shape or meta.stride() != x.stride() for meta, x in inputs.items()):
            raise UnrecordableOpError(func)  # it resizes or transposes an input in place
        result = tree_map_only(Tensor, lambda x: inputs[x] if x in inputs else self._allocate(x), meta_result)

        # The stage holds aliases, so that later layers can reuse the buffers.
        args, kwargs, outputs = tree_map_only(Tensor, self._buffers.create_alias, (args, kwargs, result))
        outputs = tree_leaves(outputs)

        def run_stage() -> None:
            values = func(*args, **kwargs)
            values = [values] if isinstance(values, Tensor) else tree_leaves(values)
            for output, value in zip(outputs, values, strict=True):
                if output is not None:
                    output.copy_(value)  # a no-op after an in-place operation

        self._program.record_python(run_stage)
        return result

    def _allocate(self, meta: Tensor) -> Tensor:
        size = max(1, meta.untyped_storage().nbytes() // meta.itemsize)
        return self._buffers.allocate((size,), meta.dtype).as_strided(meta.shape, meta.stride())


class RejectHostReads(TorchFunctionMode):
    """Rejects the methods that read a tensor's data without dispatching an operation."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            raise UnrecordableOpError(f"Tensor.{func.__name__}")
        return func(*args, **kwargs or {})


def _convert_to_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value
