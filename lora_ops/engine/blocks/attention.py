"""Self-attention: O(attention(rope(norm(Q(x))), rope(norm(K(x))), V(x))), with the variations of `AttentionSpec`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lora_ops.architectures.spec import AttentionSpec
from lora_ops.engine.blocks.interface import Batch, Input, Norm
from lora_ops.engine.blocks.projection import Projection, ProjectionGroup
from lora_ops.kernels.rows import AttentionOptions


class AttentionSaved(NamedTuple):
    """What is costly to recompute. Q and K are saved as projected, because QK-norm and RoPE are cheap."""

    projected: list[Tensor]
    out: Tensor
    lse: Tensor
    input_us: list[Tensor | None]
    output_u: Tensor | None


def shared_kv_names(name: str | None) -> tuple[str, ...]:
    return (f"{name} keys", f"{name} values") if name else ()


@dataclass(frozen=True)
class AttentionBlock:
    spec: AttentionSpec
    inputs: ProjectionGroup
    output: Projection
    norms: tuple[Norm | None, ...]
    """For Q, K and V."""
    options: AttentionOptions

    def forward(self, x: Input, batch: Batch) -> tuple[Tensor, AttentionSaved]:
        projected, input_us = self.inputs.forward(x(), batch)
        heads, gate = self._split(projected)
        q, k, v = self._norm_and_rope(heads, batch)
        batch.shared.update(zip(shared_kv_names(self.spec.shares_kv), (k, v), strict=False))
        out, lse = batch.compute.kernels.attention_forward(q, k, v, batch.rows, self.options)
        del q, k, v
        y, output_u = self.output.forward(self._gated(out, gate, batch), batch)
        return y, AttentionSaved(projected, out, lse, input_us, output_u)

    def backward(
        self, dy: Tensor, x: Input, saved: AttentionSaved | None, batch: Batch, needs_dx: bool
    ) -> Tensor | None:
        projected, out, lse, input_us, output_u = saved or self.forward(x, batch)[1]
        heads, gate = self._split(projected)
        dout = self.output.backward_input(dy, self._gated(out, gate, batch), output_u, batch)
        dout, dgate = batch.for_all_tokens(dout).view(out.shape), None
        if gate is not None:
            sigmoid = gate.sigmoid()
            dgate = torch.ops.aten.sigmoid_backward(dout * out, sigmoid)
            dout.mul_(sigmoid)
            del sigmoid
        q, k, v = self._norm_and_rope(heads, batch)
        gradients = list(batch.compute.kernels.attention_backward(dout, q, k, v, out, lse, batch.rows, self.options))
        del dout, q, k, v

        for index, name in enumerate(shared_kv_names(self.spec.shares_kv), start=1):
            gradients[index] += batch.shared_gradients[name]
        batch.shared_gradients.update(zip(shared_kv_names(self.spec.reuses_kv), gradients[1:], strict=False))
        for index, part in enumerate(heads):
            gradients[index] = self._rope(gradients[index], index, batch, backward=True)
            if norm := self.norms[index]:
                gradients[index] = norm.backward(gradients[index], part, batch.compute)
        gradients = self._join(gradients[: len(heads)], dgate)
        return self.inputs.backward(gradients, x(), input_us, batch, needs_dx)

    def _split(self, projected: list[Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """Q, K and V as (tokens, heads, head_dim), or Q alone if K and V are reused; and the output gate."""
        spec, gate = self.spec, None
        if len(projected) == 1 and not spec.reuses_kv:
            projected = list(projected[0].split([spec.q_width, spec.kv_width, spec.kv_width], dim=1))
        heads = [each.unflatten(1, (-1, spec.head_dim)) for each in projected]
        if spec.has_output_gate:
            heads[0], gate = heads[0].unflatten(1, (-1, 2)).unbind(2)
        return [*heads, heads[1]] if len(heads) == 2 else heads, gate

    def _join(self, gradients: list[Tensor], dgate: Tensor | None) -> list[Tensor]:
        """The gradient of `_split`."""
        if dgate is not None:
            gradients[0] = torch.stack([gradients[0], dgate], dim=2)
        flat = [each.flatten(1) for each in gradients]
        if len(self.inputs.members) == len(flat):
            return flat
        return [flat[0], flat[1] + flat[2]] if len(self.inputs.members) == 2 else [torch.cat(flat, dim=1)]

    def _norm_and_rope(self, heads: list[Tensor], batch: Batch) -> list[Tensor]:
        normed = (norm.forward(x, batch.compute) if norm else x for x, norm in zip(heads, self.norms, strict=False))
        own = [self._rope(x, index, batch, backward=False) for index, x in enumerate(normed)]
        return own + [batch.shared[name] for name in shared_kv_names(self.spec.reuses_kv)]

    def _rope(self, x: Tensor, index: int, batch: Batch, backward: bool) -> Tensor:
        """`index` counts Q, K and V."""
        if self.spec.rope is None or index == 2:
            return x
        cos, sin = batch.rope[self.spec.rope][index]
        return batch.compute.kernels.rope(x, cos, sin, backward)

    @staticmethod
    def _gated(out: Tensor, gate: Tensor | None, batch: Batch) -> Tensor:
        return batch.outputs_of((out if gate is None else gate.sigmoid().mul_(out)).flatten(1))
