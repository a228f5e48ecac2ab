"""Computes attention with an online softmax, for what FlashAttention lacks: a softcap, wide heads and shared prefixes.

Shapes and meanings are as in `reference/attention.py`. The launches are the same for any number of sequences, and no
key is copied. A *position* counts from the first token of a sequence, and a *token* is an index into the packed batch.

- A tile of queries lies within one sequence. It walks through that sequence's positions, and looks up each key's token.
- The queries that see a key are a run of tokens that begins at that key, because the sequences that share a prefix
  follow it in the batch. A tile of keys walks through that run, so dK and dV are summed in registers, without atomics.

A head of 512 does not fit in the registers. So scores are summed over STEP features at a time, and each program writes
at most FEATURES features of its result.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_ops.kernels.matmul import new_like
from lora_ops.kernels.reference.attention import apply_sinks
from lora_ops.kernels.rows import AttentionOptions, Rows, upload
from lora_ops.kernels.triton.tiles import (
    block_range,
    load_tile,
    tanh,
    tile_pointers,
    with_row_strides,
    with_unit_stride,
)
from lora_ops.memory.tiling import ceil_div


class Tile(NamedTuple):
    """Holds how many queries and keys a program takes at once, and the most features of a head that it writes."""

    queries: int
    keys: int
    features: int
    step: int
    """The dot product of a query and a key is summed over this many features at a time."""


QUERY_TILE = Tile(queries=64, keys=64, features=256, step=64)
KEY_TILE = Tile(queries=32, keys=64, features=128, step=32)
"""A tile of keys has two results, so it has room for fewer features of each."""
_SIZES = ["tokens", "window", "heads_per_kv_head"]


@triton.jit
def _query_tile(tiles: tl.tensor, QUERIES: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the tokens and positions of this program's queries, which of them exist, and their sequence's start."""
    tile = tiles + 4 * tl.program_id(0)
    count = tl.load(tile + 2)
    steps = tl.minimum(tl.arange(0, QUERIES), count - 1)  # The padding repeats the last query.
    return tl.load(tile) + steps, tl.load(tile + 1) + steps, tl.arange(0, QUERIES) < count, tl.load(tile + 3)


