"""The token embedding and the LM head, both sharded along the vocabulary."""

import torch
from torch import Tensor

from pagetide.distributed.shard import Shard
from pagetide.layers.linear import AllReduce, Linear, LinearFunction
from pagetide.layers.loading import LoadContext, Projection


class Embedding:
    def __init__(self, context: LoadContext, table: Linear, vocab_size: int, scale: float = 1) -> None:
        self._table, self._group, self._kernels = table, context.tp_group, context.kernels
        self._token_range = split_vocabulary(vocab_size, context.tp_group.rank, context.tp_group.size).indices
        # Models were trained with the scale rounded to their dtype.
        self._scale = torch.tensor(scale, dtype=context.kernels.dtype).item()
        self._all_reduce = AllReduce(context)

    def __call__(self, token_ids: Tensor) -> Tensor:
        """Under tensor parallelism, overwrites `token_ids` with the indices of this rank's rows."""
        if self._group.size > 1:
            self._kernels.capture.apply_in_place(token_ids, self._convert_to_local_ids)
        return self.look_up_rows(token_ids)

    def look_up_rows(self, local_token_ids: Tensor) -> Tensor:
        rows = self._all_reduce(self._table.ops.embed_tokens(local_token_ids, self._table.weight))
        return (
            rows
            if self._scale == 1
            else self._kernels.elementwise.add_and_scale(rows, None, self._scale, rows.dtype)
        )

    def _convert_to_local_ids(self, token_ids: Tensor) -> None:
        # With overlapped steps, the newest tokens exist only on rank 0's device.
        self._group.broadcast(token_ids)
        token_ids -= self._token_range[0]
        zero_row = len(self._token_range)
        token_ids.masked_fill_((token_ids < 0) | (token_ids >= zero_row), zero_row)


class LMHead:
    def __init__(
        self, context: LoadContext, table: LinearFunction, vocab_size: int, softcap: float | None = None
    ) -> None:
        self._group, size = context.tp_group, context.tp_group.size
        self.table = table

        def compute_logits(hidden_states: Tensor) -> Tensor:
            logits = table(hidden_states)
            return context.kernels.elementwise.apply_softcap(logits, softcap) if softcap else logits

        self._linear = context.kernels.capture.capture_call(compute_logits)
        self._shard_sizes = [len(split_vocabulary(vocab_size, rank, size).indices) for rank in range(size)]

    def __call__(self, hidden_states: Tensor) -> Tensor:
        """The logits are complete only on rank 0, and valid until the next call."""
        logits = self._linear(hidden_states)
        if len(shards := self._group.gather(logits)) < 2:
            return logits
        return torch.cat(
            [shard[:, :size] for shard, size in zip(shards, self._shard_sizes, strict=True)], dim=1
        )


def load_embedding_and_lm_head(
    context: LoadContext,
    embedding_name: str,
    lm_head_name: str,
    vocab_size: int,
    hidden_size: int,
    *,
    tied: bool,
    scale: float = 1,
    logit_softcap: float | None = None,
) -> tuple[Embedding, LMHead]:
    """Call before loading the layers, while there is memory for the copies that packing needs."""
    names = (
        context.weights.list_tied_names(embedding_name, lm_head_name)
        if tied
        else [embedding_name, lm_head_name]
    )
    vocabulary = split_vocabulary(vocab_size, context.tp_group.rank, context.tp_group.size)
    projections = [
        Projection(context.weights, name, vocabulary, Shard.from_size(hidden_size)) for name in names
    ]
    table = context.linear_method.load_embedding(projections[0])
    head = context.linear_method.load_lm_head(projections[1]) if len(projections) > 1 else table
    return Embedding(context, table, vocab_size, scale), LMHead(context, head, vocab_size, logit_softcap)


def split_vocabulary(vocab_size: int, rank: int, world_size: int) -> Shard:
    # One extra row of zeros stands for the other ranks' tokens.
    return Shard.from_split(vocab_size, rank, world_size, min_padding=1)
