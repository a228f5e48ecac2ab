"""Computes LoRA's low-rank branch y = scale·(drop(x)·Aᵀ)·Bᵀ and its gradients.

    x  (tokens, in_features)     the projection's input
    A  (rank, in_features)       PEFT's lora_A
    u  (tokens, rank)            drop(x)·Aᵀ, which the backward pass needs
    B  (out_features, rank)      PEFT's lora_B
    y  (tokens, out_features)

`drop` only zeroes elements, so the caller includes dropout's gain in `scale`. dA and dB are float32 accumulators.

Adapters on the same input, such as those of Q, K and V, can go into one call, which reads x once. Their A matrices are
then stacked in `a`, and each B in `bs` takes the next columns of u.

The branch is written first and the frozen matmul then adds to it, which saves reading y back.

Each function's last arguments are the kernels that it is built from. A back end without LoRA kernels passes in its own.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lora_ops.architectures.spec import Activation
from lora_ops.kernels import matmul
from lora_ops.kernels.dropout import Dropout
from lora_ops.kernels.matmul import AddLinear
from lora_ops.kernels.reference import glu


def lora_forward(
    x: Tensor,
    a: Tensor,
    bs: Sequence[Tensor],
    scale: float,
    dropout: Dropout,
    add_linear: AddLinear = matmul.add_linear,
) -> tuple[Tensor, list[Tensor]]:
    """Return u, and the output y of each adapter. With an empty `bs`, only u is computed."""
    u = add_linear(None, dropout.mask(x).mul_(x) if dropout else x, a)
    if not bs:
        return u, []
    scaled_us = split_by_adapter(u * scale, bs)
    return u, [add_linear(None, scaled_u, b) for scaled_u, b in zip(scaled_us, bs, strict=True)]


def lora_backward_b(
    dys: Sequence[Tensor],
    u: Tensor,
    bs: Sequence[Tensor],
    scale: float,
    dbs: Sequence[Tensor],
    add_linear: AddLinear = matmul.add_linear,
) -> Tensor:
    """Add scale·dyᵀ·u to each adapter's dB, and return du = scale·dy·B for the same back end's `lora_backward_a`."""
    dus = []
    for dy, adapter_u, b, db in zip(dys, split_by_adapter(u, bs), bs, dbs, strict=True):
        add_linear(db.T, adapter_u.T, dy.T, scale)
        dus.append(add_linear(None, dy, b.T, scale))
    return dus[0] if len(dus) == 1 else torch.cat(dus, dim=1)


def lora_backward_a(
    du: Tensor,
    x: Tensor,
    a: Tensor,
    dropout: Dropout,
    da: Tensor,
    dx: Tensor | None,
    needs_dx: bool,
    add_linear: AddLinear = matmul.add_linear,
) -> Tensor | None:
    """Add duᵀ·drop(x) to `da`, and return `dx`.

    With `needs_dx`, the branch's gradient of x, drop(du·A), is added to `dx` in place, or becomes `dx` if that is None.
    """
    if not dropout:
        add_linear(da, du.T, x.T)
        return add_linear(dx, du, a.T) if needs_dx else dx
    mask = dropout.mask(x)
    if needs_dx:
        unmasked = add_linear(None, du, a.T)
        dx = unmasked.mul_(mask) if dx is None else dx.addcmul_(unmasked, mask)
        del unmasked
    add_linear(da, du.T, mask.mul_(x).T)
    return dx


def lora_glu_backward(
    du: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: Activation,
    a: Tensor,
    dropout: Dropout,
    da: Tensor,
    dh: Tensor,
    add_linear: AddLinear = matmul.add_linear,
    glu_forward: Callable[[Tensor, Tensor, Activation], Tensor] = glu.glu_forward,
    glu_backward: Callable[[Tensor, Tensor, Tensor, Activation], tuple[Tensor, Tensor]] = glu.glu_backward,
) -> tuple[Tensor, Tensor]:
    """Run `lora_backward_a` for an adapter whose input is h = act(gate)·up, and return the gradients of gate and up.

    `dh` holds the frozen matmul's gradient of h, and may be overwritten.
    """
    # h is not given a name, so that it is freed before the two gradients are allocated.
    lora_backward_a(du, glu_forward(gate, up, activation), a, dropout, da, dh, True, add_linear)
    return glu_backward(dh, gate, up, activation)


def split_by_adapter(u: Tensor, bs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the part of u that belongs to each B. The last axis of u has the ranks of all of them."""
    return [u] if len(bs) == 1 else u.split_with_sizes([b.shape[1] for b in bs], dim=-1)
