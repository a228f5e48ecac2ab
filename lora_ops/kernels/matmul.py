"""The large matmuls with frozen weights, which stay with the vendor's BLAS in every back end."""

import os

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ops.kernels.processor import PREFERS_ONEDNN

# oneDNN keeps code and buffers for the last 1,024 shapes, and each batch brings new ones: over 600 MiB in a long run.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "64")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x (rows, in) · weightᵀ (in, out) + bias. `weight` may be a transposed view."""
    if _suits_onednn(x):
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return y
    return F.linear(x, weight, bias)


def add_linear(total: Tensor | None, x: Tensor, weight: Tensor) -> Tensor:
    """total += x · weightᵀ, where no total yet means zero."""
    if total is None:
        return linear(x, weight)
    if _suits_onednn(x) or total.dtype != x.dtype:
        return total.add_(linear(x, weight))
    return total.addmm_(x, weight.T)


def _suits_onednn(x: Tensor) -> bool:
    return PREFERS_ONEDNN and x.is_cpu and x.dtype == torch.float32


def upcast(x: Tensor) -> Tensor:
    """`x` in at least float32. No copy if it is already."""
    return x.to(accumulation_dtype(x.dtype))


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