@triton.jit
def _dot_heads(
    left: tl.tensor, left_stride: tl.tensor, left_tokens: tl.tensor,
    right: tl.tensor, right_stride: tl.tensor, right_tokens: tl.tensor,
    tokens: tl.tensor, HEAD_DIM: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the dot product of one head of each left token with one head of each right token."""
    total = tl.zeros((left_tokens.shape[0], right_tokens.shape[0]), tl.float32)
    for first in range(0, HEAD_DIM, STEP):
        features = first + tl.arange(0, STEP)
        left_tile = load_tile(left, left_stride, left_tokens, features, tokens, HEAD_DIM)
        right_tile = load_tile(right, right_stride, right_tokens, features, tokens, HEAD_DIM)
        total = tl.dot(left_tile, tl.trans(right_tile), total, input_precision="ieee")
    return total


@triton.jit
def _scores(products: tl.tensor, scale: float, cap: float, CAPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the scores for these dot products of queries and keys, and the scores' derivative with respect to them."""
    scores = scale * products
    slope = scale
    if CAPS:
        squashed = tanh(scores / cap)
        scores = cap * squashed
        slope = scale * (1 - squashed * squashed)
    return scores, slope


@triton.jit(do_not_specialize=_SIZES)
def _forward(
    q: tl.tensor, q_stride: int, k: tl.tensor, k_stride: int, v: tl.tensor, v_stride: int,
    out: tl.tensor, out_stride: int, lse: tl.tensor, tiles: tl.tensor, indices: tl.tensor,
    tokens: int, window: int, heads_per_kv_head: int, scale: float, cap: float,
    CAPS: tl.constexpr, HEAD_DIM: tl.constexpr, STEP: tl.constexpr, FEATURES: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Write FEATURES features of the output, and the log-sum-exp, for one head of one tile of queries."""
    queries, positions, exists, sequence_start = _query_tile(tiles, QUERIES)
    head = tl.program_id(1)
    features = block_range(tl.program_id(2), FEATURES)
    q += head * HEAD_DIM
    k += head // heads_per_kv_head * HEAD_DIM
    v += head // heads_per_kv_head * HEAD_DIM

    largest = tl.full((QUERIES,), -3e38, tl.float32)  # It is finite, so that masked scores do not give ∞ - ∞.
    denominator = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, FEATURES), tl.float32)
    end = tl.max(positions, 0) + 1
    for first in range(tl.maximum(tl.min(positions, 0) - window + 1, 0), end, KEYS):
        key_positions = first + tl.arange(0, KEYS)
        keys = tl.load(indices + sequence_start + key_positions, mask=key_positions < end, other=tokens)
        products = _dot_heads(q, q_stride, queries, k, k_stride, keys, tokens, HEAD_DIM, STEP)
        scores, _ = _scores(products, scale, cap, CAPS)
        distances = positions[:, None] - key_positions[None, :]
        scores = tl.where((distances >= 0) & (distances < window), scores, float("-inf"))

        new_largest = tl.maximum(largest, tl.max(scores, 1))
        rescale = tl.exp(largest - new_largest)
        largest = new_largest
        weights = tl.exp(scores - largest[:, None])
        denominator = denominator * rescale + tl.sum(weights, 1)
        v_tile = load_tile(v, v_stride, keys, features, tokens, HEAD_DIM)
        total = tl.dot(weights.to(v_tile.dtype), v_tile, total * rescale[:, None], input_precision="ieee")

    out_pointers, mask = tile_pointers(out + head * HEAD_DIM, out_stride, queries, features, tokens, HEAD_DIM)
    tl.store(out_pointers, total / denominator[:, None], mask=mask & exists[:, None])
    tl.store(lse + head * tokens + queries, largest + tl.log(denominator), mask=exists & (tl.program_id(2) == 0))


@triton.jit(do_not_specialize=_SIZES)
def _backward_q(
    q: tl.tensor, q_stride: int, k: tl.tensor, k_stride: int, v: tl.tensor, v_stride: int,
    dout: tl.tensor, dout_stride: int, out: tl.tensor, out_stride: int, dq: tl.tensor, dq_stride: int,
    lse: tl.tensor, delta: tl.tensor, tiles: tl.tensor, indices: tl.tensor,
    tokens: int, window: int, heads_per_kv_head: int, scale: float, cap: float,
    CAPS: tl.constexpr, HEAD_DIM: tl.constexpr, STEP: tl.constexpr, FEATURES: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Write FEATURES features of dq, and delta = dout·out, for one head of one tile of queries.

    With the probabilities p, the gradient of the scores is p·(dout·Vᵀ - delta).
    """
    queries, positions, exists, sequence_start = _query_tile(tiles, QUERIES)
    head = tl.program_id(1)
    features = block_range(tl.program_id(2), FEATURES)
    q += head * HEAD_DIM
    dout += head * HEAD_DIM
    out += head * HEAD_DIM
    k += head // heads_per_kv_head * HEAD_DIM
    v += head // heads_per_kv_head * HEAD_DIM

    query_lse = tl.load(lse + head * tokens + queries)
    query_delta = tl.zeros((QUERIES,), tl.float32)
    for first_feature in range(0, HEAD_DIM, STEP):
        step_features = first_feature + tl.arange(0, STEP)
        dout_tile = load_tile(dout, dout_stride, queries, step_features, tokens, HEAD_DIM).to(tl.float32)
        query_delta += tl.sum(dout_tile * load_tile(out, out_stride, queries, step_features, tokens, HEAD_DIM), 1)
    tl.store(delta + head * tokens + queries, query_delta, mask=exists & (tl.program_id(2) == 0))

    total = tl.zeros((QUERIES, FEATURES), tl.float32)
    end = tl.max(positions, 0) + 1
    for first in range(tl.maximum(tl.min(positions, 0) - window + 1, 0), end, KEYS):
        key_positions = first + tl.arange(0, KEYS)
        keys = tl.load(indices + sequence_start + key_positions, mask=key_positions < end, other=tokens)
        products = _dot_heads(q, q_stride, queries, k, k_stride, keys, tokens, HEAD_DIM, STEP)
        scores, slope = _scores(products, scale, cap, CAPS)
        distances = positions[:, None] - key_positions[None, :]
        scores = tl.where((distances >= 0) & (distances < window), scores, float("-inf"))
        dweights = _dot_heads(dout, dout_stride, queries, v, v_stride, keys, tokens, HEAD_DIM, STEP)
        dproducts = tl.exp(scores - query_lse[:, None]) * (dweights - query_delta[:, None]) * slope
        k_tile = load_tile(k, k_stride, keys, features, tokens, HEAD_DIM)
        total = tl.dot(dproducts.to(k_tile.dtype), k_tile, total, input_precision="ieee")

    dq_pointers, mask = tile_pointers(dq + head * HEAD_DIM, dq_stride, queries, features, tokens, HEAD_DIM)
    tl.store(dq_pointers, total, mask=mask & exists[:, None])


@triton.jit(do_not_specialize=_SIZES)
def _backward_kv(
    q: tl.tensor, q_stride: int, k: tl.tensor, k_stride: int, v: tl.tensor, v_stride: int,
    dout: tl.tensor, dout_stride: int, dk: tl.tensor, dk_stride: int, dv: tl.tensor, dv_stride: int,
    lse: tl.tensor, delta: tl.tensor, positions: tl.tensor, query_ends: tl.tensor,
    tokens: int, window: int, heads_per_kv_head: int, scale: float, cap: float,
    CAPS: tl.constexpr, HEAD_DIM: tl.constexpr, STEP: tl.constexpr, FEATURES: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Write FEATURES features of dk and dv, for one head of KEYS consecutive tokens. Its scores are (keys, queries)."""
    keys = block_range(tl.program_id(0), KEYS)
    kv_head = tl.program_id(1)
    features = block_range(tl.program_id(2), FEATURES)
    k += kv_head * HEAD_DIM
    v += kv_head * HEAD_DIM
    key_positions = tl.load(positions + keys, mask=keys < tokens, other=0)
    ends = tl.load(query_ends + keys, mask=keys < tokens, other=0)

    dk_total = tl.zeros((KEYS, FEATURES), tl.float32)
    dv_total = tl.zeros((KEYS, FEATURES), tl.float32)
    for head in range(kv_head * heads_per_kv_head, (kv_head + 1) * heads_per_kv_head):
        head_q = q + head * HEAD_DIM
        head_dout = dout + head * HEAD_DIM
        for first in range(tl.program_id(0) * KEYS, tl.max(ends, 0), QUERIES):
            queries = first + tl.arange(0, QUERIES)
            query_positions = tl.load(positions + queries, mask=queries < tokens, other=0)
            query_lse = tl.load(lse + head * tokens + queries, mask=queries < tokens, other=0.0)
            query_delta = tl.load(delta + head * tokens + queries, mask=queries < tokens, other=0.0)
            is_in_run = (keys[:, None] <= queries[None, :]) & (queries[None, :] < ends[:, None])
            is_visible = is_in_run & (query_positions[None, :] - key_positions[:, None] < window)

            products = _dot_heads(k, k_stride, keys, head_q, q_stride, queries, tokens, HEAD_DIM, STEP)
            scores, slope = _scores(products, scale, cap, CAPS)
            weights = tl.exp(tl.where(is_visible, scores, float("-inf")) - query_lse[None, :])
            dout_tile = load_tile(head_dout, dout_stride, queries, features, tokens, HEAD_DIM)
            dv_total = tl.dot(weights.to(dout_tile.dtype), dout_tile, dv_total, input_precision="ieee")

            dweights = _dot_heads(v, v_stride, keys, head_dout, dout_stride, queries, tokens, HEAD_DIM, STEP)
            dproducts = weights * (dweights - query_delta[None, :]) * slope
            q_tile = load_tile(head_q, q_stride, queries, features, tokens, HEAD_DIM)
            dk_total = tl.dot(dproducts.to(q_tile.dtype), q_tile, dk_total, input_precision="ieee")

    dk_pointers, mask = tile_pointers(dk + kv_head * HEAD_DIM, dk_stride, keys, features, tokens, HEAD_DIM)
    dv_pointers, _ = tile_pointers(dv + kv_head * HEAD_DIM, dv_stride, keys, features, tokens, HEAD_DIM)
    tl.store(dk_pointers, dk_total, mask=mask)
    tl.store(dv_pointers, dv_total, mask=mask)


def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, sequences: Rows, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """Return attention's output (tokens, heads, head_dim) and the log-sum-exp of its scores (heads, tokens)."""
    tokens, heads, head_dim = q.shape
    layout = _layout_of(sequences, options.window)
    out = new_like(q)
    lse = q.new_empty(heads, tokens, dtype=torch.float32)
    _forward[layout.query_tiles.shape[0], heads, ceil_div(head_dim, QUERY_TILE.features)](
        *_as_matrices(q, k, v, out), lse, layout.query_tiles, layout.indices, **_arguments(q, k, options, QUERY_TILE)
    )
    return apply_sinks(out, lse, options.sinks)


def attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, sequences: Rows, options: AttentionOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v, given the inputs and the results of `attention_forward`."""
    tokens, heads, head_dim = q.shape
    layout = _layout_of(sequences, options.window)
    dq = new_like(q)
    dk = new_like(k)
    dv = new_like(v)
    delta = new_like(lse)
    inputs = _as_matrices(q, k, v, dout)
    _backward_q[layout.query_tiles.shape[0], heads, ceil_div(head_dim, QUERY_TILE.features)](
        *inputs, *_as_matrices(out, dq), lse, delta, layout.query_tiles, layout.indices,
        **_arguments(q, k, options, QUERY_TILE),
    )  # fmt: skip
    _backward_kv[ceil_div(tokens, KEY_TILE.keys), k.shape[1], ceil_div(head_dim, KEY_TILE.features)](
        *inputs, *_as_matrices(dk, dv), lse, delta, layout.positions, layout.query_ends,
        **_arguments(q, k, options, KEY_TILE),
    )  # fmt: skip
    return dq, dk, dv


def _as_matrices(*tensors: Tensor) -> list[Tensor | int]:
    """Return each (tokens, heads, head_dim) tensor as a matrix with a row for each token, and its row stride."""
    return with_row_strides(*(with_unit_stride(tensor.flatten(1)) for tensor in tensors))


def _arguments(q: Tensor, k: Tensor, options: AttentionOptions, tile: Tile) -> dict[str, Any]:
    """Return the keyword arguments that all three kernels take."""
    tokens, heads, head_dim = q.shape
    padded_dim = max(16, 1 << (head_dim - 1).bit_length())
    return {
        "tokens": tokens,
        "window": options.window or tokens,
        "heads_per_kv_head": heads // k.shape[1],
        "scale": options.scale,
        "cap": float(options.softcap or 0),
        "CAPS": bool(options.softcap),
        "HEAD_DIM": head_dim,
        "STEP": min(padded_dim, tile.step),
        "FEATURES": min(padded_dim, tile.features),
        "QUERIES": tile.queries,
        "KEYS": tile.keys,
        "num_warps": 8,
        "num_stages": 1,  # A tile that feeds two matmuls must not be pipelined (Triton's issue 6691).
    }


class _Layout(NamedTuple):
    """Says which keys each query sees, in int32 tensors on the device."""

    query_tiles: Tensor
    """Each row has a tile's first token, its first position, its length, and its sequence's start in `indices`."""
    indices: Tensor
    """This holds the token at each position, for one sequence after another."""
    positions: Tensor
    """This is each token's position, (tokens,)."""
    query_ends: Tensor
    """For each token, this is one past the last token that sees it as a key, (tokens,)."""


@lru_cache(maxsize=4)
def _layout_of(sequences: Rows, window: int | None) -> _Layout:
    """Work out a batch's layout on the host. The cache lets all layers use one upload of it."""
    query_tiles = []
    positions = np.empty(sequences.cu_seqlens[-1], np.int32)
    query_ends = np.empty_like(positions)
    sequence_start = 0
    for index, (span, tokens) in enumerate(zip(sequences.spans, sequences.host_indices, strict=True)):
        length = len(tokens)
        prefix_length = sequences.shared_by(index)
        positions[span] = np.arange(prefix_length, length)
        for first in range(prefix_length, length, QUERY_TILE.queries):
            query_tiles.append((tokens[first], first, min(QUERY_TILE.queries, length - first), sequence_start))
        sequence_start += length

        # These are the keys that the sequence's own queries see. A later sequence may lengthen their runs again.
        reach = window or length
        seen = np.arange(max(0, prefix_length - reach + 1), length)
        query_ends[tokens[seen]] = tokens[np.minimum(seen + reach, length) - 1] + 1

    arrays = (np.array(query_tiles, np.int32), np.concatenate(sequences.host_indices), positions, query_ends)
    return _Layout(*(upload(array, sequences.device) for array in arrays))
