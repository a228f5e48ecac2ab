"""Computes both passes of a mixture of experts (MoE).

Each token makes one *row* for each of its top k experts. The rows are sorted by expert once, and all the experts then
run in grouped matmuls, so the number of launches does not depend on the number of experts. The sorted rows are taken a
section at a time, which bounds the memory and still reads each expert's weights about once.

A token's routing weight w multiplies the expert's hidden state h, not its output: y = Σ Down(w·h) + w·bias. The
gradient of w is then ⟨dy·Down, h⟩ + ⟨dy, bias⟩, which needs no output of Down.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lora_ops.architectures.spec import MoeSpec
from lora_ops.engine.blocks.experts import ExpertProjection
from lora_ops.engine.blocks.interface import Batch, LazyInput, Norm
from lora_ops.engine.blocks.projection import Projection
from lora_ops.kernels.grouped import Section
from lora_ops.kernels.matmul import accumulation_dtype, in_dtype, new_like, upcast


class MoeSaved(NamedTuple):
    """Holds what is costly to recompute."""

    router_logits: Tensor
    """The logits are (tokens, experts)."""
    gate_up: list[Tensor]
    """This has the output of the experts' first projection for each section of the rows, (rows, 2·width)."""


class _Routing(NamedTuple):
    """Says which experts each token goes to, and with which weights."""

    probabilities: Tensor
    """The router's softmax is (tokens, experts). If the top k are normalized, it is zero outside them."""
    weights: Tensor
    """The routing weights are (tokens, experts), and zero outside the top k."""
    chosen: Tensor
    """The indices of each token's experts are (tokens, top_k)."""


