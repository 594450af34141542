"""Logits processors: each modifies, in place, the rows of the requests that ask for it."""

import functools
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pagetide.protocol.executor import SampleRequest
from pagetide.worker.copies import copy_to_device

# Finite, so that a stop token still wins if a grammar allows nothing else.
_MIN_TOKENS_BIAS = -1e4


class LogitsProcessor:
    def apply(self, logits: Tensor, requests: list[SampleRequest]) -> None:
        """`logits` is [requests, vocabulary]."""
        raise NotImplementedError

    def remove_sequence(self, sequence_id: int) -> None:
        """Drop any state kept for a finished sequence."""


def create_logits_processors() -> list[LogitsProcessor]:
    return [LogitBias(), MinTokens(), Penalties(), GrammarBitmask()]


class _SparseBias(NamedTuple):
    token_ids: np.ndarray
    values: np.ndarray

    @classmethod
    def from_dict(cls, bias: dict[int, float]) -> Self:
        return cls(np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32))


class LogitBias(LogitsProcessor):
    def __init__(self) -> None:
        # Cached as arrays, or thousands of biases would be converted at every step.
        self._biases: dict[int, _SparseBias] = {}

    def apply(self, logits: Tensor, requests: list[SampleRequest]) -> None:
        bias_by_row = {}
        for row, request in enumerate(requests):
            if request.params.logit_bias:
                if request.sequence_id not in self._biases:
                    self._biases[request.sequence_id] = _SparseBias.from_dict(request.params.logit_bias)
                bias_by_row[row] = self._biases[request.sequence_id]
        _add_biases(logits, bias_by_row)

    def remove_sequence(self, sequence_id: int) -> None:
        self._biases.pop(sequence_id, None)


class MinTokens(LogitsProcessor):
    def apply(self, logits: Tensor, requests: list[SampleRequest]) -> None:
        bias_by_row = {
            row: _SparseBias.from_dict(dict.fromkeys(request.params.stop_token_ids, _MIN_TOKENS_BIAS))
            for row, request in enumerate(requests)
            if request.params.min_tokens
            and request.position - request.num_prompt_tokens < request.params.min_tokens
        }
        _add_biases(logits, bias_by_row)


def _add_biases(logits: Tensor, bias_by_row: dict[int, _SparseBias]) -> None:
    if bias_by_row:
        indices = np.concatenate(
            [row * logits.shape[1] + bias.token_ids for row, bias in bias_by_row.items()]
        )
        values = np.concatenate([bias.values for bias in bias_by_row.values()])
        flat, index = logits.view(-1), copy_to_device(indices, np.int64, logits.device)
        flat[index] = (flat[index] + copy_to_device(values, np.float32, logits.device)).to(logits.dtype)


class Penalties(LogitsProcessor):
    """Repetition, frequency and presence penalties, in time proportional to the distinct tokens seen."""

    def __init__(self) -> None:
        self._counters: dict[int, _TokenCounter] = {}

    def apply(self, logits: Tensor, requests: list[SampleRequest]) -> None:
        indices, divisors, offsets = [], [], []
        for row, request in enumerate(requests):
            params = request.params
            if (
                params.repetition_penalty == 1
                and not params.frequency_penalty
                and not params.presence_penalty
            ):
                continue
            if request.sequence_id not in self._counters:
                self._counters[request.sequence_id] = _TokenCounter(request)
            token_ids, counts = self._counters[request.sequence_id].count_tokens(request)
            indices.append(row * logits.shape[1] + token_ids)
            divisors.append(np.full(len(token_ids), params.repetition_penalty))
            offsets.append(params.frequency_penalty * counts + params.presence_penalty * (counts > 0))
        if indices:
            flat, index = logits.view(-1), copy_to_device(np.concatenate(indices), np.int64, logits.device)
            values = [np.concatenate(divisors).clip(1e-30, 1e30), np.concatenate(offsets)]
            divisor, offset = copy_to_device(values, np.float32, logits.device)
            seen = flat[index]
            flat[index] = ((seen / divisor).where(seen > 0, seen * divisor) - offset).to(logits.dtype)

    def remove_sequence(self, sequence_id: int) -> None:
        self._counters.pop(sequence_id, None)


class _TokenCounter:
    """A sequence's distinct tokens, and how often each occurs in its output."""

    def __init__(self, request: SampleRequest) -> None:
        self._num_counted = request.num_prompt_tokens
        prompt = request.token_ids[: self._num_counted] if request.params.repetition_penalty != 1 else []
        self._column_by_token = {token_id: column for column, token_id in enumerate(set(prompt))}
        self._table = np.zeros((2, len(self._column_by_token) + request.params.max_tokens), np.int64)
        self._table[0, : len(self._column_by_token)] = list(self._column_by_token)

    def count_tokens(self, request: SampleRequest) -> np.ndarray:
        """[2, distinct tokens]: their ids, and their counts."""
        _add_counts(request.token_ids[self._num_counted :], self._column_by_token, self._table)
        self._num_counted = len(request.token_ids)
        if not (draft := request.draft_token_ids):
            return self._table[:, : len(self._column_by_token)]
        column_by_token = self._column_by_token.copy()
        table = self._table[:, : len(column_by_token) + len(draft)].copy()
        _add_counts(draft, column_by_token, table)
        return table[:, : len(column_by_token)]


def _add_counts(token_ids: Iterable[int], column_by_token: dict[int, int], table: np.ndarray) -> None:
    for token_id in token_ids:
        column = column_by_token.setdefault(token_id, len(column_by_token))
        table[:, column] = token_id, table[1, column] + 1


class GrammarBitmask(LogitsProcessor):
    def apply(self, logits: Tensor, requests: list[SampleRequest]) -> None:
        vocab_size, device = logits.shape[1], logits.device
        # Without the masks' padding: adding rows that are not contiguous is ten times slower.
        words_by_row = {
            row: np.frombuffer(request.grammar_bitmask, np.uint16, -(-vocab_size // 16))
            for row, request in enumerate(requests)
            if request.grammar_bitmask
        }
        if words_by_row:
            words = copy_to_device(list(words_by_row.values()), np.int32, device)
            biases = torch.embedding(_get_bias_by_word(logits.dtype, device), words).flatten(1)
            logits.index_add_(0, copy_to_device(list(words_by_row), np.int64, device), biases[:, :vocab_size])


@functools.cache
def _get_bias_by_word(dtype: torch.dtype, device: torch.device) -> Tensor:
    """For each 16-bit word of a mask, what to add to its logits: 0 for an allowed token, else -inf."""
    bits = np.unpackbits(np.arange(2**16, dtype=np.uint16).view(np.uint8), bitorder="little")
    return torch.from_numpy(bits).view(-1, 16).to(device, dtype).log_()
