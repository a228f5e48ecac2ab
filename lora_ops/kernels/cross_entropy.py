"""Cross-entropy over one tile of the vocabulary at a time, in PyTorch.

The softmax is built online: each row carries the largest logit seen so far, and its sums are rescaled when that grows.
The target is kept out of the sums, so that 1 - p(target) comes from adding small terms, not from a cancellation.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lora_ops.kernels.products import wide_type, widened


class SoftmaxState(NamedTuple):
    """Running figures for each row, over the logits z seen so far."""

    peak: Tensor
    """max z"""
    rest: Tensor
    """Σ exp(z - peak), without the target"""
    moment: Tensor | None
    """Σ z·exp(z - peak), without the target; kept only when the entropy is wanted"""
    target: Tensor
    """The target's logit, once its tile has passed"""

    @classmethod
    def start(cls, rows: Tensor, entropy: bool) -> "SoftmaxState":
        zeros = torch.zeros(4, len(rows), dtype=wide_type(rows.dtype), device=rows.device)
        return cls(zeros[0].fill_(-torch.inf), zeros[1], zeros[2] if entropy else None, zeros[3])


def absorb_logits(logits: Tensor, targets: Tensor, cap: float | None, state: SoftmaxState) -> Tensor:
    """Fold `logits` (rows, tile) into `state`, and return the factor that brings earlier sums to the new peak.

    `targets` count from the tile's first column, and may lie outside it. With a `cap`, z = cap·tanh(logits/cap).
    The backward pass comes with it: `logits` is overwritten by exp(z - peak)·dz/dlogits, with zero at the target.
    """
    z = widened(logits)
    if cap:
        z.div_(cap).tanh_().mul_(cap)
    slope = cap_slope(z, cap) if cap else None
    rows = ((targets >= 0) & (targets < z.shape[1])).nonzero().squeeze(1)
    state.target[rows] = z[rows, targets[rows]]

    peak = torch.maximum(state.peak, z.amax(dim=1))
    rescale = (state.peak - peak).exp_()
    state.peak.copy_(peak)
    weights = (z if state.moment is None else z.clone()).sub_(peak[:, None]).exp_()
    weights[rows, targets[rows]] = 0
    state.rest.mul_(rescale).add_(weights.sum(dim=1))
    if state.moment is not None:
        state.moment.mul_(rescale).add_(torch.linalg.vecdot(weights, z))
    logits.copy_(weights if slope is None else weights.mul_(slope))
    return rescale


def cap_slope(z: Tensor, cap: float) -> Tensor:
    """The derivative of cap·tanh(x/cap), from its value z."""
    return (z / cap).square_().neg_().add_(1)