@dataclass(frozen=True, kw_only=True)
class MoeBlock:
    """Runs one layer's router and experts on a chunk of tokens."""

    spec: MoeSpec
    router: Projection
    gate_up: ExpertProjection
    """This is the experts' fused gate and up projection."""
    down: ExpertProjection
    """This is their down projection, without its biases."""
    down_bias: Tensor | None
    """The biases of the down projections are (experts, hidden)."""
    router_norm: Norm | None
    expert_norm: Norm | None
    expert_scales: Tensor | None
    """These factors, (experts,), multiply the routing weights."""

    def forward(self, x: LazyInput, batch: Batch) -> tuple[Tensor, MoeSaved | None]:
        router_input, expert_input = self._norm_inputs(x(), batch)
        logits, _ = self.router.forward(router_input, batch)
        routing = self._route(logits)
        saved = MoeSaved(logits, []) if batch.saving else None
        kernels = batch.compute.kernels

        y = expert_input.new_zeros(expert_input.shape, dtype=accumulation_dtype(expert_input.dtype))
        for section in self._sections(routing, batch):
            gate_up, _ = self.gate_up.forward(expert_input[section.tokens], section, kernels)
            if saved:
                saved.gate_up.append(gate_up)
            h = kernels.glu_forward(*self._split_gate_up(gate_up), self.spec.activation)
            del gate_up
            h.mul_(routing.weights[section.tokens, section.experts, None])
            kernels.add_by_token(self.down.forward(h, section, kernels)[0], section, y)
            del h
        if self.down_bias is not None:
            y.addmm_(routing.weights, self.down_bias.to(y.dtype))
        return y.to(expert_input.dtype), saved

    def backward(self, dy: Tensor, x: LazyInput, saved: MoeSaved | None, batch: Batch, needs_dx: bool) -> Tensor:
        hidden = x()
        router_input, expert_input = self._norm_inputs(hidden, batch)
        if saved:
            routing = self._route(saved.router_logits)
        else:
            routing = self._route(self.router.forward(router_input, batch)[0])

        dexpert_input, dweights = self._experts_backward(dy, expert_input, routing, saved, batch)
        drouter_input = self.router.backward(self._route_backward(dweights, routing), router_input, None, batch)
        if self.router_norm and self.expert_norm:
            drouter_input = self.router_norm.backward(drouter_input, hidden, batch.compute)
            return self.expert_norm.backward(dexpert_input, hidden, batch.compute, skip=drouter_input)
        return drouter_input.add_(dexpert_input)

    def _experts_backward(
        self, dy: Tensor, expert_input: Tensor, routing: _Routing, saved: MoeSaved | None, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of the experts' input, (tokens, hidden), and of the weights, (tokens, experts)."""
        kernels = batch.compute.kernels
        activation = self.spec.activation
        dexpert_input = expert_input.new_zeros(expert_input.shape, dtype=routing.weights.dtype)
        dweights = torch.zeros_like(routing.weights)
        dy_as_input = in_dtype(dy, expert_input.dtype)
        for index, section in enumerate(self._sections(routing, batch)):
            weights = routing.weights[section.tokens, section.experts, None]
            if saved:
                gate_up = saved.gate_up[index]
                u = None
            else:
                gate_up, u = self.gate_up.forward(expert_input[section.tokens], section, kernels)
            h = kernels.glu_forward(*self._split_gate_up(gate_up), activation)
            weighted_h = torch.mul(h, weights, out=new_like(h))
            # This is the gradient of w·h, until it is multiplied by w below.
            dh = self.down.backward(dy_as_input[section.tokens], weighted_h, None, section, kernels)
            del weighted_h
            dweights[section.tokens, section.experts] = _dot_rows(dh, h)
            del h
            dgate_up = self._join_gate_up(
                *kernels.glu_backward(dh.mul_(weights), *self._split_gate_up(gate_up), activation)
            )
            del gate_up, dh
            dinputs = self.gate_up.backward(dgate_up, expert_input[section.tokens], u, section, kernels)
            del u, dgate_up
            kernels.add_by_token(dinputs, section, dexpert_input)
            del dinputs
        if self.down_bias is not None:
            dweights.addmm_(dy.to(dweights.dtype), self.down_bias.to(dweights.dtype).T)
        return dexpert_input, dweights

    def _sections(self, routing: _Routing, batch: Batch) -> list[Section]:
        return Section.sort(routing.chosen, self.spec.down.experts, batch.compute.tiling.expert_rows)

    def _norm_inputs(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the router's input and the experts' input, which some models normalize separately."""
        if self.router_norm and self.expert_norm:
            return self.router_norm.forward(x, batch.compute), self.expert_norm.forward(x, batch.compute)
        return x, x

    def _route(self, logits: Tensor) -> _Routing:
        """Choose each token's top k experts by the router's logits, (tokens, experts)."""
        logits = upcast(logits)
        top_logits, chosen = logits.topk(self.spec.top_k, dim=1)
        if self.spec.normalizes_top_k:
            logits = torch.full_like(logits, -torch.inf).scatter_(1, chosen, top_logits)
        probabilities = logits.softmax(dim=1)
        return _Routing(probabilities, self._scaled_top_k(probabilities, chosen), chosen)

    def _route_backward(self, dweights: Tensor, routing: _Routing) -> Tensor:
        """Return the gradient of the router's logits, p·dp - p·Σ(p·dp), where p is their softmax."""
        p_dp = self._scaled_top_k(dweights, routing.chosen).mul_(routing.probabilities)
        return p_dp.addcmul_(routing.probabilities, p_dp.sum(dim=1, keepdim=True), value=-1)

    def _scaled_top_k(self, values: Tensor, chosen: Tensor) -> Tensor:
        """Return the values, (tokens, experts), times the experts' scales, with zeros outside the chosen experts."""
        kept = torch.zeros_like(values).scatter_(1, chosen, values.gather(1, chosen))
        if self.expert_scales is not None:
            kept.mul_(self.expert_scales)
        return kept

    def _split_gate_up(self, gate_up: Tensor) -> tuple[Tensor, Tensor]:
        """Return views of gate and up, each (rows, width). Transposed experts interleave the two."""
        if self.spec.transposed:
            gate, up = gate_up.unflatten(1, (-1, 2)).unbind(2)
        else:
            gate, up = gate_up.chunk(2, dim=1)
        return gate, up

    def _join_gate_up(self, dgate: Tensor, dup: Tensor) -> Tensor:
        """Lay out the two gradients as the fused projection lays out gate and up, (rows, 2·width)."""
        return torch.stack([dgate, dup], dim=2 if self.spec.transposed else 1).flatten(1)


def _dot_rows(left: Tensor, right: Tensor) -> Tensor:
    """Return the dot product of each pair of rows, (rows,), in at least float32, since a float16 one may overflow."""
    return left.to(accumulation_dtype(left.dtype), copy=True).mul_(right).sum(dim=1)
