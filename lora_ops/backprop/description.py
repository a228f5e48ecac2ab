"""A decoder as plain data: all that the hand-derived passes know about a model."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from lora_ops.kernels.attention import Rows
from lora_ops.kernels.dropout import Dropout
from lora_ops.kernels.interface import Kernels
from lora_ops.memory.tiling import Tiling

FrozenWeight = Callable[[torch.dtype], Tensor]
"""Gives the dense (out, in) matrix. Called at each product and never saved, so the weight may have any form."""


class Unsupported(Exception):
    """The model or the call needs a more general path; the message says why."""


@dataclass(frozen=True)
class Adapter:
    a: Tensor
    b: Tensor
    scale: float
    dropout: Dropout


@dataclass(frozen=True)
class Projection:
    weight: FrozenWeight
    bias: Tensor | None
    adapter: Adapter | None


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float


@dataclass(frozen=True, kw_only=True)
class Layer:
    projections: dict[str, Projection]
    """q, k, v, o, gate, up and down."""
    attention_norm: Norm
    mlp_norm: Norm
    q_norm: Norm | None
    k_norm: Norm | None
    head_size: int
    window: int | None
    gathered: Callable[[], AbstractContextManager[object]]
    """Within this, the frozen weights are whole on this device, even if they are sharded."""

    @property
    def adapters(self) -> list[Adapter]:
        return [projection.adapter for projection in self.projections.values() if projection.adapter]


@dataclass(frozen=True)
class Decoder:
    layers: list[Layer]
    final_norm: Norm

    @property
    def drops_out(self) -> bool:
        return any(adapter.dropout for layer in self.layers for adapter in layer.adapters)


@dataclass(frozen=True)
class Compute:
    """How a pass does its arithmetic."""

    kernels: Kernels
    dtype: torch.dtype
    """The type of the products. The residual stream keeps the model's own type, as it does under autocast."""
    tiling: Tiling

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return self.kernels.rms_norm_forward(x, norm.weight, norm.eps, self.dtype)

    def normalize_backward(self, dy: Tensor, x: Tensor, norm: Norm, skip: Tensor | None = None) -> Tensor:
        return self.kernels.rms_norm_backward(dy, x, norm.weight, norm.eps, skip)


@dataclass(frozen=True)
class Positions:
    """Where each packed token stands."""

    rows: Rows
    cos: Tensor
    sin: Tensor


def chunks(length: int, most: int) -> list[slice]:
    """Cut a range into equal pieces of at most `most`, so that no short last piece wastes a product."""
    count = -(-length // most)
    return [slice(length * index // count, length * (index + 1) // count) for index in range(count)]
