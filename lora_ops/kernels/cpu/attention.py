"""Calls `attention.c`."""

import ctypes
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lora_ops.kernels.cpu.library import Matrix, library, matrix
from lora_ops.kernels.processor import HAS_FAST_BFLOAT16_DOT
from lora_ops.kernels.reference.attention import with_sinks
from lora_ops.kernels.rows import AttentionOptions, Rows
from lora_ops.memory.tiling import padded_head_dim

QUERIES = 64
_SIZES = ("tile_count", "tokens", "kv_heads", "group", "dim", "padded_dim", "window", "threads")


class _Attention(ctypes.Structure):
    _fields_ = (
        *((name, Matrix) for name in ("q", "k", "v", "out")),
        *((name, ctypes.c_void_p) for name in ("lse", "tiles", "indices", "scratch")),
        *((name, ctypes.c_int) for name in (*_SIZES, "dots_bfloat16")),
        *((name, ctypes.c_float) for name in ("scale", "cap")),
    )


def attention_forward(q: Tensor, k: Tensor, v: Tensor, rows: Rows, options: AttentionOptions) -> tuple[Tensor, Tensor]:
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    library().attention_forward(ctypes.byref(_describe(q, k, v, out, lse, rows, options, backward=False)))
    return with_sinks(out, lse, options.sinks)


def attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, rows: Rows, options: AttentionOptions
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    attention = _describe(q, k, v, out, lse.contiguous(), rows, options, backward=True)
    library().attention_backward(ctypes.byref(attention), *map(matrix, (dout, dq, dk, dv)))
    return dq, dk, dv


def _describe(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, rows: Rows, options: AttentionOptions, backward: bool
) -> _Attention:
    (tokens, kv_heads, dim), threads = k.shape, torch.get_num_threads()
    group, padded = q.shape[1] // kv_heads, padded_head_dim(dim)
    tiles, indices = _tiles(rows, group)
    scratch = torch.empty(2 + 2 * threads if backward else 2, tokens, padded, dtype=torch.float32)
    matrices, buffers = list(map(matrix, (q, k, v, out))), (lse, tiles, indices, scratch)
    sizes = len(tiles), tokens, kv_heads, group, dim, padded, min(options.window or len(indices), len(indices)), threads
    settings = q.dtype == torch.bfloat16 and HAS_FAST_BFLOAT16_DOT, options.scale, options.softcap or 0
    attention = _Attention(*matrices, *(each.data_ptr() for each in buffers), *sizes, *settings)
    attention.tensors = matrices, buffers  # keeps them alive
    return attention


@lru_cache(maxsize=4)
def _tiles(rows: Rows, group: int) -> tuple[Tensor, Tensor]:
    """`Attention.tiles` and `Attention.indices`. A row's shared tokens are queries of the row that has them."""
    tiles, row_start = [], 0
    for row, indices in enumerate(rows.host_indices):
        end = len(indices) * group
        firsts = range(rows.shared_by(row) * group, end, QUERIES)
        tiles += [(row_start, first, min(QUERIES, end - first)) for first in firsts]
        row_start += len(indices)
    return torch.from_numpy(np.array(tiles, dtype=np.int32)), torch.from_numpy(np.concatenate(rows.host_indices))
