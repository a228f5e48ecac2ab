"""Computes both passes of a linear layer with a LoRA adapter, y = x·Wᵀ + bias + s·(drop(x)·Aᵀ)·Bᵀ.

x is (tokens, in) and y is (tokens, out). The frozen W is (out, in), A is (rank, in), B is (out, rank), and s is the
adapter's scale. The forward pass also returns u = drop(x)·Aᵀ, (tokens, rank), which the backward pass can reuse.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lora_ops.architectures.spec import Activation
from lora_ops.engine.blocks.interface import Batch, Compute
from lora_ops.engine.frozen import FrozenLinear
from lora_ops.engine.private_apis import add_each, copy_each, zero_each
from lora_ops.kernels.dropout import NO_DROPOUT, Dropout
from lora_ops.kernels.matmul import accumulation_dtype, in_dtype, new_like


class Lora:
    """Represents one adapter. During a pass it holds A and B in the compute dtype, and their gradients in float32.

    An adapter on a MoE's stacked experts is given their number, `experts`, and has an A and a B for each of them.
    """

    def __init__(self, a: Tensor, b: Tensor, scale: float, dropout: float, experts: int | None = None) -> None:
        self.parameters = [a, b]
        self.scale = scale * Dropout(dropout).gain
        self.dropout = dropout
        self._experts = experts
        self.matrices: list[Tensor] = []
        """During a pass, these are A and B in the compute dtype, as `unstack_experts` lays them out."""
        self.gradient_sums: list[Tensor] = []
        """During a backward pass, the kernels add dA and dB to these."""

    def dropout_for(self, batch: Batch) -> Dropout:
        """Return the dropout mask of the batch's current chunk of tokens."""
        if not self.dropout:
            return NO_DROPOUT
        return Dropout(self.dropout, batch.dropout_seeds[self]).from_row(batch.chunk.start)

    def gradients(self) -> list[Tensor | None]:
        """Return dA and dB in PEFT's layout, or None for both if they were added straight to `.grad`."""
        da, db = self.gradient_sums
        if da is self.parameters[0].grad:
            return [None, None]
        if self._experts is None:
            return [da, db]
        return [da.flatten(0, 1), db.permute(1, 2, 0).flatten(1)]

    def end_pass(self) -> None:
        """Free what was held for the pass."""
        self.matrices = []
        self.gradient_sums = []

    @staticmethod
    def begin_pass(adapters: Sequence["Lora"], compute: Compute, backward: bool) -> None:
        """Cast the adapters' matrices to the compute dtype, and for a backward pass set up their gradient sums.

        It takes all of a layer's adapters at once, so that a GPU gets one launch instead of one for each matrix.
        """
        copy_sources: list[Tensor] = []
        copy_targets: list[Tensor] = []
        new_sums: list[Tensor] = []
        for adapter in adapters:
            matrices = adapter.unstack_experts()
            adapter.matrices = []
            for matrix in matrices:
                if matrix.dtype == compute.dtype and matrix.is_contiguous():
                    adapter.matrices.append(matrix)
                else:
                    copy = new_like(matrix, compute.dtype)
                    adapter.matrices.append(copy)
                    copy_sources.append(matrix)
                    copy_targets.append(copy)
            if not backward:
                continue
            if compute.adds_to_grad and adapter._can_sum_in_grad():
                adapter.gradient_sums = [_grad_of(parameter) for parameter in adapter.parameters]
            else:
                adapter.gradient_sums = [new_like(matrix, accumulation_dtype(matrix.dtype)) for matrix in matrices]
                new_sums += adapter.gradient_sums
        if copy_targets:
            copy_each(copy_targets, copy_sources)
        if new_sums:
            zero_each(new_sums)

    def _can_sum_in_grad(self) -> bool:
        """Return whether `.grad` has the layout and the dtype that the kernels add to."""
        if self._experts is not None:
            return False
        return all(
            matrix.requires_grad and matrix.dtype == torch.float32 and matrix.is_contiguous()
            for matrix in self.parameters
        )

    def unstack_experts(self) -> list[Tensor]:
        """Return A and B, viewed as (experts, rank, in) and (experts, out, rank) if the adapter has experts.

        PEFT stores them as (experts·rank, in) and (out, rank·experts).
        """
        if self._experts is None:
            return self.parameters
        a, b = self.parameters
        return [a.unflatten(0, (self._experts, -1)), b.unflatten(1, (-1, self._experts)).permute(2, 0, 1)]


