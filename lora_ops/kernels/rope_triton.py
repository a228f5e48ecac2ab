"""The rotation of `rope.py` as a Triton kernel."""

import triton
import triton.language as tl
from torch import Tensor

from lora_ops.kernels.tiles_triton import adjacent_columns, block_range, tile

HEAD_TILE = 8
PAIR_TILE = 64


@triton.jit(do_not_specialize=["heads"])
def _rotate(
    x: tl.tensor, token_stride: int, head_stride: int, y: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    heads: int, half: int, sign: float,
    HEADS: tl.constexpr, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    rows = block_range(tl.program_id(1), HEADS)
    pairs = block_range(tl.program_id(2), PAIRS)
    c = tl.load(cos + token * half + pairs, mask=pairs < half)[None, :]
    s = sign * tl.load(sin + token * half + pairs, mask=pairs < half)[None, :]
    x_at, inside = tile(x + token * token_stride, head_stride, rows, pairs, heads, half)
    y_at, _ = tile(y + token * heads * 2 * half, 2 * half, rows, pairs, heads, half)
    first = tl.load(x_at, mask=inside).to(tl.float32)
    second = tl.load(x_at + half, mask=inside).to(tl.float32)
    tl.store(y_at, first * c - second * s, mask=inside)
    tl.store(y_at + half, second * c + first * s, mask=inside)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    x = adjacent_columns(x)
    tokens, heads, size = x.shape
    y = x.new_empty(x.shape)
    _rotate[tokens, triton.cdiv(heads, HEAD_TILE), triton.cdiv(size // 2, PAIR_TILE)](
        x, x.stride(0), x.stride(1), y, cos.contiguous(), sin.contiguous(),
        heads, size // 2, -1.0 if backward else 1.0, HEADS=HEAD_TILE, PAIRS=PAIR_TILE, num_warps=2,
    )  # fmt: skip
    return y
