"""Rotary position embedding. Its backward pass is the same rotation with the sines negated."""

import torch
from torch import Tensor

from lora_ops.kernels.matmul import upcast


def rope(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    """Rotate each pair (x[i], x[i + n]) of x (tokens, heads, head_dim), where cos and sin are (tokens, n).

    The features past 2n pass through unchanged.
    """
    sign, pairs = -1 if backward else 1, cos.shape[1]
    cos, sin, widths = cos[:, None], sin[:, None], (pairs, pairs, x.shape[2] - 2 * pairs)
    first, second, unrotated = upcast(x).split(widths, dim=2)
    y: Tensor = first.new_empty(x.shape)
    new_first, new_second, new_unrotated = y.split(widths, dim=2)
    torch.mul(first, cos, out=new_first).addcmul_(second, sin, value=-sign)
    torch.mul(second, cos, out=new_second).addcmul_(first, sin, value=sign)
    new_unrotated.copy_(unrotated)
    return y.to(x.dtype)
