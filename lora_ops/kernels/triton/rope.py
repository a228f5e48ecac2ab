"""Rotary position embedding. Each head of each token is a row."""

import triton
import triton.language as tl
from torch import Tensor

from lora_ops.kernels.triton.tiles import adjacent_columns, block_range, load_tile, tile

ROW_TILE = 16
PAIR_TILE = 64


@triton.jit(do_not_specialize=["tokens", "heads"])
def _rope(
    x: tl.tensor, token_stride: int, head_stride: int, y: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    tokens: int, heads: int, head_dim: int, half: int, sign: float,
    ROWS: tl.constexpr, PAIRS: tl.constexpr, PARTIAL: tl.constexpr,
) -> None:  # fmt: skip
    rows, pairs = block_range(tl.program_id(0), ROWS), block_range(tl.program_id(1), PAIRS)
    token = rows // heads
    x_rows = x + (token.to(tl.int64) * token_stride + (rows % heads) * head_stride)[:, None]
    c = load_tile(cos, half, token, pairs, tokens, half)
    s = sign * load_tile(sin, half, token, pairs, tokens, half)
    y_at, inside = tile(y, head_dim, rows, pairs, tokens * heads, half)
    first = tl.load(x_rows + pairs[None, :], mask=inside).to(tl.float32)
    second = tl.load(x_rows + half + pairs[None, :], mask=inside).to(tl.float32)
    tl.store(y_at, first * c - second * s, mask=inside)
    tl.store(y_at + half, second * c + first * s, mask=inside)
    if PARTIAL:
        unrotated = 2 * half + block_range(tl.program_id(1), 2 * PAIRS)
        target, is_unrotated = tile(y, head_dim, rows, unrotated, tokens * heads, head_dim)
        tl.store(target, tl.load(x_rows + unrotated[None, :], mask=is_unrotated), mask=is_unrotated)


def rope(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    x = adjacent_columns(x)
    (tokens, heads, head_dim), pairs = x.shape, cos.shape[1]
    y = x.new_empty(x.shape)
    _rope[triton.cdiv(tokens * heads, ROW_TILE), triton.cdiv(head_dim, 2 * PAIR_TILE)](
        x, x.stride(0), x.stride(1), y, cos.contiguous(), sin.contiguous(),
        tokens, heads, head_dim, pairs, -1.0 if backward else 1.0,
        ROWS=ROW_TILE, PAIRS=PAIR_TILE, PARTIAL=2 * pairs < head_dim, num_warps=4,
    )  # fmt: skip
    return y
