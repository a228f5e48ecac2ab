"""Computes a convolution over tokens in which each channel has a filter of its own.

The caller lists each token's neighbours, so one kernel serves both passes, over any packed sequences.
"""

from torch import Tensor

from lora_ops.kernels.matmul import accumulation_dtype, new_like
from lora_ops.memory.tiling import REFERENCE_CONVOLUTION_TOKENS


def convolve(x: Tensor, filters: Tensor, bias: Tensor | None, neighbours: Tensor) -> Tensor:
    """Return y[t] = bias + Σ filters[:, tap]·x[neighbours[tap, t]], in the shape of x, (tokens, channels).

    `filters` is (channels, taps) and `neighbours` is (taps, tokens). A token that has no such neighbour has -1 there.
    """
    y = new_like(x)
    taps = filters.T.to(accumulation_dtype(x.dtype)).contiguous()
    size = REFERENCE_CONVOLUTION_TOKENS if x.is_cpu else len(x)
    for y_part, neighbours_part in zip(y.split(size), neighbours.split(size, dim=1), strict=True):
        total = taps.new_zeros(y_part.shape)
        for tap, tokens in zip(taps, neighbours_part, strict=True):
            total.addcmul_(x[tokens].masked_fill_(tokens[:, None] < 0, 0), tap)
        if bias is not None:
            total.add_(bias)
        y_part.copy_(total)
        del total
    return y
