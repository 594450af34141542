"""Runs a skeleton on a few tokens, and records what each module receives and returns. It needs no weights.

Linear layers, embeddings, experts and attention are stubs. A stub's output is random and depends only on
the call's index and the token, so two traces can be compared call by call without accumulating error.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel

from pagetide.models.transformers_backend import skeleton

# The magnitude of each token's stub outputs. Small values reveal an epsilon, and large values a clamp.
TOKEN_SCALES = (1.0, 3.0, 1e-3, 0.3, 30.0, 1.0, 1e4, 1.0, 3e-3, 1e2, 3.0, 1.0)
RECURRENT_LAYERS_CAUSE = "it has convolution or recurrent layers"
# Functions that synchronize with the host or copy from it, which a CUDA graph cannot capture.
_HOST_FUNCTIONS = frozenset(
    "item tolist numpy cpu __bool__ __int__ __float__ __index__ __contains__ equal allclose "  # noqa: SIM905
    "nonzero unique bincount masked_select tensor as_tensor new_tensor".split()
)
_FACTORY_FUNCTIONS = frozenset({"arange", "empty", "full", "ones", "zeros"})

type CallKind = Literal["module", "linear", "embedding", "experts", "attention", "rotary"]


class TraceError(Exception):
    """The model does something that the backend cannot reproduce, which the message describes."""


@dataclass(eq=False)
class Call:
    kind: CallKind
    name: str  # of the module. For attention, of the module that called it
    inputs: list[Tensor]  # for attention: the queries, keys and values, as [tokens, heads, head dim]
    outputs: list[Tensor]
    options: dict[str, Any] = field(default_factory=dict)
    inner_calls: list["Call"] = field(default_factory=list)
    readers: set[str] = field(default_factory=set)  # the modules that compute on its first output


@dataclass
class Trace:
    calls: list[Call] = field(default_factory=list)  # in the order that they returned
    # Random values for the parameters that transformers' own code reads, by name.
    parameters: dict[str, Tensor] = field(default_factory=dict)
    host_functions: set[str] = field(default_factory=set)
    logits: Tensor = field(default_factory=lambda: torch.empty(0))

    def list_calls(self, *kinds: CallKind) -> list[Call]:
        return [call for call in self.calls if call.kind in kinds]


def trace_model(
    model: PreTrainedModel, context_length: int, num_tokens: int, positions: Tensor | None
) -> Trace:
    """With `positions`, each token is its own batch row, as in serving. Without, they are one sequence."""
    skeleton.select_attention_implementation(model, creates_masks=positions is None)
    token_ids = torch.arange(10, 10 + num_tokens, dtype=torch.int32)
    inputs = (
        {"input_ids": token_ids[None].long()}
        if positions is None
        else {"input_ids": token_ids[:, None], "position_ids": positions[:, None]}
    )
    tracer = _Tracer(model, context_length, num_tokens)
    with torch.no_grad(), tracer.install_stubs(), tracer:
        logits = model(**inputs, use_cache=False, return_dict=True).logits
    tracer.trace.logits = logits.reshape(num_tokens, -1)
    return tracer.trace


class _Tracer(TorchFunctionMode):
    def __init__(self, model: PreTrainedModel, context_length: int, num_tokens: int) -> None:
        super().__init__()
        self.trace = Trace()
        self._model, self._context_length, self._num_tokens = model, context_length, num_tokens
        self._parameter_names = {
            id(tensor): name for name, tensor in model.state_dict(keep_vars=True).items()
        }
        self._max_parameter_size = model.config.get_text_config().hidden_size ** 2
        self._stack: list[Call] = []
        self._num_stub_calls = 0
        self._generator = torch.Generator().manual_seed(0)
        self._readers: defaultdict[int, set[str]] = defaultdict(set)  # by the id of a module's output
        self._live_outputs: list[Tensor] = []  # so that no id is reused

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            if (name := func.__self__.__name__) == "device":
                return torch.device("cpu")
            if not isinstance(func(*args), Tensor):
                return func(*args)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if name not in ("size", "dim"):
            self._add_reader(tensors, self._stack[-1].name if self._stack else "")
        if _uses_host(name, args, kwargs, tensors):
            self.trace.host_functions.add(name)
        if any(tensor.is_meta for tensor in tensors):
            args, kwargs = tree_map_only(Tensor, self._materialize_parameter, (args, kwargs))
        return func(*args, **kwargs)

    @contextmanager
    def install_stubs(self) -> Iterator[None]:
        with ExitStack() as stack:

            def set_stub(module: nn.Module, attribute: str, stub: Callable[..., Any], name: str) -> None:
                vars(module)[attribute] = partial(_call_untraced, stub, name, module)
                stack.callback(vars(module).pop, attribute)

            stack.enter_context(skeleton.redirect_attention(partial(_call_untraced, self._run_attention)))
            for name, module in self._model.named_modules():
                if skeleton.is_linear(module):
                    set_stub(module, "forward", self._run_linear, name)
                elif skeleton.is_experts(module):
                    set_stub(module, "forward", self._run_experts, name)
                elif skeleton.is_rotary_embedding(module):
                    set_stub(module, "forward", self._run_rotary_embedding, name)
                elif isinstance(module, nn.Embedding):
                    set_stub(module, "look_up_rows", self._run_embedding, name)
                elif name:
                    enter = partial(_call_untraced, self._enter_module, name)
                    stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    stack.enter_context(
                        module.register_forward_hook(partial(_call_untraced, self._exit_module))
                    )
            yield

    def _enter_module(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if any(isinstance(child, nn.Conv1d) for child in module.children()):
            raise TraceError(RECURRENT_LAYERS_CAUSE)
        x = get_hidden_states(args, kwargs)
        inputs = [x.clone()] if isinstance(x, Tensor) else []
        self._stack.append(Call("module", name, inputs, [], {"first_inner_call": len(self.trace.calls)}))

    def _exit_module(self, module: nn.Module, args: Any, result: Any) -> None:
        call = self._stack.pop()
        call.inner_calls = self.trace.calls[call.options.pop("first_inner_call") :]
        results = result if isinstance(result, tuple) else (result,)
        call.outputs = [each.clone() for each in results if isinstance(each, Tensor)]
        call.options["tuple_length"] = len(result) if isinstance(result, tuple) else None
        if call.outputs:
            self._live_outputs.append(results[0])
            call.readers = self._readers[id(results[0])] = self._readers.get(id(results[0]), set())
        self.trace.calls.append(call)

    def _run_linear(self, name: str, module: nn.Module, x: Tensor) -> Tensor:
        num_outputs, num_inputs = skeleton.get_linear_shape(module)
        self._add_reader([x], name)
        rows = self._get_token_rows(name, x, num_inputs)
        return self._record_stub("linear", name, [rows], num_outputs).view(*x.shape[:-1], -1)

    def _run_embedding(self, name: str, module: nn.Embedding, ids: Tensor) -> Tensor:
        if ids.numel() != self._num_tokens:
            raise TraceError("its position embedding ignores position_ids")
        return self._record_stub("embedding", name, [ids.reshape(-1, 1)], module.embedding_dim).view(
            *ids.shape, -1
        )

    def _run_experts(
        self, name: str, module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        self._add_reader([hidden_states], name)
        width = hidden_states.shape[-1]
        # Sorted, because the order of a token's experts is arbitrary.
        weights = top_k_weights.reshape(self._num_tokens, -1).sort().values
        inputs = [self._get_token_rows(name, hidden_states, width), weights]
        return self._record_stub("experts", name, inputs, width).view_as(hidden_states)

    def _run_attention(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
    ) -> Tensor:
        if any(len(each) * each.shape[2] != self._num_tokens for each in (query, key, value)):
            raise TraceError("its attention has keys other than one for each token")
        inputs = [each.transpose(1, 2).flatten(0, 1) for each in (query, key, value)]
        options = {
            name: ParameterName(self._parameter_names[id(each)])
            if id(each) in self._parameter_names
            else each
            for name, each in options.items()
        }
        batch_size, num_heads, length, _ = query.shape
        output = self._record_stub("attention", self._stack[-1].name, inputs, num_heads * value.shape[-1])
        self.trace.calls[-1].options = options | {"attention_mask": attention_mask}
        return output.view(batch_size, length, num_heads, -1)

    def _run_rotary_embedding(
        self, name: str, module: nn.Module, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if position_ids.numel() != self._num_tokens:
            raise TraceError("its RoPE takes something other than one position for each token")
        # LongRoPE depends on the largest position, which in serving is always the context's last.
        positions = torch.cat([position_ids.flatten(), torch.tensor([self._context_length - 1])])
        options = (*args, *kwargs.values())
        outputs = [each[:-1] for each in skeleton.evaluate_rotary_embedding(module, positions, options)]
        self.trace.calls.append(Call("rotary", name, [positions[:-1, None]], outputs, {"arguments": options}))
        results = tuple(each.unflatten(0, position_ids.shape).clone() for each in outputs)
        return results if len(results) > 1 else results[0]

    def _record_stub(self, kind: CallKind, name: str, inputs: list[Tensor], width: int) -> Tensor:
        self._num_stub_calls += 1
        generator = torch.Generator().manual_seed(self._num_stub_calls)
        output = (
            torch.randn(len(TOKEN_SCALES), width, generator=generator) * torch.tensor(TOKEN_SCALES)[:, None]
        )
        output = output[: self._num_tokens]
        self.trace.calls.append(Call(kind, name, [each.clone() for each in inputs], [output]))
        return output.clone()

    def _get_token_rows(self, name: str, x: Tensor, width: int) -> Tensor:
        if x.numel() != self._num_tokens * width:
            raise TraceError(f"{name.rpartition('.')[2]} takes something other than one row for each token")
        return x.reshape(self._num_tokens, width)

    def _add_reader(self, tensors: list[Tensor], name: str) -> None:
        for tensor in tensors:
            if id(tensor) in self._readers:
                self._readers[id(tensor)].add(name)

    def _materialize_parameter(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        name = self._parameter_names[id(tensor)]
        if name not in self.trace.parameters:
            if tensor.numel() > self._max_parameter_size or not tensor.is_floating_point():
                short_name = ".".join(part for part in name.split(".")[-3:] if not part.isdigit())
                raise TraceError(f"it reads {short_name} outside a linear layer or the experts interface")
            noise = torch.randn(tensor.shape, generator=self._generator)
            self.trace.parameters[name] = (
                noise / math.sqrt(noise.shape[-1]) if noise.ndim > 1 else 1 + noise / 4
            )
        return self.trace.parameters[name]


class ParameterName(str):
    """Stands in for a parameter among the options of an attention call."""


def get_hidden_states(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A module's main input."""
    return args[0] if args else kwargs.get("hidden_states")


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Whether each token's values agree to float32 rounding. The first axis of `expected` is the token."""
    if actual.numel() != expected.numel():
        return False
    actual, expected = (each.reshape(len(expected), -1).double() for each in (actual, expected))
    return bool(((actual - expected).norm(dim=1) <= 1e-5 * expected.norm(dim=1)).all())


def _call_untraced(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():
        return function(*args, **kwargs)


def _uses_host(name: str, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> bool:
    if name in ("__getitem__", "__setitem__"):  # a boolean mask or a Python list as the index
        indices = args[1] if isinstance(args[1], tuple) else [args[1]]
        return any(isinstance(each, list) or getattr(each, "dtype", None) == torch.bool for each in indices)
    if name in _FACTORY_FUNCTIONS:
        return kwargs.get("device") is None
    if name == "where":
        return len(args) + len(kwargs) == 1
    return name in _HOST_FUNCTIONS or (name == "repeat_interleave" and len(tensors) > 1)
