"""Scores the supervised tokens without ever holding their logits.

The head's matrix W is swept in tiles of the vocabulary, with an online softmax. For a frozen head,
d log p(target) / d hidden = W[target] - Σ p(v)·W[v]. That sum is built in the same sweep as the softmax, so the head
costs two matmuls, and the backward pass is one multiplication.
"""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from lora_ops.engine.blocks.interface import Compute, chunks
from lora_ops.engine.modules import is_plain_linear, without_autocast
from lora_ops.engine.weights.interface import HeadWeight, ResidentHeadWeight
from lora_ops.kernels.cpu.linear import reads_in_place
from lora_ops.kernels.matmul import upcast
from lora_ops.kernels.reference.cross_entropy import SoftmaxState, cap_slope
from lora_ops.kernels.rows import upload

MODULE_HEAD_TOKENS = 128
"""A head that must be called as a module gives whole rows of logits, so it gets only this many tokens at once."""


class Scores(NamedTuple):
    """Holds the head's results for the scored tokens. Each tensor is (tokens,)."""

    log_probs: Tensor
    is_top1: Tensor
    """This is true where the target is the most likely token."""
    entropy: Tensor
    """This may be zero unless it was asked for."""
    mean_logits: Tensor | None = None


class Head(NamedTuple):
    """Represents the language-model head, whose logits are cap·tanh(scale·module(hidden) / cap)."""

    module: nn.Module
    scale: float
    cap: float | None
    """This is None if the model does not softcap its logits."""
    streamed: HeadWeight | None = None
    """If the module holds only a placeholder, its matrix is read from here."""

    @property
    def as_linear(self) -> nn.Linear:
        """Return the module, for a caller that knows it to have a linear layer's weight and bias."""
        return cast(nn.Linear, self.module)

    def weight(self, tile_rows: int) -> HeadWeight:
        """Return the matrix of a head that is a plain linear module."""
        return self.streamed or ResidentHeadWeight(self.as_linear.weight, tile_rows)

    def score(self, hidden: Tensor, targets: Tensor, compute: Compute, entropy: bool) -> Scores:
        """Score the targets, (tokens,), which are on the host, given the final hidden states, (tokens, hidden)."""
        if is_plain_linear(self.module):
            hidden = hidden.to(self.as_linear.weight.device, compute.dtype)
            needs_grad = torch.is_grad_enabled() and hidden.requires_grad
            sweep = _VocabularySweep(self, compute, entropy)
            return Scores(*_FrozenHeadNode.apply(hidden, targets, sweep, needs_grad))  # type: ignore[no-untyped-call]
        # A head that is trained, adapted or hooked has to be called. Checkpointing keeps its logits from being saved.
        targets = upload(targets, hidden.device)
        parts = [
            checkpoint(self._score_through_module, hidden[chunk], targets[chunk], use_reentrant=False)
            for chunk in chunks(len(hidden), MODULE_HEAD_TOKENS)
        ]
        return _concatenate(parts)

    def at_temperature(self, temperature: float) -> "Head":
        """Return a head whose logits are this one's divided by the temperature."""
        cap = self.cap / temperature if self.cap else None
        return self._replace(scale=self.scale / temperature, cap=cap)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the whole logits, (tokens, vocabulary), in at least float32."""
        return self.scale_and_cap(self.module(hidden))

    def scale_and_cap(self, logits: Tensor) -> Tensor:
        """Turn the module's output into the model's logits, in at least float32."""
        logits = upcast(logits)
        if self.scale != 1:
            logits = logits * self.scale
        if self.cap:
            logits = (logits / self.cap).tanh() * self.cap
        return logits

    def _score_through_module(self, hidden: Tensor, targets: Tensor) -> Scores:
        log_probs = self.logits(hidden).log_softmax(dim=1)
        targets = targets.to(log_probs.device)
        is_top1 = log_probs.argmax(dim=1) == targets
        target_log_probs = log_probs.gather(1, targets[:, None]).squeeze(1)
        return Scores(target_log_probs, is_top1, entropy_of(log_probs))


def _concatenate(parts: list[Scores]) -> Scores:
    return Scores(
        log_probs=torch.cat([part.log_probs for part in parts]),
        is_top1=torch.cat([part.is_top1 for part in parts]),
        entropy=torch.cat([part.entropy for part in parts]),
    )


def entropy_of(log_probs: Tensor) -> Tensor:
    """Return the entropy of each token's distribution, (tokens,), from its log-probabilities, (tokens, vocabulary)."""
    return -(log_probs.exp() * log_probs.nan_to_num(neginf=0)).sum(dim=1)


def _chunk_of(tensor: Tensor | None, chunk: slice) -> Tensor | None:
    return None if tensor is None else tensor[chunk]


