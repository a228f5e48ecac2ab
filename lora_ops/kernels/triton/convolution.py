"""Computes a convolution over tokens in one pass. `reference/convolution.py` gives the formula and the shapes."""

import triton
import triton.language as tl
from torch import Tensor

from lora_ops.kernels.matmul import new_like
from lora_ops.kernels.triton.tiles import block_range, load_tile, tile_pointers, with_row_strides, with_unit_stride
from lora_ops.memory.tiling import ceil_div

TOKEN_TILE = 16
CHANNEL_TILE = 256


@triton.jit(do_not_specialize=["tokens", "has_bias"])
def _convolve(
    x: tl.tensor, x_stride: int, y: tl.tensor, y_stride: int, filters: tl.tensor, bias: tl.tensor,
    neighbours: tl.tensor, tokens: int, channels: int, has_bias: int,
    TAPS: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Write one (TOKENS, CHANNELS) tile of y. The taps read nearly the same rows, so x comes from memory only once."""
    rows = block_range(tl.program_id(0), TOKENS)
    columns = block_range(tl.program_id(1), CHANNELS)
    total = tl.zeros((TOKENS, CHANNELS), tl.float32)
    for tap in tl.static_range(TAPS):
        sources = tl.load(neighbours + tap * tokens + rows, mask=rows < tokens, other=-1)
        sources = tl.where(sources < 0, tokens, sources)  # A row past the end is loaded as zeros.
        weights = tl.load(filters + columns * TAPS + tap, mask=columns < channels, other=0.0).to(tl.float32)
        total += weights[None, :] * load_tile(x, x_stride, sources, columns, tokens, channels).to(tl.float32)
    # Without a bias, the width is zero, so this loads zeros.
    total += tl.load(bias + columns, mask=columns < channels * has_bias, other=0.0).to(tl.float32)[None, :]
    y_pointers, mask = tile_pointers(y, y_stride, rows, columns, tokens, channels)
    tl.store(y_pointers, total, mask=mask)


def convolve(x: Tensor, filters: Tensor, bias: Tensor | None, neighbours: Tensor) -> Tensor:
    """Return the sum of each token's neighbours, weighted by the filters, in the shape of x, (tokens, channels)."""
    tokens, channels = x.shape
    y = new_like(x)
    filters = filters.contiguous()
    bias_or_placeholder = filters if bias is None else bias.contiguous()
    _convolve[ceil_div(tokens, TOKEN_TILE), ceil_div(channels, CHANNEL_TILE)](
        *with_row_strides(with_unit_stride(x), y), filters, bias_or_placeholder, neighbours.contiguous(),
        tokens, channels, int(bias is not None), TAPS=filters.shape[1], TOKENS=TOKEN_TILE, CHANNELS=CHANNEL_TILE,
    )  # fmt: skip
    return y
