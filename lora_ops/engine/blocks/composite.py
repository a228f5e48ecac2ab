"""Blocks made of blocks: one between its norms, and several side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from lora_ops.engine.blocks.interface import Batch, Block, Input, Norm, Saved


class NormedSaved(NamedTuple):
    block: Saved
    before_post_norm: Tensor | None


@dataclass(frozen=True)
class NormedBlock:
    """post_norm(block(pre_norm(x))), where either norm may be absent."""

    pre_norm: Norm | None
    block: Block
    post_norm: Norm | None

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, NormedSaved]:
        y, saved = self.block.forward(self._input(x, batch), batch)
        if self.post_norm is None:
            return y, NormedSaved(saved, None)
        return self.post_norm.forward(y, batch.compute, x.dtype), NormedSaved(saved, y)

    def backward(
        self, dy: Tensor, x: Tensor, saved: NormedSaved | None, batch: Batch, needs_dx: bool, skip: Tensor | None
    ) -> Tensor | None:
        """Return dx + `skip`."""
        inner, y = saved or (None, None)
        if self.post_norm:
            if y is None:
                y, inner = self.block.forward(self._input(x, batch), replace(batch, saving=True))
            dy = self.post_norm.backward(dy, y, batch.compute)
            del y
        dx = self.block.backward(dy, self._input(x, batch), inner, batch, needs_dx)
        if dx is None or not needs_dx:
            return None
        if self.pre_norm:
            return self.pre_norm.backward(dx, x, batch.compute, skip)
        return dx.to(x.dtype) if skip is None else dx.to(x.dtype).add_(skip)

    def _input(self, x: Tensor, batch: Batch) -> Input:
        norm, compute = self.pre_norm, batch.compute
        return lambda: norm.forward(x, compute) if norm else x.to(compute.dtype)


@dataclass(frozen=True)
class ParallelBlock:
    """The sum of its branches."""

    branches: Sequence[NormedBlock]

    def forward(self, x: Input, batch: Batch) -> tuple[Tensor, Sequence[NormedSaved]]:
        n = x()
        ys, saved = zip(*(branch.forward(n, batch) for branch in self.branches), strict=True)
        return sum(ys[1:], ys[0]), saved

    def backward(
        self, dy: Tensor, x: Input, saved: Sequence[NormedSaved] | None, batch: Batch, needs_dx: bool
    ) -> Tensor | None:
        n, dx = x(), None
        for index, branch in enumerate(self.branches):
            dx = branch.backward(dy, n, saved[index] if saved else None, batch, needs_dx, skip=dx)
        return dx
