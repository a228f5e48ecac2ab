"""Scores the supervised tokens without ever holding their logits.

For a frozen head, d log p(target) / d hidden = W[target] - Σ p(v)·W[v]. That sum is built in the same sweep over the
vocabulary as the softmax, so the head costs two products, and the backward pass is one multiplication.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from lora_ops.backprop.description import Compute, chunks
from lora_ops.backprop.reading import is_plain_linear
from lora_ops.kernels.cross_entropy import SoftmaxState, cap_slope
from lora_ops.kernels.products import add_linear, linear, widened

MODULE_HEAD_TOKENS = 128
"""Tokens per chunk where the head must be called as a module, which yields the whole vocabulary at once."""


class Scores(NamedTuple):
    """A figure for each scored token. Only `log_probs` carries a gradient."""

    log_probs: Tensor
    is_top1: Tensor
    entropy: Tensor
    """Zero unless asked for."""


class Head(NamedTuple):
    module: nn.Module
    cap: float | None

    def score(self, hidden: Tensor, targets: Tensor, compute: Compute, entropy: bool) -> Scores:
        if is_plain_linear(self.module):
            hidden = hidden.to(self.module.weight.device, compute.dtype)  # type: ignore[arg-type]
            differentiate = torch.is_grad_enabled() and hidden.requires_grad
            sweep = _Sweep(self.module, self.cap, compute, entropy)
            targets = targets.to(hidden.device)
            return Scores(*_FrozenHeadNode.apply(hidden, targets, sweep, differentiate))  # type: ignore[no-untyped-call]
        parts = [
            checkpoint(self._score_through_module, hidden[chunk], targets[chunk], use_reentrant=False)
            for chunk in chunks(len(hidden), MODULE_HEAD_TOKENS)
        ]
        return Scores(*map(torch.cat, zip(*parts, strict=True)))

    def logits(self, hidden: Tensor) -> Tensor:
        logits = widened(self.module(hidden))
        return (logits / self.cap).tanh() * self.cap if self.cap else logits

    def _score_through_module(self, hidden: Tensor, targets: Tensor) -> Scores:
        log_probs = self.logits(hidden).log_softmax(dim=1)
        targets = targets.to(log_probs.device)
        with torch.no_grad():
            is_top1, entropy = log_probs.argmax(dim=1) == targets, torch.special.entr(log_probs.exp()).sum(dim=1)
        return Scores(log_probs.gather(1, targets[:, None]).squeeze(1), is_top1, entropy)


class _Sweep(NamedTuple):
    head: Any
    cap: float | None
    compute: Compute
    entropy: bool

    def run(self, hidden: Tensor, targets: Tensor, direction: Tensor | None) -> Scores:
        """Score one chunk of tokens, and fill `direction` with d log p(target) / d hidden."""
        weight, bias, dtype = self.head.weight, self.head.bias, self.compute.dtype
        state = SoftmaxState.start(hidden, self.entropy)
        others = None if direction is None else torch.zeros_like(hidden, dtype=state.rest.dtype)
        size = self.compute.tiling.head_vocabulary
        for start in range(0, len(weight), size):
            words = weight[start : start + size].to(dtype)
            tile = linear(hidden, words, None if bias is None else bias[start : start + size].to(dtype))
            rescale = self.compute.kernels.absorb_logits(tile, targets - start, self.cap, state)
            if others is not None:
                add_linear(others.mul_(rescale[:, None]), tile, words.T)
            del tile

        own = (state.target - state.peak).exp()
        total = own + state.rest
        if direction is not None and others is not None:
            pull = state.rest * cap_slope(state.target, self.cap) if self.cap else state.rest
            direction.copy_(others.addcmul_(weight[targets], pull[:, None], value=-1).div_(-total[:, None]))
        log_total = total.log()
        entropy = torch.zeros_like(total)
        if state.moment is not None:
            entropy = state.peak + log_total - (state.moment + own * state.target) / total
        return Scores(state.target - state.peak - log_total, state.target >= state.peak, entropy)


class _FrozenHeadNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, targets: Tensor, sweep: _Sweep, differentiate: bool) -> tuple[Tensor, ...]:
        direction = torch.empty_like(hidden) if differentiate else None
        with torch.autocast(hidden.device.type, enabled=False):
            parts = [
                sweep.run(hidden[chunk], targets[chunk], None if direction is None else direction[chunk])
                for chunk in chunks(len(hidden), sweep.compute.tiling.head_tokens)
            ]
        log_probs, is_top1, entropy = map(torch.cat, zip(*parts, strict=True))
        ctx.save_for_backward(direction)
        ctx.mark_non_differentiable(is_top1, entropy)
        return log_probs, is_top1, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dlog_probs: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (direction,) = ctx.saved_tensors
        return torch.mul(direction, dlog_probs[:, None], out=torch.empty_like(direction)), None, None, None
