"""Forward and backward of one projection, y = x·Wᵀ + bias + s·(drop(x)·Aᵀ)·Bᵀ."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lora_ops.engine.blocks.interface import Batch, Compute
from lora_ops.engine.frozen import FrozenLinear
from lora_ops.kernels.dropout import Dropout
from lora_ops.kernels.matmul import accumulation_dtype


class Lora:
    """One adapter. For the length of a pass it holds A and B in the compute dtype, and their gradients in float32."""

    def __init__(self, a: Tensor, b: Tensor, scale: float, dropout: Dropout, experts: int | None = None) -> None:
        self.parameters = [a, b]
        self.scale = scale * dropout.gain
        self.dropout = dropout
        self._experts = experts
        self._cast: list[Tensor] = []
        self._sums: list[Tensor] = []

    @property
    def rank(self) -> int:
        return len(self.parameters[0]) // (self._experts or 1)

    def matrices(self, expert: int | None) -> Sequence[Tensor]:
        return self._cast if expert is None else [matrix[expert] for matrix in self._cast]

    def gradient_sums(self, expert: int | None) -> Sequence[Tensor]:
        return self._sums if expert is None else [matrix[expert] for matrix in self._sums]

    def gradients(self) -> list[Tensor | None]:
        da, db = self._sums
        if da is self.parameters[0].grad:
            return [None, None]
        return [da, db] if self._experts is None else [da.flatten(0, 1), db.permute(1, 2, 0).flatten(1)]

    def end_pass(self) -> None:
        self._cast, self._sums = [], []

    @staticmethod
    def begin_pass(adapters: Sequence["Lora"], compute: Compute, backward: bool) -> None:
        """For all of a layer's adapters at once, so that a GPU gets one launch instead of one for each matrix."""
        copies: list[tuple[Tensor, Tensor]] = []
        zeros: list[Tensor] = []
        for adapter in adapters:
            own = adapter._by_expert()
            adapter._cast = [
                m if m.dtype == compute.dtype and m.is_contiguous() else m.new_empty(m.shape, dtype=compute.dtype)
                for m in own
            ]
            copies += [(cast, matrix) for cast, matrix in zip(adapter._cast, own, strict=True) if cast is not matrix]
            if backward and not (compute.adds_to_grad and adapter._sum_in_grad()):
                adapter._sums = [
                    matrix.new_empty(matrix.shape, dtype=accumulation_dtype(matrix.dtype)) for matrix in own
                ]
                zeros += adapter._sums
        if copies:
            torch._foreach_copy_([cast for cast, _ in copies], [matrix for _, matrix in copies])
        if zeros:
            torch._foreach_zero_(zeros)

    def _sum_in_grad(self) -> bool:
        suits = (m.requires_grad and m.dtype == torch.float32 and m.is_contiguous() for m in self.parameters)
        if self._experts is not None or not all(suits):
            return False
        for matrix in self.parameters:
            matrix.grad = torch.zeros_like(matrix) if matrix.grad is None else matrix.grad
            self._sums.append(matrix.grad)
        return True

    def _by_expert(self) -> list[Tensor]:
        """PEFT stores A as (experts·rank, in) and B as (out, rank·experts)."""
        if self._experts is None:
            return self.parameters
        a, b = self.parameters
        return [a.unflatten(0, (self._experts, -1)), b.unflatten(1, (-1, self._experts)).permute(2, 0, 1)]


@dataclass(frozen=True)
class Projection:
    frozen: FrozenLinear
    lora: Lora | None
    expert: int | None = None

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Return y, and u = drop(x)·Aᵀ if there is an adapter."""
        y = self.frozen.forward(x)
        return y, self._lora_forward(self.lora, x, y, batch) if self.lora else None

    def backward(
        self, dy: Tensor, x: Tensor, u: Tensor | None, batch: Batch, dx: Tensor | None = None, needs_dx: bool = True
    ) -> Tensor | None:
        """Add to the adapter's gradients, and return the input's, added to `dx`. A missing u is recomputed."""
        kernels, lora, dy = batch.compute.kernels, self.lora, dy.to(x.dtype)
        dx = self.frozen.backward_input(dy, dx) if needs_dx else None
        if lora:
            (a, b), (da, db) = lora.matrices(self.expert), lora.gradient_sums(self.expert)
            u = self._lora_forward(lora, x, None, batch) if u is None else u
            du = kernels.lora_backward_b(dy, u, b, lora.scale, db)
            kernels.lora_backward_a(du, x, a, lora.dropout.from_row(batch.chunk.start), da, dx)
        return dx

    def backward_input(self, dy: Tensor, x: Tensor, u: Tensor | None, batch: Batch) -> Tensor:
        dx = self.backward(dy, x, u, batch)
        assert dx is not None
        return dx

    def _lora_forward(self, lora: Lora, x: Tensor, y: Tensor | None, batch: Batch) -> Tensor:
        a, b = lora.matrices(self.expert)
        return batch.compute.kernels.lora_forward(x, a, b, lora.scale, lora.dropout.from_row(batch.chunk.start), y)


@dataclass(frozen=True)
class ProjectionGroup:
    """Projections of the same input, such as Q, K and V."""

    members: Sequence[Projection]

    def forward(self, x: Tensor, batch: Batch) -> tuple[list[Tensor], list[Tensor | None]]:
        ys, us = zip(*(member.forward(x, batch) for member in self.members), strict=True)
        return list(ys), list(us)

    def backward(
        self, dys: Sequence[Tensor], x: Tensor, us: Sequence[Tensor | None], batch: Batch, needs_dx: bool
    ) -> Tensor | None:
        dx = None
        for member, dy, u in zip(self.members, dys, us, strict=True):
            dx = member.backward(dy, x, u, batch, dx, needs_dx)
        return dx
