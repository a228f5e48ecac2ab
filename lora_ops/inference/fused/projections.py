"""Applies the projections of one input for generation, where each token may have another adapter.

With few tokens, the time goes to launching kernels and to reading the weights. So an adapter's matrices are packed once
for the fewest calls, and on a CPU one C kernel reads the frozen weights in place, in whichever dtype they are held.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ops.engine.blocks.interface import Batch, Compute
from lora_ops.engine.blocks.projection import Projection, ProjectionGroup
from lora_ops.inference.fused.step import AdapterSpan, as_step
from lora_ops.inference.runner import AdapterName
from lora_ops.kernels.cpu import projection as native
from lora_ops.kernels.matmul import linear
from lora_ops.memory.tiling import PACKED_RANK_MULTIPLE, round_up


class _PackedAdapter(NamedTuple):
    """Holds one adapter's matrices for a group of projections. Its scale is part of B."""

    a: Tensor
    """The As are stacked as (sum of the ranks, in)."""
    bs: Sequence[Tensor | None]
    """For the native kernel, this has each projection's B, (out, rank), or None if it has no adapter."""
    block_diagonal_b: Tensor | None
    """Elsewhere the Bs are one matrix, (sum of the outs, sum of the ranks), so that one launch applies them all."""


class Projector:
    """Computes x·Wᵀ + bias + s·(x·Aᵀ)·Bᵀ for several projections of x, side by side in one tensor."""

    def __init__(
        self, members: Mapping[AdapterName, Sequence[Projection]], widths: Sequence[int], compute: Compute
    ) -> None:
        """Take each adapter's projections, whose frozen weights are the same, and the number of outputs of each."""
        self.widths = list(widths)
        self._frozen = [member.frozen for member in next(iter(members.values()))]
        self._columns = [slice(start, stop) for start, stop in pairwise([0, *accumulate(widths)])]
        self._kernels = compute.kernels
        self._is_native = compute.kernels.name == "native"
        self._adapters = {name: self._pack(own, compute.dtype) for name, own in members.items()}

    @property
    def nbytes(self) -> int:
        """Return the size of the packed copies of the adapters."""
        adapters = [adapter for adapter in self._adapters.values() if adapter]
        tensors = [tensor for adapter in adapters for tensor in (adapter.a, *adapter.bs, adapter.block_diagonal_b)]
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def __call__(self, x: Tensor, spans: Sequence[AdapterSpan]) -> Tensor:
        """Project x, (tokens, in), to (tokens, sum of the outs)."""
        if self._is_native and len(x) <= native.MAX_ROWS[x.dtype]:
            return self._project_natively(x, spans)
        if len(spans) == 1:
            return self._project_by_blas(x, self._adapters[spans[0].adapter])
        y = self._project_by_blas(x, None)
        for name, tokens in spans:
            if adapter := self._adapters[name]:
                y[tokens] += self._lora_term(x[tokens], adapter)
        return y

    def _project_natively(self, x: Tensor, spans: Sequence[AdapterSpan]) -> Tensor:
        adapters = []
        for name, tokens in spans:
            adapter = self._adapters[name]
            adapters.append(
                native.AdaptedRows(tokens, adapter.a, adapter.bs) if adapter else native.AdaptedRows(tokens)
            )
        y = native.project(x, [native.readable(frozen.weight()) for frozen in self._frozen], adapters)
        for frozen, columns in zip(self._frozen, self._columns, strict=True):
            if frozen.bias is not None:
                y[:, columns].add_(frozen.bias)
        return y

    def _project_by_blas(self, x: Tensor, adapter: _PackedAdapter | None) -> Tensor:
        if adapter is None and len(self._frozen) == 1:
            return self._frozen[0].forward(x, self._kernels)
        y = self._lora_term(x, adapter) if adapter else x.new_zeros(len(x), sum(self.widths))
        for frozen, columns in zip(self._frozen, self._columns, strict=True):
            frozen.forward(x, self._kernels, add_to=y[:, columns])
        return y

    def _lora_term(self, x: Tensor, adapter: _PackedAdapter) -> Tensor:
        """Return s·(x·Aᵀ)·Bᵀ for all the projections, (tokens, sum of the outs)."""
        u = linear(x, adapter.a.to(x.dtype))
        if adapter.block_diagonal_b is not None:
            return F.linear(u, adapter.block_diagonal_b)
        y = u.new_empty(len(x), sum(self.widths))
        ranks = [0 if b is None else b.shape[1] for b in adapter.bs]
        for own_u, b, columns in zip(u.split(ranks, dim=1), adapter.bs, self._columns, strict=True):
            if b is None:
                y[:, columns] = 0
            else:
                y[:, columns].addmm_(own_u, b.to(x.dtype).T, beta=0)
        return y

    def _pack(self, members: Sequence[Projection], dtype: torch.dtype) -> _PackedAdapter | None:
        """Pack the members' adapters, or return None if none of them has one."""
        pairs = [_padded_a_and_scaled_b(member) for member in members]
        matrices_a = [pair[0] for pair in pairs if pair]
        if not matrices_a:
            return None
        a = torch.cat(matrices_a)
        if self._is_native:
            return _PackedAdapter(a.float(), [pair[1].float().contiguous() if pair else None for pair in pairs], None)
        blocks = [pair[1] if pair else a.new_empty(width, 0) for pair, width in zip(pairs, self.widths, strict=True)]
        return _PackedAdapter(a.to(dtype), (), torch.block_diag(*blocks).to(dtype))


def _padded_a_and_scaled_b(projection: Projection) -> tuple[Tensor, Tensor] | None:
    """Return A and s·B, with zeros up to a rank that both the native kernel and a GPU's tensor cores take whole."""
    lora = projection.lora
    if lora is None:
        return None
    a, b = lora.parameters
    padding = round_up(len(a), PACKED_RANK_MULTIPLE) - len(a)
    return F.pad(a, (0, 0, 0, padding)), F.pad(lora.scale * b, (0, padding))


@dataclass(frozen=True, kw_only=True)
class PackedProjection(Projection):
    """Stands in for a `Projection` within one of the engine's blocks."""

    projector: Projector

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, None]:
        return self.projector(x, as_step(batch).adapters), None


@dataclass(frozen=True)
class PackedGroup(ProjectionGroup):
    """Stands in for a `ProjectionGroup` within one of the engine's blocks."""

    projector: Projector

    def forward(self, x: Tensor, batch: Batch) -> tuple[list[Tensor], list[Tensor | None]]:
        y = self.projector(x, as_step(batch).adapters)
        return list(y.split_with_sizes(self.projector.widths, dim=1)), []
