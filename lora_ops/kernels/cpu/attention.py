"""Calls the C kernels of `attention.c`. Shapes and meanings are as in `reference/attention.py`."""

import ctypes
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lora_ops.kernels.cpu.library import Matrix, library, matrix
from lora_ops.kernels.matmul import new_like
from lora_ops.kernels.processor import HAS_FAST_BFLOAT16_DOT
from lora_ops.kernels.reference.attention import apply_sinks
from lora_ops.kernels.rows import AttentionOptions, Rows
from lora_ops.memory.tiling import padded_head_dim

QUERIES_PER_TILE = 64
"""This must equal `QUERIES` in `attention.c`."""


class _Attention(ctypes.Structure):
    """Mirrors the `Attention` struct of `attention.c`, which documents the fields."""

    _fields_ = (
        ("q", Matrix),
        ("k", Matrix),
        ("v", Matrix),
        ("out", Matrix),
        ("lse", ctypes.c_void_p),
        ("tiles", ctypes.c_void_p),
        ("indices", ctypes.c_void_p),
        ("scratch", ctypes.c_void_p),
        ("tile_count", ctypes.c_int),
        ("tokens", ctypes.c_int),
        ("kv_heads", ctypes.c_int),
        ("heads_per_kv_head", ctypes.c_int),
        ("head_dim", ctypes.c_int),
        ("padded_dim", ctypes.c_int),
        ("window", ctypes.c_int),
        ("threads", ctypes.c_int),
        ("uses_bfloat16_dot", ctypes.c_int),
        ("scale", ctypes.c_float),
        ("cap", ctypes.c_float),
    )
    kept_alive: tuple[Matrix | Tensor, ...]
    """The fields hold only addresses, so this holds the objects that own that memory."""


def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, sequences: Rows, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """Return attention's output (tokens, heads, head_dim) and the log-sum-exp of its scores (heads, tokens)."""
    tokens, heads, _ = q.shape
    out = new_like(q)
    lse = q.new_empty(heads, tokens, dtype=torch.float32)
    # The struct is not given a name, so that its scratch memory is freed as soon as the call returns.
    library().attention_forward(ctypes.byref(_build_struct(q, k, v, out, lse, sequences, options, backward=False)))
    return apply_sinks(out, lse, options.sinks)


def attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, sequences: Rows, options: AttentionOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v, given the inputs and the results of `attention_forward`."""
    dq = new_like(q)
    dk = new_like(k)
    dv = new_like(v)
    attention = _build_struct(q, k, v, out, lse.contiguous(), sequences, options, backward=True)
    library().attention_backward(ctypes.byref(attention), matrix(dout), matrix(dq), matrix(dk), matrix(dv))
    return dq, dk, dv


def _build_struct(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    sequences: Rows,
    options: AttentionOptions,
    backward: bool,
) -> _Attention:
    """Describe one pass to C, and allocate the scratch memory for it."""
    tokens, kv_heads, head_dim = k.shape
    heads_per_kv_head = q.shape[1] // kv_heads
    padded_dim = padded_head_dim(head_dim)
    threads = torch.get_num_threads()
    tiles, indices = _tiles_and_indices(sequences, heads_per_kv_head)
    no_window = len(indices)  # No sequence is longer than this.

    # Two planes hold one head's K and V. In the backward pass, each thread has two more for its dK and dV.
    planes = 2 + 2 * threads if backward else 2
    scratch = torch.empty(planes, tokens, padded_dim, dtype=torch.float32)
    matrices = {"q": matrix(q), "k": matrix(k), "v": matrix(v), "out": matrix(out)}
    attention = _Attention(
        **matrices,
        lse=lse.data_ptr(),
        tiles=tiles.data_ptr(),
        indices=indices.data_ptr(),
        scratch=scratch.data_ptr(),
        tile_count=len(tiles),
        tokens=tokens,
        kv_heads=kv_heads,
        heads_per_kv_head=heads_per_kv_head,
        head_dim=head_dim,
        padded_dim=padded_dim,
        window=min(options.window or no_window, no_window),
        threads=threads,
        uses_bfloat16_dot=q.dtype == torch.bfloat16 and HAS_FAST_BFLOAT16_DOT,
        scale=options.scale,
        cap=options.softcap or 0,
    )
    attention.kept_alive = (*matrices.values(), lse, tiles, indices, scratch)
    return attention


@lru_cache(maxsize=4)
def _tiles_and_indices(sequences: Rows, heads_per_kv_head: int) -> tuple[Tensor, Tensor]:
    """Return the struct's `tiles` (tile_count, 3) and `indices`, both in int32.

    A shared prefix makes no tiles, since its tokens are queries only of the first sequence that has them.
    """
    tiles = []
    sequence_start = 0
    for index, token_indices in enumerate(sequences.host_indices):
        first_own_query = sequences.shared_by(index) * heads_per_kv_head
        end = len(token_indices) * heads_per_kv_head
        for first_query in range(first_own_query, end, QUERIES_PER_TILE):
            query_count = min(QUERIES_PER_TILE, end - first_query)
            tiles.append((sequence_start, first_query, query_count))
        sequence_start += len(token_indices)
    return torch.from_numpy(np.array(tiles, dtype=np.int32)), torch.from_numpy(np.concatenate(sequences.host_indices))
