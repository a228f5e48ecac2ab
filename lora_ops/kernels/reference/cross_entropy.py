"""Cross-entropy over one tile of the vocabulary at a time.

The softmax is built online: each row carries the largest logit seen so far, and its sums are rescaled when that grows.
The target is kept out of the sums, so that 1 - p(target) comes from adding small terms, not from a cancellation.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lora_ops.kernels.matmul import accumulation_dtype, upcast


class SoftmaxState(NamedTuple):
    """Running figures for each row, over the logits z seen so far."""

    max_logit: Tensor
    """max z"""
    sum_exp: Tensor
    """Σ exp(z - max_logit), without the target"""
    moment: Tensor | None
    """Σ z·exp(z - max_logit), without the target; kept only when the entropy is wanted"""
    target_logit: Tensor
    """The target's logit, once its tile has passed"""

    @classmethod
    def start(cls, rows: Tensor, entropy: bool) -> "SoftmaxState":
        zeros = torch.zeros(4, len(rows), dtype=accumulation_dtype(rows.dtype), device=rows.device)
        return cls(zeros[0].fill_(-torch.inf), zeros[1], zeros[2] if entropy else None, zeros[3])


def softmax_tile(logits: Tensor, targets: Tensor, scale: float, cap: float | None, state: SoftmaxState) -> Tensor:
    """Fold `logits` (rows, tile) into `state`, and return the factor that brings earlier sums to the new maximum.

    `targets` count from the tile's first column, and may lie outside it. z = scale·logits, or with a
    `cap`, cap·tanh(scale·logits/cap). The backward pass comes with it: `logits` is overwritten by
    exp(z - max_logit) times the cap's slope, with zero at the target.
    """
    z = upcast(logits)
    if scale != 1:
        z.mul_(scale)
    if cap:
        z.div_(cap).tanh_().mul_(cap)
    slope = cap_slope(z, cap) if cap else None
    rows = ((targets >= 0) & (targets < z.shape[1])).nonzero().squeeze(1)
    state.target_logit[rows] = z[rows, targets[rows]]

    max_logit = torch.maximum(state.max_logit, z.amax(dim=1))
    rescale = (state.max_logit - max_logit).exp_()
    state.max_logit.copy_(max_logit)
    weights = (z if state.moment is None else z.clone()).sub_(max_logit[:, None]).exp_()
    weights[rows, targets[rows]] = 0
    state.sum_exp.mul_(rescale).add_(weights.sum(dim=1))
    if state.moment is not None:
        state.moment.mul_(rescale).add_(torch.linalg.vecdot(weights, z))
    logits.copy_(weights if slope is None else weights.mul_(slope))
    return rescale


def cap_slope(z: Tensor, cap: float) -> Tensor:
    """The derivative of cap·tanh(x/cap), from its value z."""
    return (z / cap).square_().neg_().add_(1)
