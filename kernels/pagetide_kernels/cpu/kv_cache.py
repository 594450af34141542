"""The KV cache: its layout, and the kernel that applies RoPE and writes to it.

A layer's cache is [pages, kv heads, 2 (keys, values), PAGE_SIZE * padded head dim], and a block is
consecutive pages. In 32-bit words, a page's keys are [head dim in words, PAGE_SIZE] and its values are
[PAGE_SIZE in words, padded head dim], as attention's two matmuls read them. `fp8_cache.py` describes the
words of an FP8 cache.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from pagetide_kernels.cpu.fp8_cache import clear_fp8_words, is_fp8, store_fp8
from pagetide_kernels.cpu.norm import compute_inverse_rms
from pagetide_kernels.cpu.simd import (
    LANES,
    allocate_stack_array,
    get_address,
    get_elements_per_word,
    jit_inline,
    load,
    prefetch,
    store,
    store_in_words,
)
from pagetide_kernels.cpu.tiles import HAS_WIDE_REGISTERS, VECTOR_BYTES
from pagetide_kernels.ops.attention import AttentionShape

PAGE_SIZE = LANES
MAX_HEAD_DIM = 512
KEYS, VALUES = 0, 1
# Attention's tiles span this many vectors: as many pages of keys, or 16 times as many value columns.
TILE_WIDTH = 4 if HAS_WIDE_REGISTERS else 1


class Cache(NamedTuple):
    pages: Tensor
    shape: AttentionShape
    block_size: int


def get_padded_head_dim(head_dim: int) -> int:
    return -(-head_dim // (TILE_WIDTH * LANES)) * TILE_WIDTH * LANES


@jit_inline
def get_page_index(tables: ndarray, row: int, position: int, block_size: int) -> int:
    return (tables[row, position // block_size] * block_size + position % block_size) // PAGE_SIZE


@jit_inline
def _write_key(pages: ndarray, page: int, kv_head: int, position: int, head: ndarray, scale: float) -> None:
    elements_per_word = get_elements_per_word(pages)
    key = allocate_stack_array(pages.dtype, MAX_HEAD_DIM, head.shape)
    if is_fp8(pages):
        for column in range(0, len(head), LANES):
            store_fp8(key, column, load(head, column) / scale)
        for column in range(len(head)):
            pages[page, kv_head, KEYS, column * PAGE_SIZE + position % PAGE_SIZE] = key[column]
        return
    for column in range(0, len(head), LANES):
        store(key, column, load(head, column))
    for word in range(len(key) // elements_per_word):
        for part in range(elements_per_word):
            index = (word * PAGE_SIZE + position % PAGE_SIZE) * elements_per_word + part
            pages[page, kv_head, KEYS, index] = key[word * elements_per_word + part]


@jit_inline
def _write_value(
    pages: ndarray, page: int, kv_head: int, position: int, value: ndarray, scale: float
) -> None:
    """Tokens that share a word must be written in order: the first clears the word's previous contents."""
    elements_per_word, width = get_elements_per_word(pages), pages.shape[3] // PAGE_SIZE
    word, part = position % PAGE_SIZE // elements_per_word, position % elements_per_word
    for column in range(0, len(value), LANES):
        start = (word * width + column) * elements_per_word
        if is_fp8(pages):
            if part == 0:
                clear_fp8_words(pages, (page, kv_head, VALUES, start))
            store_fp8(pages, (page, kv_head, VALUES, start + part * LANES), load(value, column) / scale)
        else:
            store_in_words(pages, (page, kv_head, VALUES, start), part, load(value, column))


def rope_and_cache_kernel(args: Any, first: int, end: int, _: int) -> None:
    qkv, batch, pages, block_size, head_dim, norm, (cos_sin_cache, query_scales), scales, queries = args[0]
    key_scale, value_scale = scales
    _, positions, table_rows, tables = batch
    norm_weights, normalizes_values, eps = norm
    num_heads = queries.shape[1] // head_dim
    num_kv_heads = 0 if qkv.shape[1] == queries.shape[1] else pages.shape[1]
    head = allocate_stack_array(np.float32, MAX_HEAD_DIM, (head_dim,))
    # Tokens that share a word of the cache go to one task.
    for token in range(_find_word_start(batch, pages, first), _find_word_start(batch, pages, end)):
        position = positions[token]
        page = get_page_index(tables, table_rows[token], position, block_size)
        # Much of the next token's row is still in the CPU cache of the thread that computed it.
        for offset in range(0, qkv.strides[0], VECTOR_BYTES):
            prefetch(get_address(qkv, token + 1) + offset)
        query_scale = query_scales[position] if len(query_scales) else np.float32(1)
        for index in range(num_heads):
            _load_head(qkv, token, index, norm_weights, 0, eps, head)
            _apply_rope(head, cos_sin_cache, position)
            for column in range(0, head_dim, LANES):
                store(queries, (token, index * head_dim + column), load(head, column) * query_scale)
        for kv_head in range(num_kv_heads):
            _load_head(qkv, token, num_heads + kv_head, norm_weights, 1, eps, head)
            _apply_rope(head, cos_sin_cache, position)
            _write_key(pages, page, kv_head, position, head, key_scale)
            start = (num_heads + num_kv_heads + kv_head) * head_dim
            inverse_rms = compute_inverse_rms(qkv, token, start, head_dim, eps) if normalizes_values else 1.0
            for column in range(0, head_dim, LANES):
                store(head, column, load(qkv, (token, start + column)) * inverse_rms)
            _write_value(pages, page, kv_head, position, head, value_scale)


@jit_inline
def _find_word_start(batch: Any, pages: ndarray, token: int) -> int:
    """Return the first token from `token` on that shares no word with the one before it in the batch."""
    num_tokens, positions, table_rows, _ = batch
    while (
        0 < token < num_tokens[0]
        and positions[token] % get_elements_per_word(pages) != 0
        and table_rows[token] == table_rows[token - 1]
    ):
        token += 1
    return token


@jit_inline
def _load_head(
    qkv: ndarray, token: int, index: int, norm_weights: ndarray, weight_row: int, eps: float, head: ndarray
) -> None:
    start, has_norm = index * len(head), len(norm_weights) > 0
    scale = compute_inverse_rms(qkv, token, start, len(head), eps) if has_norm else 1.0
    for column in range(0, len(head), LANES):
        x = load(qkv, (token, start + column))
        store(head, column, x * scale * load(norm_weights, (weight_row, column)) if has_norm else x)


@jit_inline
def _apply_rope(head: ndarray, cos_sin_cache: ndarray, position: int) -> None:
    half_dim = cos_sin_cache.shape[1] // 2
    for column in range(0, half_dim - LANES + 1, LANES):
        cos, sin = load(cos_sin_cache, (position, column)), load(cos_sin_cache, (position, half_dim + column))
        low, high = load(head, column), load(head, half_dim + column)
        store(head, column, low * cos - high * sin)
        store(head, half_dim + column, high * cos + low * sin)
    for tail_column in range(half_dim - half_dim % LANES, half_dim):
        c, s = cos_sin_cache[position, tail_column], cos_sin_cache[position, half_dim + tail_column]
        a, b = head[tail_column], head[half_dim + tail_column]
        head[tail_column], head[half_dim + tail_column] = a * c - b * s, b * c + a * s
