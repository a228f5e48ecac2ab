"""Defines what a block must implement, and what it is given: the packed batch and the settings of the pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lora_ops.architectures.spec import RopeSpec
from lora_ops.kernels.interface import Kernels
from lora_ops.kernels.rows import Rows
from lora_ops.memory.tiling import Tiling

LazyInput = Callable[[], Tensor]
"""A block calls this to compute its input, (tokens, hidden), so that the input is not held between two uses."""
Saved = Any
"""A block saves what its backward pass needs as tensors, in any nesting of tuples and lists."""

PER_LAYER_INPUT = "per-layer input"
"""`Batch.shared` holds a layer's own embedding of each token under this name, in a model such as Gemma 4."""


@dataclass(frozen=True)
class Compute:
    """Says how a pass does its arithmetic: with which kernels, in which dtype and in tiles of which size."""

    kernels: Kernels
    dtype: torch.dtype
    """The matmuls run in this dtype. The residual stream keeps the model's own dtype, as it does under autocast."""
    tiling: Tiling
    adds_to_grad: bool = False
    """If true, the adapters' gradients may be added straight to `.grad`, which bypasses autograd.

    It must be false under another trainer, which may rely on gradient hooks, as DistributedDataParallel does.
    """


class RopeTables(NamedTuple):
    """Holds RoPE's cosines and sines, each (tokens, rotated features / 2), for the queries and for the keys."""

    q: tuple[Tensor, Tensor]
    k: tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Batch:
    """Describes the packed batch as one pass over one layer sees it."""

    compute: Compute
    rows: Rows
    """This says where each sequence lies among the packed tokens."""
    rope: Mapping[RopeSpec, RopeTables]
    dropout_seeds: Mapping[object, int] = field(default_factory=dict)
    """Each adapter with dropout has a seed here, from which every pass over the batch draws the same masks."""
    output_tokens: Tensor | None = None
    """These index the tokens whose output is used, or None means all. A block that mixes tokens returns only those."""
    chunk: slice = field(default_factory=lambda: slice(0, None))
    """A block that does not mix tokens is given only this slice of them."""
    saving: bool = False
    """This is true if the backward pass will use what `forward` saves."""
    shared: dict[str, Tensor] = field(default_factory=dict)
    """These tensors pass between layers beside the residual stream, such as keys that a later layer reuses."""
    shared_gradients: dict[str, Tensor] = field(default_factory=dict)
    """The backward pass puts the gradients of the `shared` tensors here, under the same names."""
    images: Sequence[slice] = ()
    """These stretches of the packed tokens each belong to one image."""

    def select_outputs(self, x: Tensor) -> Tensor:
        """Return the part of x, (tokens, width), that belongs to the output tokens."""
        if self.output_tokens is None:
            return x
        return x[self.output_tokens]

    def select_outputs_backward(self, gradient: Tensor) -> Tensor:
        """Spread a gradient, (output tokens, width), over all the tokens, with zeros for the others."""
        if self.output_tokens is None:
            return gradient
        token_count = self.rows.cu_seqlens[-1]
        zeros = gradient.new_zeros(token_count, gradient.shape[1])
        return zeros.index_copy_(0, self.output_tokens, gradient)


class Block(Protocol):
    """Maps hidden states to an update of the residual stream, and back, without autograd's help."""

    def forward(self, x: LazyInput, batch: Batch) -> tuple[Tensor, Saved]:
        """Return the output, (tokens, hidden), and what the backward pass can reuse."""

    def backward(self, dy: Tensor, x: LazyInput, saved: Saved | None, batch: Batch, needs_dx: bool) -> Tensor | None:
        """Add to the adapters' gradients, and return dx, (tokens, hidden), which may be None unless `needs_dx`.

        If `saved` is None, the block recomputes what it needs.
        """


@dataclass(frozen=True)
class Norm:
    """Applies a frozen RMSNorm to each run of `len(weight)` features, which may be a hidden state or one head."""

    weight: Tensor
    offset: float
    """The normalized features are multiplied by `offset + weight_scale · weight`."""
    eps: float
    weight_scale: float = 1.0

    def forward(self, x: Tensor, compute: Compute, dtype: torch.dtype | None = None) -> Tensor:
        """Return x normalized, in `dtype` or else in the compute dtype."""
        y = compute.kernels.rms_norm_forward(
            self._as_matrix(x), self._scaled_weight(), self.offset, self.eps, dtype or compute.dtype
        )
        return y.view_as(x) if x.ndim > 2 else y

    def backward(self, dy: Tensor, x: Tensor, compute: Compute, skip: Tensor | None = None) -> Tensor:
        """Return dx plus `skip`, which is the gradient that reaches x around the norm."""
        dx = compute.kernels.rms_norm_backward(
            self._as_matrix(dy), self._as_matrix(x), self._scaled_weight(), self.offset, self.eps, skip
        )
        return dx.view_as(x) if x.ndim > 2 else dx

    def _scaled_weight(self) -> Tensor:
        if self.weight_scale == 1:
            return self.weight
        return self.weight.float() * self.weight_scale

    def _as_matrix(self, x: Tensor) -> Tensor:
        return x.reshape(-1, self.weight.shape[0]) if x.ndim > 2 else x


def chunks(length: int, size: int) -> list[slice]:
    """Cut `range(length)` into consecutive slices of at most `size`."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]
