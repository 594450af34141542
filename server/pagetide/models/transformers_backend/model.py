"""transformers' model as a `CausalLM`: its forward pass runs, with the modules that hold weights replaced."""

import logging
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from pagetide.distributed.shard import Shard
from pagetide.errors import StartupError
from pagetide.layers.context import CachedLayer, ForwardContext
from pagetide.layers.embedding import Embedding, LMHead, split_vocabulary
from pagetide.layers.linear import LinearFunction
from pagetide.layers.loading import LoadContext, Projection
from pagetide.layers.norm import RMSNorm
from pagetide.models.config import ModelConfig
from pagetide.models.transformers_backend import patterns
from pagetide.models.transformers_backend.analysis import ALIGNMENT, analyze_model
from pagetide.models.transformers_backend.attention import FusedAttention, RotaryTable, UnfusedAttention
from pagetide.models.transformers_backend.modules import Forward, ModuleLoader, ResidualKernelMode, Step
from pagetide.models.transformers_backend.skeleton import is_rotary_embedding, redirect_attention, set_tensor
from pagetide.models.transformers_backend.tracing import TOKEN_SCALES, Call
from pagetide.models.transformers_backend.weights import ConvertedWeights

logger = logging.getLogger(__name__)

type BlockPattern = patterns.AttentionPattern | patterns.MLPPattern


class _HiddenStatesReady(BaseException):
    """Ends transformers' forward pass at the LM head, since only a few rows need logits."""


