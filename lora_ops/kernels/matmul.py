"""Runs matmuls with the vendor's BLAS. Only the native back end has a matmul of its own, in `cpu/linear.c`."""

import os
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ops.kernels.processor import PREFERS_ONEDNN
from lora_ops.kernels.torch_operators import onednn_linear

# By default oneDNN caches code and buffers for the last 1,024 shapes. Each batch brings new shapes, so that cache would
# grow to over 600 MiB in a long run.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "64")


class AddLinear(Protocol):
    """Has the signature and the meaning of `add_linear`."""

    def __call__(self, total: Tensor | None, x: Tensor, weight: Tensor, scale: float = 1.0) -> Tensor: ...


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return x·weightᵀ (rows, out), for x (rows, in) and weight (out, in), which may be a transposed view."""
    if _suits_onednn(x):
        return onednn_linear(x, weight)
    return F.linear(x, weight)


def add_linear(total: Tensor | None, x: Tensor, weight: Tensor, scale: float = 1.0) -> Tensor:
    """Add scale·x·weightᵀ to `total` (rows, out) in place and return it, or without `total` return the product.

    The weight may be held in another dtype than x, in whose dtype the product is computed. `total` may be float32
    whatever that is, and only then may it be a transposed view.
    """
    weight = in_dtype(weight, x.dtype)
    if total is None:
        product = linear(x, weight)
        return product if scale == 1 else product.mul_(scale)
    if _suits_onednn(x) or total.dtype != x.dtype:
        return total.add_(linear(x, weight), alpha=scale)
    return total.addmm_(x, weight.T, alpha=scale)


def _suits_onednn(x: Tensor) -> bool:
    return PREFERS_ONEDNN and x.is_cpu and x.dtype == torch.float32


def new_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Allocate a contiguous tensor of x's shape, by default in x's dtype. `new_empty` takes twice as long."""
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def in_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `x.to(dtype)`, without that call's microsecond where x already has the dtype."""
    return x if x.dtype == dtype else x.to(dtype)


def upcast(x: Tensor) -> Tensor:
    """Return `x` in float32, or unchanged if it is float32 or float64 already."""
    return x.to(accumulation_dtype(x.dtype))


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which to sum values of `dtype`: float32, or float64 for float64 values."""
    return torch.promote_types(dtype, torch.float32)
