"""Applies the rotary position embedding. The kernel sees each head of each token as one row of a matrix."""

import triton
import triton.language as tl
from torch import Tensor

from lora_ops.kernels.matmul import new_like
from lora_ops.kernels.triton.tiles import block_range, load_tile, tile_pointers, with_unit_stride
from lora_ops.memory.tiling import ceil_div

ROW_TILE = 16
PAIR_TILE = 64


@triton.jit(do_not_specialize=["tokens", "heads"])
def _rope(
    x: tl.tensor, token_stride: int, head_stride: int, y: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    tokens: int, heads: int, head_dim: int, pair_count: int, sign: float,
    ROWS: tl.constexpr, PAIRS: tl.constexpr, PARTIAL: tl.constexpr,
) -> None:  # fmt: skip
    """Rotate PAIRS pairs of features in each of ROWS heads. With PARTIAL, also copy features that do not rotate."""
    rows = block_range(tl.program_id(0), ROWS)
    pairs = block_range(tl.program_id(1), PAIRS)
    token = rows // heads
    x_rows = x + (token.to(tl.int64) * token_stride + (rows % heads) * head_stride)[:, None]
    cos_tile = load_tile(cos, pair_count, token, pairs, tokens, pair_count)
    sin_tile = sign * load_tile(sin, pair_count, token, pairs, tokens, pair_count)
    y_pointers, mask = tile_pointers(y, head_dim, rows, pairs, tokens * heads, pair_count)
    first = tl.load(x_rows + pairs[None, :], mask=mask).to(tl.float32)
    second = tl.load(x_rows + pair_count + pairs[None, :], mask=mask).to(tl.float32)
    tl.store(y_pointers, first * cos_tile - second * sin_tile, mask=mask)
    tl.store(y_pointers + pair_count, second * cos_tile + first * sin_tile, mask=mask)
    if PARTIAL:
        unrotated = 2 * pair_count + block_range(tl.program_id(1), 2 * PAIRS)
        copy_pointers, copy_mask = tile_pointers(y, head_dim, rows, unrotated, tokens * heads, head_dim)
        tl.store(copy_pointers, tl.load(x_rows + unrotated[None, :], mask=copy_mask), mask=copy_mask)


def rope(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    """Return x (tokens, heads, head_dim) rotated by the angles of `cos` and `sin` (tokens, pairs)."""
    x = with_unit_stride(x)
    tokens, heads, head_dim = x.shape
    pair_count = cos.shape[1]
    sign = -1.0 if backward else 1.0
    y = new_like(x)
    grid = (ceil_div(tokens * heads, ROW_TILE), ceil_div(head_dim, 2 * PAIR_TILE))
    _rope[grid](
        x, x.stride(0), x.stride(1), y, cos.contiguous(), sin.contiguous(),
        tokens, heads, head_dim, pair_count, sign,
        ROWS=ROW_TILE, PAIRS=PAIR_TILE, PARTIAL=2 * pair_count < head_dim, num_warps=4,
    )  # fmt: skip
    return y
