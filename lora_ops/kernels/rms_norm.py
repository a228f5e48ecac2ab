"""RMSNorm over rows, y = w·x·r with r = 1/√(mean(x²) + ε), in PyTorch. The weight is frozen."""

import torch
from torch import Tensor

from lora_ops.kernels.products import widened


def rms_norm_forward(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Return y in `dtype`, which under autocast is narrower than x's."""
    x = widened(x)
    return (x * _inverse_rms(x, eps)).mul_(weight).to(dtype)


def rms_norm_backward(dy: Tensor, x: Tensor, weight: Tensor, eps: float, skip: Tensor | None) -> Tensor:
    """Return dx = r·(g - x·r²·mean(g·x)) with g = w·dy, plus `skip`, the gradient of a residual connection."""
    dtype, x = x.dtype, widened(x)
    r = _inverse_rms(x, eps)
    g = dy * weight.to(x.dtype)
    along_x = torch.linalg.vecdot(g, x).unsqueeze_(1).mul_(r * r / x.shape[1])
    dx = g.addcmul_(x, along_x, value=-1).mul_(r)
    return (dx if skip is None else dx.add_(skip)).to(dtype)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    return length.square_().div_(x.shape[1]).add_(eps).rsqrt_()
