"""Computes both passes of Gated DeltaNet, the linear attention of Qwen3.5, over the whole packed batch.

q, k, v   = silu(conv(QKV(x)))
β         = sigmoid(B(x))
log decay = -exp(A_log)·softplus(A(x) + dt_bias)
y         = Out(silu(Z(x))·norm(delta_rule(q, k, v, β, log decay)))
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ops.architectures.spec import Activation, DeltaNetSpec
from lora_ops.engine.blocks import segments
from lora_ops.engine.blocks.convolution import CausalConvolution
from lora_ops.engine.blocks.interface import Batch, LazyInput, Norm
from lora_ops.engine.blocks.projection import Projection, ProjectionGroup
from lora_ops.kernels.matmul import upcast
from lora_ops.kernels.reference.delta_rule import DeltaRuleInputs

SILU = Activation("silu")


class DeltaNetSaved(NamedTuple):
    """Holds what is costly to recompute."""

    projected: list[Tensor]
    """These are QKV(x), Z(x), B(x) and A(x), each (tokens, width)."""
    out: Tensor
    """This is the delta rule's output, (tokens, heads, value_dim)."""
    input_us: list[Tensor | None]
    output_u: Tensor | None


@dataclass(frozen=True, kw_only=True)
class DeltaNetBlock:
    """Runs one layer's linear attention."""

    spec: DeltaNetSpec
    inputs: ProjectionGroup
    convolution: CausalConvolution
    log_rates: Tensor
    """This is A_log, (heads,)."""
    decay_bias: Tensor
    """This is dt_bias, (heads,)."""
    norm: Norm
    output: Projection

    def forward(self, x: LazyInput, batch: Batch) -> tuple[Tensor, DeltaNetSaved]:
        projected, input_us = self.inputs.forward(x(), batch)
        qkv, gate, beta_logits, decay_logits = projected
        activated = F.silu(self.convolution.forward(qkv, batch), inplace=True)
        out = segments.forward(self.rule_inputs(activated, beta_logits, decay_logits), batch)
        del activated
        gated = batch.compute.kernels.glu_forward(*self._gate_and_normed(gate, out, batch), SILU)
        y, output_u = self.output.forward(gated, batch)
        return y, DeltaNetSaved(projected, out, input_us, output_u)

    def backward(
        self, dy: Tensor, x: LazyInput, saved: DeltaNetSaved | None, batch: Batch, needs_dx: bool
    ) -> Tensor | None:
        if saved is None:
            saved = self.forward(x, batch)[1]
        qkv, gate, beta_logits, decay_logits = saved.projected

        dgate, dnormed = self.output.backward_gated(
            dy, *self._gate_and_normed(gate, saved.out, batch), SILU, saved.output_u, batch
        )
        dgate = batch.select_outputs_backward(dgate)
        dout = self.norm.backward(batch.select_outputs_backward(dnormed).view_as(saved.out), saved.out, batch.compute)
        del dnormed

        convolved = self.convolution.forward(qkv, batch)
        inputs = self.rule_inputs(F.silu(convolved), beta_logits, decay_logits)
        dq, dk, dv, dbeta, dlog_decay = segments.backward(dout, inputs, batch)
        dbeta_logits = torch.ops.aten.sigmoid_backward(dbeta, inputs.beta)
        # The derivative of softplus is the sigmoid.
        ddecay_logits = dlog_decay * self._negative_rates() * self._biased(decay_logits).sigmoid_()
        del dout, inputs

        dconvolved = torch.cat([dq.flatten(1), dk.flatten(1), dv.flatten(1)], dim=1)
        del dq, dk, dv
        torch.ops.aten.silu_backward(dconvolved, convolved, grad_input=dconvolved)
        del convolved
        dqkv = self.convolution.backward(dconvolved, batch)
        del dconvolved
        return self.inputs.backward([dqkv, dgate, dbeta_logits, ddecay_logits], x(), saved.input_us, batch, needs_dx)

    def rule_inputs(self, activated: Tensor, beta_logits: Tensor, decay_logits: Tensor) -> DeltaRuleInputs:
        """Turn the activated convolution and two projections, each (..., width), into the delta rule's inputs."""
        spec = self.spec
        q, k, v = activated.split_with_sizes([spec.key_width, spec.key_width, spec.value_width], dim=-1)
        return DeltaRuleInputs(
            q=q.unflatten(-1, (spec.key_heads, spec.key_dim)),
            k=k.unflatten(-1, (spec.key_heads, spec.key_dim)),
            v=v.unflatten(-1, (spec.heads, spec.value_dim)),
            beta=upcast(beta_logits).sigmoid(),
            log_decay=self._negative_rates() * F.softplus(self._biased(decay_logits)),
        )

    def _negative_rates(self) -> Tensor:
        return upcast(self.log_rates).exp().neg_()

    def _biased(self, decay_logits: Tensor) -> Tensor:
        return upcast(decay_logits) + self.decay_bias

    def _gate_and_normed(self, gate: Tensor, out: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the two factors of the output projection's input, each (output tokens, heads·value_dim)."""
        return batch.select_outputs(gate), self.norm.forward(batch.select_outputs(out), batch.compute).flatten(1)
