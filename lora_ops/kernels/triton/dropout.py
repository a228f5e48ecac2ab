"""The mask of `kernels/dropout.py`, inside a kernel."""

import triton
import triton.language as tl

from lora_ops.kernels import dropout

SPREAD = tl.constexpr(dropout.SPREAD)
MIX_1 = tl.constexpr(dropout.MIX_1)
MIX_2 = tl.constexpr(dropout.MIX_2)


@triton.jit
def _keys(index: tl.tensor, seed: tl.tensor) -> tl.tensor:
    key = (index.to(tl.uint32) * SPREAD) ^ seed.to(tl.uint32)
    key = (key ^ (key >> 16)) * MIX_1
    key = (key ^ (key >> 13)) * MIX_2
    return (key ^ (key >> 16)) | 1


@triton.jit
def is_kept(rows: tl.tensor, columns: tl.tensor, seed: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    products = _keys(2 * rows, seed)[:, None] * _keys(2 * columns + 1, seed)[None, :]
    return products.to(tl.int32, bitcast=True) >= threshold
