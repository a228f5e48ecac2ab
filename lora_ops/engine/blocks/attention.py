"""Computes both passes of self-attention, with the variations that `AttentionSpec` describes.

y = O(attention(rope(norm(Q(x))), rope(norm(K(x))), V(x)))
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lora_ops.architectures.spec import AttentionSpec
from lora_ops.engine.blocks.interface import Batch, LazyInput, Norm
from lora_ops.engine.blocks.projection import Projection, ProjectionGroup
from lora_ops.kernels.reference.image_attention import attend_within_images, backward_with_images
from lora_ops.kernels.rows import AttentionOptions

# These are the places of the queries, keys and values in every list that holds something for each of them.
_Q, _K, _V = range(3)


class AttentionSaved(NamedTuple):
    """Holds what is costly to recompute. Q and K are saved as projected, because QK-norm and RoPE are cheap."""

    projected: list[Tensor]
    """These are the outputs of `AttentionBlock.inputs`, each (tokens, width)."""
    out: Tensor
    """This is attention's result before the output gate and projection, (tokens, heads, head_dim)."""
    lse: Tensor
    """This is the log-sum-exp of each query's scores."""
    input_us: list[Tensor | None]
    output_u: Tensor | None


def shared_kv_names(name: str | None) -> tuple[str, ...]:
    """Return the names in `Batch.shared` of the keys and values that layers share as `name`, or none for None."""
    return (f"{name} keys", f"{name} values") if name else ()