class _VocabularySweep(NamedTuple):
    """Goes once through the tiles of a frozen head's matrix, and shows each tile to every chunk of tokens."""

    head: Head
    compute: Compute
    with_entropy: bool

    def run(self, hidden: Tensor, targets: Tensor, grad_hidden: Tensor | None) -> Scores:
        """Score the tokens, and fill `grad_hidden`, (tokens, hidden), with d log p(target) / d hidden."""
        tiling = self.compute.tiling
        weight = self.head.weight(tiling.head_vocabulary)
        bias = self.head.as_linear.bias
        softmaxes = [
            _OnlineSoftmax(self, hidden[chunk], targets[chunk], _chunk_of(grad_hidden, chunk))
            for chunk in chunks(len(hidden), tiling.head_tokens)
        ]
        start = 0
        for stored_tile in weight.tiles():
            stop = start + len(stored_tile)
            weight_tile = self._for_matmul(stored_tile)
            bias_tile = None if bias is None else bias[start:stop].to(self.compute.dtype)
            for softmax in softmaxes:
                softmax.add_tile(weight_tile, bias_tile, start)
            start = stop
        return _concatenate([softmax.finish(weight) for softmax in softmaxes])

    def _for_matmul(self, stored_tile: Tensor) -> Tensor:
        """Convert a tile to the compute dtype once for all the chunks, unless the native matmul reads it as it is."""
        if self.compute.kernels.name == "native" and reads_in_place(self.compute.dtype, stored_tile.dtype):
            return stored_tile
        return stored_tile.to(self.compute.dtype)


class _OnlineSoftmax:
    """Accumulates the softmax of one chunk of tokens, and its Σ p(v)·W[v], one tile of the vocabulary at a time.

    Both sums leave the target out, and are relative to the largest logit so far.
    """

    def __init__(self, sweep: _VocabularySweep, hidden: Tensor, targets: Tensor, grad_hidden: Tensor | None) -> None:
        self._head = sweep.head
        self._kernels = sweep.compute.kernels
        self._hidden = hidden
        self._targets_on_host = targets
        self._targets = upload(targets, hidden.device)
        self._state = SoftmaxState.start(hidden, sweep.with_entropy)
        self._grad_hidden = grad_hidden
        self._weighted_sum = None if grad_hidden is None else torch.zeros_like(hidden, dtype=self._state.sum_exp.dtype)

    def add_tile(self, weight_tile: Tensor, bias_tile: Tensor | None, first_token: int) -> None:
        """Take in the rows of W, (tile, hidden), for the token ids from `first_token` on."""
        tile = self._kernels.add_linear(None, self._hidden, weight_tile)
        if bias_tile is not None:
            tile.add_(bias_tile)
        targets_in_tile = self._targets - first_token
        # The kernel overwrites the tile's logits with their weights in the sum.
        rescale = self._kernels.softmax_tile(tile, targets_in_tile, self._head.scale, self._head.cap, self._state)
        if self._weighted_sum is not None:
            self._weighted_sum.mul_(rescale[:, None])
            self._kernels.add_linear(self._weighted_sum, tile, weight_tile.T)

    def finish(self, weight: HeadWeight) -> Scores:
        """Return the scores once every tile has been added, and write the gradient if one was asked for."""
        state = self._state
        cap = self._head.cap
        target_exp = (state.target_logit - state.max_logit).exp()
        total = target_exp + state.sum_exp
        if self._grad_hidden is not None and self._weighted_sum is not None:
            # sum_exp / total is 1 - p(target).
            target_weight = state.sum_exp * cap_slope(state.target_logit, cap) if cap else state.sum_exp
            self._weighted_sum.addcmul_(weight.rows(self._targets_on_host), target_weight[:, None], value=-1)
            self._weighted_sum.div_(total[:, None] / -self._head.scale)
            self._grad_hidden.copy_(self._weighted_sum)
        log_total = total.log()
        entropy = torch.zeros_like(total)
        if state.moment is not None:
            entropy = state.max_logit + log_total - (state.moment + target_exp * state.target_logit) / total
        log_probs = state.target_logit - state.max_logit - log_total
        is_top1 = state.target_logit >= state.max_logit
        return Scores(log_probs, is_top1, entropy)


class _FrozenHeadNode(torch.autograd.Function):
    """Connects the sweep to autograd. The forward pass finds the gradient, and the backward pass only scales it."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, targets: Tensor, sweep: _VocabularySweep, needs_grad: bool
    ) -> tuple[Tensor, ...]:
        grad_hidden = torch.empty_like(hidden) if needs_grad else None
        # A streamed head is read once for all the tokens. Otherwise a sweep for each chunk holds fewer sums at once.
        tokens_per_sweep = len(hidden) if sweep.head.streamed else sweep.compute.tiling.head_tokens
        with without_autocast(hidden.device):
            parts = [
                sweep.run(hidden[chunk], targets[chunk], _chunk_of(grad_hidden, chunk))
                for chunk in chunks(len(hidden), tokens_per_sweep)
            ]
        scores = _concatenate(parts)
        ctx.save_for_backward(grad_hidden)
        ctx.mark_non_differentiable(scores.is_top1, scores.entropy)
        return scores.log_probs, scores.is_top1, scores.entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dlog_probs: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (grad_hidden,) = ctx.saved_tensors
        # `out` keeps the result in the dtype of the hidden states, although dlog_probs is float32.
        dhidden = torch.mul(grad_hidden, dlog_probs[:, None], out=torch.empty_like(grad_hidden))
        return dhidden, None, None, None
