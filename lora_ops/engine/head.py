"""Scores the supervised tokens without ever holding their logits.

For a frozen head, d log p(target) / d hidden = W[target] - Σ p(v)·W[v]. That sum is built in the same sweep over the
vocabulary as the softmax, so the head costs two matmuls, and the backward pass is one multiplication.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from lora_ops.engine.blocks.interface import Compute, chunks
from lora_ops.engine.modules import is_plain_linear, without_autocast
from lora_ops.kernels.matmul import add_linear, linear, upcast
from lora_ops.kernels.reference.cross_entropy import SoftmaxState, cap_slope

MODULE_HEAD_TOKENS = 128
"""Tokens per chunk where the head must be called as a module, which yields the whole vocabulary at once."""


class Scores(NamedTuple):
    """A value for each scored token."""

    log_probs: Tensor
    is_top1: Tensor
    entropy: Tensor
    """Zero unless asked for."""
    mean_logits: Tensor | None = None


class Head(NamedTuple):
    module: nn.Module
    scale: float
    cap: float | None

    def score(self, hidden: Tensor, targets: Tensor, compute: Compute, entropy: bool) -> Scores:
        if is_plain_linear(self.module):
            hidden = hidden.to(self.module.weight.device, compute.dtype)  # type: ignore[arg-type]
            needs_grad = torch.is_grad_enabled() and hidden.requires_grad
            sweep = _Sweep(self.module, self.scale, self.cap, compute, entropy)
            targets = targets.to(hidden.device)
            return Scores(*_FrozenHeadNode.apply(hidden, targets, sweep, needs_grad))  # type: ignore[no-untyped-call]
        parts = [
            checkpoint(self._score_through_module, hidden[chunk], targets[chunk], use_reentrant=False)
            for chunk in chunks(len(hidden), MODULE_HEAD_TOKENS)
        ]
        return _joined(parts)

    def at_temperature(self, temperature: float) -> "Head":
        return self._replace(scale=self.scale / temperature, cap=self.cap and self.cap / temperature)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.transform(self.module(hidden))

    def transform(self, logits: Tensor) -> Tensor:
        logits = upcast(logits) if self.scale == 1 else upcast(logits) * self.scale
        return (logits / self.cap).tanh() * self.cap if self.cap else logits

    def _score_through_module(self, hidden: Tensor, targets: Tensor) -> Scores:
        log_probs = self.logits(hidden).log_softmax(dim=1)
        targets = targets.to(log_probs.device)
        is_top1 = log_probs.argmax(dim=1) == targets
        return Scores(log_probs.gather(1, targets[:, None]).squeeze(1), is_top1, entropy_of(log_probs))


def _joined(parts: list[Scores]) -> Scores:
    return Scores(*(torch.cat([part[field] for part in parts]) for field in range(3)))  # type: ignore[misc]


def entropy_of(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs.nan_to_num(neginf=0)).sum(dim=1)


class _Sweep(NamedTuple):
    head: Any
    scale: float
    cap: float | None
    compute: Compute
    entropy: bool

    def run(self, hidden: Tensor, targets: Tensor, grad_hidden: Tensor | None) -> Scores:
        """Score one chunk of tokens, and fill `grad_hidden` with d log p(target) / d hidden."""
        weight, bias, dtype = self.head.weight, self.head.bias, self.compute.dtype
        state = SoftmaxState.start(hidden, self.entropy)
        weighted_sum = None if grad_hidden is None else torch.zeros_like(hidden, dtype=state.sum_exp.dtype)
        size = self.compute.tiling.head_vocabulary
        for start in range(0, len(weight), size):
            weight_tile = weight[start : start + size].to(dtype)
            tile = linear(hidden, weight_tile, None if bias is None else bias[start : start + size].to(dtype))
            rescale = self.compute.kernels.softmax_tile(tile, targets - start, self.scale, self.cap, state)
            if weighted_sum is not None:
                add_linear(weighted_sum.mul_(rescale[:, None]), tile, weight_tile.T)
            del tile

        target_exp = (state.target_logit - state.max_logit).exp()
        total = target_exp + state.sum_exp
        if grad_hidden is not None and weighted_sum is not None:
            # sum_exp / total is 1 - p(target).
            target_weight = state.sum_exp * cap_slope(state.target_logit, self.cap) if self.cap else state.sum_exp
            weighted_sum.addcmul_(weight[targets], target_weight[:, None], value=-1)
            grad_hidden.copy_(weighted_sum.div_(total[:, None] / -self.scale))
        log_total = total.log()
        entropy = torch.zeros_like(total)
        if state.moment is not None:
            entropy = state.max_logit + log_total - (state.moment + target_exp * state.target_logit) / total
        return Scores(state.target_logit - state.max_logit - log_total, state.target_logit >= state.max_logit, entropy)


class _FrozenHeadNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, targets: Tensor, sweep: _Sweep, needs_grad: bool) -> tuple[Tensor, ...]:
        grad_hidden = torch.empty_like(hidden) if needs_grad else None
        with without_autocast(hidden.device):
            parts = [
                sweep.run(hidden[chunk], targets[chunk], None if grad_hidden is None else grad_hidden[chunk])
                for chunk in chunks(len(hidden), sweep.compute.tiling.head_tokens)
            ]
        log_probs, is_top1, entropy, _ = _joined(parts)
        ctx.save_for_backward(grad_hidden)
        ctx.mark_non_differentiable(is_top1, entropy)
        return log_probs, is_top1, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dlog_probs: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (grad_hidden,) = ctx.saved_tensors
        return torch.mul(grad_hidden, dlog_probs[:, None], out=torch.empty_like(grad_hidden)), None, None, None