@dataclass(frozen=True)
class AttentionBlock:
    """Runs one layer's self-attention over the packed sequences."""

    spec: AttentionSpec
    inputs: ProjectionGroup
    """These are Q, K and V; one fused projection; Q and K if K serves as V; or Q alone if K and V are reused."""
    output: Projection
    norms: tuple[Norm | None, ...]
    """These normalize each head of Q, K and V, in that order."""
    options: AttentionOptions

    def forward(self, x: LazyInput, batch: Batch) -> tuple[Tensor, AttentionSaved]:
        projected, input_us = self.inputs.forward(x(), batch)
        heads, gate = self.split_heads(projected)
        q, k, v = self._norm_and_rope(heads, batch)
        if self.spec.shares_kv:
            keys_name, values_name = shared_kv_names(self.spec.shares_kv)
            batch.shared[keys_name] = k
            batch.shared[values_name] = v
        out, lse = batch.compute.kernels.attention_forward(q, k, v, batch.rows, self.options)
        if self.spec.sees_whole_images and batch.images:
            attend_within_images(out, q, k, v, batch.rows, batch.images, self.options)
        del q, k, v
        y, output_u = self.output.forward(gate_and_merge_heads(out, gate, batch), batch)
        return y, AttentionSaved(projected, out, lse, input_us, output_u)

    def backward(
        self, dy: Tensor, x: LazyInput, saved: AttentionSaved | None, batch: Batch, needs_dx: bool
    ) -> Tensor | None:
        if saved is None:
            saved = self.forward(x, batch)[1]
        heads, gate = self.split_heads(saved.projected)

        dout = self.output.backward(dy, gate_and_merge_heads(saved.out, gate, batch), saved.output_u, batch)
        dout = batch.select_outputs_backward(dout).view_as(saved.out)
        dgate = None
        if gate is not None:
            sigmoid = gate.sigmoid()
            dgate = torch.ops.aten.sigmoid_backward(dout * saved.out, sigmoid)
            dout.mul_(sigmoid)
            del sigmoid

        backward = batch.compute.kernels.attention_backward
        if self.spec.sees_whole_images and batch.images:
            backward = partial(backward_with_images, backward, batch.images)
        q, k, v = self._norm_and_rope(heads, batch)
        gradients = list(backward(dout, q, k, v, saved.out, saved.lse, batch.rows, self.options))
        del dout, q, k, v
        self._exchange_kv_gradients(gradients, batch)

        # Each gradient replaces the one before it in the list, which frees that one.
        for index, unnormed in enumerate(heads):
            gradients[index] = self._rope(gradients[index], index, batch, backward=True)
            if norm := self.norms[index]:
                gradients[index] = norm.backward(gradients[index], unnormed, batch.compute)
        gradients = self._split_heads_backward(gradients[: len(heads)], dgate)
        return self.inputs.backward(gradients, x(), saved.input_us, batch, needs_dx)

    def _exchange_kv_gradients(self, gradients: list[Tensor], batch: Batch) -> None:
        """Add what later layers found for this layer's K and V, or pass dK and dV on to the layer that made them."""
        if self.spec.shares_kv:
            keys_name, values_name = shared_kv_names(self.spec.shares_kv)
            gradients[_K] += batch.shared_gradients[keys_name]
            gradients[_V] += batch.shared_gradients[values_name]
        if self.spec.reuses_kv:
            keys_name, values_name = shared_kv_names(self.spec.reuses_kv)
            batch.shared_gradients[keys_name] = gradients[_K]
            batch.shared_gradients[values_name] = gradients[_V]

    def split_heads(self, projected: list[Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """Return Q, K and V, or Q alone if K and V are reused, and the output gate if there is one.

        Each is a view of shape (tokens, heads, head_dim).
        """
        spec = self.spec
        is_fused = len(projected) == 1 and not spec.reuses_kv
        if is_fused:
            projected = list(projected[0].split([spec.q_width, spec.kv_width, spec.kv_width], dim=1))
        heads = [each.view(each.shape[0], -1, spec.head_dim) for each in projected]
        gate = None
        if spec.has_output_gate:  # Each head of Q is followed by its gate.
            heads[_Q], gate = heads[_Q].unflatten(1, (-1, 2)).unbind(2)
        keys_serve_as_values = len(heads) == 2
        if keys_serve_as_values:
            heads.append(heads[_K])
        return heads, gate

    def _split_heads_backward(self, gradients: list[Tensor], dgate: Tensor | None) -> list[Tensor]:
        """Turn the gradients of the heads and the gate into one for each input projection, (tokens, width)."""
        if dgate is not None:
            gradients[_Q] = torch.stack([gradients[_Q], dgate], dim=2)
        flat = [gradient.flatten(1) for gradient in gradients]
        projection_count = len(self.inputs.members)
        if projection_count == len(flat):
            return flat
        keys_serve_as_values = projection_count == 2
        if keys_serve_as_values:
            return [flat[_Q], flat[_K] + flat[_V]]
        return [torch.cat(flat, dim=1)]

    def _norm_and_rope(self, heads: list[Tensor], batch: Batch) -> list[Tensor]:
        """Return Q, K and V as attention takes them. Reused keys and values come ready from an earlier layer."""
        ready = []
        for index, x in enumerate(heads):
            norm = self.norms[index]
            normed = norm.forward(x, batch.compute) if norm else x
            ready.append(self._rope(normed, index, batch, backward=False))
        reused = [batch.shared[name] for name in shared_kv_names(self.spec.reuses_kv)]
        return ready + reused

    def _rope(self, x: Tensor, index: int, batch: Batch, backward: bool) -> Tensor:
        """Rotate Q or K, as `index` says, or rotate its gradient back. V is returned as it is."""
        if self.spec.rope is None or index == _V:
            return x
        tables = batch.rope[self.spec.rope]
        cos, sin = tables.q if index == _Q else tables.k
        return batch.compute.kernels.rope(x, cos, sin, backward)


def gate_and_merge_heads(out: Tensor, gate: Tensor | None, batch: Batch) -> Tensor:
    """Turn attention's result into the output projection's input, (output tokens, heads·head_dim)."""
    if gate is not None:
        out = gate.sigmoid().mul_(out)
    return batch.select_outputs(out.flatten(1))
