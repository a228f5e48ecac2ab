"""The low-rank branch y += s·(drop(x)·Aᵀ)·Bᵀ and its gradients.

Shapes: x (tokens, in), A (rank, in), u = drop(x)·Aᵀ (tokens, rank), B (out, rank), y (tokens, out).
`drop` only zeroes elements; the caller folds dropout's gain into `scale`. dA and dB are float32 accumulators.
"""

from torch import Tensor

from lora_ops.kernels.dropout import Dropout


def lora_forward(x: Tensor, a: Tensor, b: Tensor, scale: float, dropout: Dropout, y: Tensor | None) -> Tensor:
    """Return u, and add s·u·Bᵀ to `y` if there is one."""
    u = (dropout.mask(x).mul_(x) if dropout else x) @ a.T
    if y is not None:
        y.addmm_(u, b.T, alpha=scale)
    return u


def lora_backward_b(dy: Tensor, u: Tensor, b: Tensor, scale: float, db: Tensor) -> Tensor:
    """Add s·dYᵀ·u to `db`, and return du = s·dY·B, for the same back end's `lora_backward_a`."""
    db.add_((u.T @ dy).T, alpha=scale)
    return (dy @ b).mul_(scale)


def lora_backward_a(du: Tensor, x: Tensor, a: Tensor, dropout: Dropout, da: Tensor, dx: Tensor | None) -> None:
    """Add duᵀ·drop(x) to `da`, and drop(du·A) to `dx` if there is one."""
    if dropout:
        mask = dropout.mask(x)
        if dx is not None:
            dx.addcmul_(du @ a, mask)
        x = mask.mul_(x)
    elif dx is not None:
        dx.addmm_(du, a)
    da.add_(du.T @ x)