class TransformersForCausalLM:
    def __init__(self, config: ModelConfig, context: LoadContext) -> None:
        self._analysis = analysis = analyze_model(config.hf_config)
        self._model, self._config, self._step = analysis.model, config, Step()
        self.context = replace(context, weights=ConvertedWeights(analysis.model, context.weights))
        self._loader = ModuleLoader(analysis.model, self.context, self._step)
        self._replaced_names: set[str] = set()
        self._rotary_tables: dict[tuple[str, tuple[Any, ...]], RotaryTable] = {}
        self._unfused_attentions: list[UnfusedAttention] = []
        self.cached_layers: list[CachedLayer] = []

        self._load_embedding_and_lm_head()
        self._load_rotary_tables()
        self._fused_blocks = self._match_blocks()
        self._load_attention_and_mlps(self._load_norms())
        self._load_other_modules()
        self._load_remaining_parameters()
        if context.kernels.device.type == "cuda" and not config.supports_cuda_graphs:
            functions = ", ".join(sorted(analysis.trace.host_functions))
            logger.warning("Running without CUDA graphs, because the model calls %s on the host.", functions)
        num_fused = len(self.cached_layers) - len(self._unfused_attentions)
        logger.info(
            "Serving %s through transformers, with %d of %d attention layers and %d MLPs fused.",
            type(self._model).__name__,
            num_fused,
            len(self.cached_layers),
            len(self._fused_blocks) - num_fused,
        )

    def forward(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        kernels, group = self.context.kernels, self.context.tp_group
        if group.size > 1:  # the model may read them before the embedding does
            kernels.capture.apply_in_place(token_ids, group.broadcast)
        self._step.context, attentions = context, iter(self._unfused_attentions)

        def attend(query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object) -> Tensor:
            return next(attentions).attend_heads(query, key, value)

        # On a GPU, torch's own kernels are as fast, and a mode would slow every eager step.
        residual_shape = len(token_ids), 1, self._config.hidden_size
        mode = ResidualKernelMode(kernels, residual_shape) if kernels.device.type == "cpu" else nullcontext()
        try:
            with torch.no_grad(), redirect_attention(attend), mode:
                # Each token is a batch row, so nothing but attention can mix two tokens.
                positions = context.batches_by_group[0].positions
                self._model(input_ids=token_ids[:, None], position_ids=positions[:, None], use_cache=False)
        except _HiddenStatesReady as ready:
            return self._loader.convert_input(ready.args[0])
        raise AssertionError("The forward pass did not call the LM head.")

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        logits, scale = self._lm_head(hidden_states), self._analysis.head.scale
        return logits if scale == 1 else logits * scale

    def _replace_module(self, name: str, forward: Forward, attribute: str = "forward") -> None:
        vars(self._model.get_submodule(name))[attribute] = forward
        self._replaced_names.add(name)

    def _is_replaced(self, name: str) -> bool:
        """Whether this module or parameter, or a module that contains it, has been replaced."""
        parts = name.split(".")
        return any(".".join(parts[:end]) in self._replaced_names for end in range(1, len(parts) + 1))

    def _load_embedding_and_lm_head(self) -> None:
        context, loader, group = self.context, self._loader, self.context.tp_group
        embedding_name, lm_head_name, scale, softcap = self._analysis.head

        def project_table(name: str, *, has_bias: bool) -> Projection:
            num_rows, width = self._model.get_parameter(f"{name}.weight").shape
            if width % ALIGNMENT:
                raise StartupError(f"{name} has width {width}: use a model where it is a multiple of 16.")
            vocabulary = split_vocabulary(num_rows, group.rank, group.size)
            return Projection(context.weights, name, vocabulary, Shard.from_size(width), has_bias)

        has_bias = self._model.get_submodule(lm_head_name).bias is not None
        names, method = [embedding_name, lm_head_name], context.linear_method
        lm_head_table: LinearFunction
        if self._config.tie_word_embeddings and len(context.weights.list_tied_names(*names)) == 1:
            lm_head_table = embedding_table = method.load_embedding(
                project_table(lm_head_name, has_bias=has_bias)
            )
        else:
            embedding_table = method.load_embedding(project_table(embedding_name, has_bias=False))
            lm_head_table = method.load_lm_head(project_table(lm_head_name, has_bias=has_bias))
        embedding = Embedding(
            context, embedding_table, len(self._model.get_parameter(f"{embedding_name}.weight"))
        )
        self._lm_head = LMHead(context, lm_head_table, self._config.vocab_size, softcap and softcap / scale)

        def embed_tokens(token_ids: Tensor) -> Tensor:
            rows = token_ids.flatten().int().contiguous()
            return loader.convert_output(embedding(rows.clone() if group.size > 1 else rows), token_ids.shape)

        def return_hidden_states(hidden_states: Tensor) -> NoReturn:
            raise _HiddenStatesReady(hidden_states)

        self._replace_module(embedding_name, embed_tokens, "look_up_rows")
        self._replace_module(lm_head_name, return_hidden_states)

    def _load_rotary_tables(self) -> None:
        def look_up_rows(name: str, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
            return self._rotary_tables[name, (*args, *kwargs.values())].look_up_rows(position_ids)

        for call in self._analysis.trace.list_calls("rotary"):
            module, arguments = self._model.get_submodule(call.name), call.options["arguments"]
            self._rotary_tables[call.name, arguments] = RotaryTable(
                module, arguments, self.context.kernels.device
            )
            self._replace_module(call.name, partial(look_up_rows, call.name))

    def _list_single_calls(self) -> list[Call]:
        """The calls of the modules that run once, on the hidden states. Inner modules come first."""
        calls = self._analysis.trace.list_calls("module")
        call_counts = Counter(call.name for call in calls)
        return [
            call
            for call in calls
            if call_counts[call.name] == 1
            and call.inputs
            and call.inputs[0].ndim > 1
            and call.inputs[0].shape[:-1].numel() == len(TOKEN_SCALES)
            and call.inputs[0].shape[-1] % ALIGNMENT == 0
        ]

    def _match_blocks(self) -> dict[Call, BlockPattern]:
        model, trace = self._model, self._analysis.trace
        blocks: dict[Call, BlockPattern] = {}
        for call in self._list_single_calls():
            if any(each in blocks for each in call.inner_calls):
                continue
            attention = patterns.match_attention(model, trace, call)
            if attention and len(attention.channel_order) % ALIGNMENT == 0:
                blocks[call] = attention
            elif mlp := patterns.match_gated_mlp(model, call):
                blocks[call] = mlp
        return blocks

    def _load_norms(self) -> dict[Call, RMSNorm]:
        """Returns each block's input norm, if the block is its only reader."""
        blocks_by_name = {call.name: call for call in self._fused_blocks}
        inner_calls = {each for block in self._fused_blocks for each in block.inner_calls}
        input_norms = {}
        for call in self._list_single_calls():
            pattern = patterns.match_rms_norm(self._model, self._analysis.trace, call)
            if not pattern or call in inner_calls:
                continue
            norm = RMSNorm(self.context, self._loader.load_norm_weight(pattern), pattern.eps)
            readers = {
                blocks_by_name.get(name) or blocks_by_name.get(name.rpartition(".")[0])
                for name in call.readers
            }
            block = readers.pop() if len(readers) == 1 else None
            if block:
                input_norms[block] = norm
            dtype = self.context.kernels.dtype if block else torch.float32
            self._replace_module(call.name, self._loader.wrap_norm(norm, dtype))
        return input_norms

    def _load_attention_and_mlps(self, input_norms: dict[Call, RMSNorm]) -> None:
        loader, specs = self._loader, self._analysis.attention_specs
        layers: dict[Call, CachedLayer] = {}
        for call, pattern in self._fused_blocks.items():
            if isinstance(pattern, patterns.MLPPattern):
                block = loader.load_gated_mlp(pattern, input_norms.get(call))
            else:
                table = None
                if rope := pattern.rope:
                    table = self._rotary_tables[rope.rotary_call.name, rope.rotary_call.options["arguments"]]
                    table.columns = rope.columns
                attention = next(each for each in call.inner_calls if each in specs)
                block = fused = FusedAttention(
                    loader, specs[attention], pattern, table, input_norms.get(call)
                )
                layers[attention] = fused.paged_attention
            self._replace_module(call.name, loader.wrap_block(block, call.options["tuple_length"]))

        def extend_tables(num_positions: int) -> None:
            for table in self._rotary_tables.values():
                table.extend_cache(num_positions)

        for attention in specs.keys() - layers.keys():
            layers[attention] = UnfusedAttention(loader, specs[attention], extend_tables)
        self.cached_layers = [layers[attention] for attention in specs]
        self._unfused_attentions = [each for each in self.cached_layers if isinstance(each, UnfusedAttention)]
        for table in self._rotary_tables.values():
            table.has_unfused_readers = bool(self._unfused_attentions)

    def _load_other_modules(self) -> None:
        for call in self._analysis.trace.list_calls("linear", "embedding", "experts"):
            if self._is_replaced(name := call.name):
                continue
            if call.kind == "linear":
                self._replace_module(name, self._loader.load_linear(name))
            elif call.kind == "embedding":
                self._replace_module(name, self._loader.load_embedding(name), "look_up_rows")
            else:
                self._replace_module(name, self._loader.load_experts(name, self._analysis.experts[name]))

    def _load_remaining_parameters(self) -> None:
        """Load those that transformers' code reads. The others keep only a shape, a dtype and a device."""
        weights, device = self.context.weights, self.context.kernels.device
        read_names = self._analysis.trace.parameters.keys()
        parameters = self._model.state_dict(keep_vars=True)
        read_ids = {id(parameters[name]) for name in read_names}  # a tied parameter has several names
        placeholder, unused_names = torch.tensor(torch.nan, device=device), []
        for name, meta_tensor in parameters.items():
            if id(meta_tensor) in read_ids:
                tensor = self._loader.read_parameter(name, meta_tensor.shape).to(
                    device, torch.float32, copy=True
                )
            else:
                tensor = placeholder.expand(meta_tensor.shape)
                unused_names.append(name)
            set_tensor(self._model, name, tensor)
        weights.skip_tensors(unused_names)  # of modules that text never reaches, such as a vision encoder
        for module in self._model.modules():
            if not is_rotary_embedding(module):  # its tables are computed on the host
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, buffer.to(device))
