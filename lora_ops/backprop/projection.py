"""Forward and backward of one projection, y = x·Wᵀ + bias + s·(drop(x)·Aᵀ)·Bᵀ."""

from functools import cached_property

import torch
from torch import Tensor

from lora_ops.backprop.description import Adapter, Compute, Projection
from lora_ops.kernels.products import add_linear, linear, wide_type


class LowRankPass:
    """An adapter in the compute type, with the float32 sums of its gradients."""

    def __init__(self, adapter: Adapter, compute: Compute) -> None:
        self._kernels = compute.kernels
        self._a, self._b = adapter.a.to(compute.dtype), adapter.b.to(compute.dtype)
        self._dropout = adapter.dropout
        self._scale = adapter.scale * adapter.dropout.gain

    @cached_property
    def gradients(self) -> tuple[Tensor, Tensor]:
        da, db = (torch.zeros(m.shape, dtype=wide_type(m.dtype), device=m.device) for m in (self._a, self._b))
        return da, db

    def forward(self, x: Tensor, y: Tensor | None, first_row: int) -> Tensor:
        return self._kernels.lora_forward(x, self._a, self._b, self._scale, self._dropout.from_row(first_row), y)

    def backward(self, dy: Tensor, x: Tensor, u: Tensor | None, dx: Tensor | None, first_row: int) -> None:
        da, db = self.gradients
        if u is None:
            u = self.forward(x, None, first_row)
        du = self._kernels.lora_backward_b(dy, u, self._b, self._scale, db)
        self._kernels.lora_backward_a(du, x, self._a, self._dropout.from_row(first_row), da, dx)


class ProjectionPass:
    """A projection during one pass over a layer. `first_row` places a chunk of tokens in the dropout mask."""

    def __init__(self, projection: Projection, compute: Compute) -> None:
        self._weight = projection.weight
        self._dtype = compute.dtype
        self._bias = None if projection.bias is None else projection.bias.to(compute.dtype)
        self.low_rank = LowRankPass(projection.adapter, compute) if projection.adapter else None

    def forward(self, x: Tensor, first_row: int = 0) -> tuple[Tensor, Tensor | None]:
        """Return y, and the adapter's small intermediate u if there is an adapter."""
        y = linear(x, self._weight(self._dtype), self._bias)
        return y, self.low_rank.forward(x, y, first_row) if self.low_rank else None

    def backward(self, dy: Tensor, x: Tensor, u: Tensor | None, dx: Tensor | None = None, first_row: int = 0) -> Tensor:
        """Add to the adapter's gradients, and return dx added to the `dx` given. A missing u is recomputed."""
        dy = dy.to(self._dtype)
        dx = add_linear(dx, dy, self._weight(self._dtype).T)
        if self.low_rank:
            self.low_rank.backward(dy, x, u, dx, first_row)
        return dx

    def backward_to_adapter(self, dy: Tensor, x: Tensor, u: Tensor | None) -> None:
        """`backward` where nothing upstream is trained, which spares the large product."""
        if self.low_rank:
            self.low_rank.backward(dy, x, u, None, 0)
