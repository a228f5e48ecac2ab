"""The low-rank branch y = s·(drop(x)·Aᵀ)·Bᵀ and its gradients.

Shapes: x (tokens, in), A (rank, in), u = drop(x)·Aᵀ (tokens, rank), B (out, rank), y (tokens, out).
`drop` only zeroes elements; the caller folds dropout's gain into `scale`. dA and dB are float32 accumulators.

Adapters on one input, such as Q's, K's and V's, can make one call, which reads x once: A is theirs stacked, and each B
takes the next columns of u. The branch is written first and the frozen matmul adds to it, which saves reading y back.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lora_ops.architectures.spec import Activation
from lora_ops.kernels.dropout import Dropout
from lora_ops.kernels.reference import glu


def lora_forward(
    x: Tensor, a: Tensor, bs: Sequence[Tensor], scale: float, dropout: Dropout
) -> tuple[Tensor, list[Tensor]]:
    """Return u, and y for each B."""
    u = (dropout.mask(x).mul_(x) if dropout else x) @ a.T
    return u, [part @ b.T for part, b in zip(_by_adapter(u * scale, bs), bs, strict=True)] if bs else []


def lora_backward_b(
    dys: Sequence[Tensor], u: Tensor, bs: Sequence[Tensor], scale: float, dbs: Sequence[Tensor]
) -> Tensor:
    """Add s·dYᵀ·u to each dB, and return du = s·dY·B, for the same back end's `lora_backward_a`."""
    for dy, part, db in zip(dys, _by_adapter(u, bs), dbs, strict=True):
        db.add_((part.T @ dy).T, alpha=scale)
    return torch.cat([dy @ b for dy, b in zip(dys, bs, strict=True)], dim=1).mul_(scale)


def lora_backward_a(
    du: Tensor, x: Tensor, a: Tensor, dropout: Dropout, da: Tensor, dx: Tensor | None, needs_dx: bool
) -> Tensor | None:
    """Add duᵀ·drop(x) to `da`. If it is needed, return drop(du·A), added to `dx` if there is one."""
    mask = dropout.mask(x) if dropout else None
    if needs_dx and dx is None:
        dx = du @ a if mask is None else (du @ a).mul_(mask)
    elif needs_dx and dx is not None:
        dx = dx.addmm_(du, a) if mask is None else dx.addcmul_(du @ a, mask)
    da.add_(du.T @ (x if mask is None else mask.mul_(x)))
    return dx


def lora_glu_backward(
    du: Tensor, gate: Tensor, up: Tensor, activation: Activation, a: Tensor, dropout: Dropout, da: Tensor, dh: Tensor,
    glu_forward: Callable[[Tensor, Tensor, Activation], Tensor] = glu.glu_forward,
    glu_backward: Callable[[Tensor, Tensor, Tensor, Activation], tuple[Tensor, Tensor]] = glu.glu_backward,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`lora_backward_a` where x is h = act(gate)·up, and on to the gradients of gate and up. May overwrite `dh`."""
    lora_backward_a(du, glu_forward(gate, up, activation), a, dropout, da, dh, True)
    return glu_backward(dh, gate, up, activation)


def _by_adapter(u: Tensor, bs: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch.split(u, [b.shape[1] for b in bs], dim=1)