def _grad_of(parameter: Tensor) -> Tensor:
    """Return a parameter's `.grad`, which is first set to zeros if it has none."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


@dataclass(frozen=True)
class Projection:
    """Applies a frozen linear layer and its adapter, if it has one."""

    frozen: FrozenLinear
    lora: Lora | None

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Return y, and u if there is an adapter."""
        (y,), u = _forward_together([self], x, batch)
        return y, u

    def backward(self, dy: Tensor, x: Tensor, u: Tensor | None, batch: Batch) -> Tensor:
        """Add to the adapter's gradients, and return dx. If u is None, it is recomputed."""
        dx = _backward_together([self], [dy], x, u, batch, dx=None, needs_dx=True)
        assert dx is not None
        return dx

    def backward_gated(
        self, dy: Tensor, gate: Tensor, up: Tensor, activation: Activation, u: Tensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Run the backward pass for the input x = act(gate)·up, and return the gradients of gate and up.

        All of those are (tokens, in). If u is None, it is recomputed.
        """
        kernels = batch.compute.kernels
        dy = in_dtype(dy, gate.dtype)
        if not self.lora:
            return kernels.glu_backward(self.frozen.backward_input(dy, kernels), gate, up, activation)
        a, b = self.lora.matrices
        da, db = self.lora.gradient_sums
        scale = self.lora.scale
        dropout = self.lora.dropout_for(batch)
        if u is None:
            u, _ = kernels.lora_forward(kernels.glu_forward(gate, up, activation), a, [], scale, dropout)
        du = kernels.lora_backward_b([dy], u, [b], scale, [db])
        dh = self.frozen.backward_input(dy, kernels)
        return kernels.lora_glu_backward(du, gate, up, activation, a, dropout, da, dh)


@dataclass(frozen=True)
class ProjectionGroup:
    """Applies several projections to the same input, such as Q, K and V, in as few LoRA kernel calls as it can."""

    members: Sequence[Projection]

    def forward(self, x: Tensor, batch: Batch) -> tuple[list[Tensor], list[Tensor | None]]:
        """Return the y of each member, and the u of each kernel call."""
        ys: list[Tensor] = []
        us: list[Tensor | None] = []
        for call in self._kernel_calls:
            call_ys, u = _forward_together(self.members[call], x, batch)
            ys += call_ys
            us.append(u)
        return ys, us

    def backward(
        self, dys: Sequence[Tensor], x: Tensor, us: Sequence[Tensor | None], batch: Batch, needs_dx: bool
    ) -> Tensor | None:
        """Add to the adapters' gradients, and return the sum of the members' dx if it is needed."""
        dx = None
        for call, u in zip(self._kernel_calls, us, strict=True):
            dx = _backward_together(self.members[call], dys[call], x, u, batch, dx, needs_dx)
        return dx

    @cached_property
    def _kernel_calls(self) -> list[slice]:
        """Return the members of each LoRA kernel call.

        One call serves them all if they all have adapters of the same scale, and none has a dropout mask of its own.
        """
        adapters = [member.lora for member in self.members if member.lora]
        all_are_adapted = len(adapters) == len(self.members)
        has_one_scale = len({adapter.scale for adapter in adapters}) == 1
        has_dropout = any(adapter.dropout for adapter in adapters)
        if all_are_adapted and has_one_scale and not has_dropout:
            return [slice(None)]
        return [slice(index, index + 1) for index in range(len(self.members))]


def _forward_together(members: Sequence[Projection], x: Tensor, batch: Batch) -> tuple[list[Tensor], Tensor | None]:
    """Return each member's y, and the u of all of them, (tokens, sum of the ranks), from one LoRA kernel call."""
    kernels = batch.compute.kernels
    lora = members[0].lora
    if lora is None:
        return [member.frozen.forward(x, kernels) for member in members], None
    a, bs = _stack_adapters(members)
    u, lora_terms = kernels.lora_forward(x, a, bs, lora.scale, lora.dropout_for(batch))
    ys = [member.frozen.forward(x, kernels, add_to=term) for member, term in zip(members, lora_terms, strict=True)]
    return ys, u


def _backward_together(
    members: Sequence[Projection],
    dys: Sequence[Tensor],
    x: Tensor,
    u: Tensor | None,
    batch: Batch,
    dx: Tensor | None,
    needs_dx: bool,
) -> Tensor | None:
    """Add to the gradients of the members' adapters, and if `needs_dx`, return the input's gradient added to `dx`."""
    kernels = batch.compute.kernels
    dys = [in_dtype(dy, x.dtype) for dy in dys]
    lora = members[0].lora
    if lora is not None:
        a, bs = _stack_adapters(members)
        dropout = lora.dropout_for(batch)
        sums = [member.lora.gradient_sums for member in members if member.lora]
        das = [da for da, _ in sums]
        dbs = [db for _, db in sums]
        if u is None:
            u, _ = kernels.lora_forward(x, a, [], lora.scale, dropout)
        # The kernel writes one dA for the stacked A, which is then split among the members.
        is_stacked = len(members) > 1
        stacked_da = torch.zeros_like(a, dtype=das[0].dtype) if is_stacked else das[0]
        du = kernels.lora_backward_b(dys, u, bs, lora.scale, dbs)
        dx = kernels.lora_backward_a(du, x, a, dropout, stacked_da, dx, needs_dx)
        del du
        if is_stacked:
            add_each(das, stacked_da.split_with_sizes([da.shape[0] for da in das]))
    if needs_dx:
        for member, dy in zip(members, dys, strict=True):
            dx = member.frozen.backward_input(dy, kernels, add_to=dx)
    return dx


def _stack_adapters(members: Sequence[Projection]) -> tuple[Tensor, Sequence[Tensor]]:
    """Return the members' A as one matrix, (sum of the ranks, in), and each member's B."""
    pairs = [member.lora.matrices for member in members if member.lora]
    matrices_a = [a for a, _ in pairs]
    matrices_b = [b for _, b in pairs]
    stacked_a = matrices_a[0] if len(members) == 1 else torch.cat(matrices_a)
    return stacked_a, matrices_b
