"""RMSNorm over rows, y = w·x·r with r = 1/√(mean(x²) + ε) and w = offset + weight. The weight is frozen."""

import torch
from torch import Tensor

from lora_ops.kernels.matmul import upcast


def rms_norm_forward(x: Tensor, weight: Tensor, offset: float, eps: float, dtype: torch.dtype) -> Tensor:
    """Return y in `dtype`, which under autocast is narrower than x's."""
    x = upcast(x)
    return (x * _inverse_rms(x, eps)).mul_(_scale(weight, offset, x.dtype)).to(dtype)


def rms_norm_backward(dy: Tensor, x: Tensor, weight: Tensor, offset: float, eps: float, skip: Tensor | None) -> Tensor:
    """Return dx = r·(g - x·r²·mean(g·x)) with g = w·dy, plus `skip`, the gradient of a residual connection."""
    dtype, x = x.dtype, upcast(x)
    r = _inverse_rms(x, eps)
    g = dy * _scale(weight, offset, x.dtype)
    along_x = torch.linalg.vecdot(g, x).unsqueeze_(1).mul_(r * r / x.shape[1])
    dx = g.addcmul_(x, along_x, value=-1).mul_(r)
    return (dx if skip is None else dx.add_(skip)).to(dtype)


def _scale(weight: Tensor, offset: float, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) + offset if offset else weight.to(dtype)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    return length.square_().div_(x.shape[1]).add_(eps).rsqrt_()
