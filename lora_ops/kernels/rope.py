"""Rotary position embedding, in PyTorch. Its backward pass is the same rotation with the sines negated."""

import torch
from torch import Tensor

from lora_ops.kernels.products import widened


def rotate(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    """Rotate each pair (x[i], x[i + size/2]) of x (tokens, heads, size); cos and sin are (tokens, size/2)."""
    sign = -1 if backward else 1
    cos, sin = cos[:, None], sin[:, None]
    wide = widened(x)
    rotated = wide.new_empty(x.shape)
    first, second = wide.chunk(2, dim=2)
    new_first, new_second = rotated.chunk(2, dim=2)
    torch.mul(first, cos, out=new_first).addcmul_(second, sin, value=-sign)
    torch.mul(second, cos, out=new_second).addcmul_(first, sin, value=sign)
    return rotated.to(x.dtype)
