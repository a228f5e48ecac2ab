"""The first half of a layer: middle = x + O(attention(rope(Q(n)), rope(K(n)), V(n))), with n = norm(x)."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lora_ops.backprop.description import Compute, Layer, Norm, Positions
from lora_ops.backprop.projection import ProjectionPass


class AttentionSaved(NamedTuple):
    """What is costly to recompute. q and k are as projected: their norm and rotation are cheap."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor
    u_q: Tensor | None
    u_k: Tensor | None
    u_v: Tensor | None
    u_o: Tensor | None


@dataclass(frozen=True)
class AttentionBlock:
    layer: Layer
    projections: dict[str, ProjectionPass]
    compute: Compute
    positions: Positions
    wanted: Tensor | slice
    """The tokens whose output is used."""

    def forward(self, x: Tensor) -> tuple[Tensor, AttentionSaved]:
        layer = self.layer
        n = self.compute.normalize(x, layer.attention_norm)
        (q, u_q), (k, u_k), (v, u_v) = (self.projections[name].forward(n) for name in "qkv")
        del n
        out, lse = self.compute.kernels.attention_forward(*self._heads(q, k, v), self.positions.rows, layer.window)
        update, u_o = self.projections["o"].forward(out.flatten(1)[self.wanted])
        return update.to(x.dtype).add_(x[self.wanted]), AttentionSaved(q, k, v, out, lse, u_q, u_k, u_v, u_o)

    def backward(self, dmiddle: Tensor, x: Tensor, saved: AttentionSaved, wants_dx: bool) -> Tensor | None:
        layer, compute = self.layer, self.compute
        dout = self.projections["o"].backward(dmiddle, saved.out.flatten(1)[self.wanted], saved.u_o)
        dout, dmiddle = self._for_all(dout, len(x)).view(saved.out.shape), self._for_all(dmiddle, len(x))
        dq, dk, dv = compute.kernels.attention_backward(
            dout, *self._heads(saved.q, saved.k, saved.v), saved.out, saved.lse, self.positions.rows, layer.window
        )
        del dout
        dq = self._place_backward(dq, saved.q, layer.q_norm)
        dk = self._place_backward(dk, saved.k, layer.k_norm)

        n = compute.normalize(x, layer.attention_norm)
        dn = None
        for name, dy, u in (("q", dq, saved.u_q), ("k", dk, saved.u_k), ("v", dv.flatten(1), saved.u_v)):
            if wants_dx:
                dn = self.projections[name].backward(dy, n, u, dn)
            else:
                self.projections[name].backward_to_adapter(dy, n, u)
        del n, dq, dk, dv, dy
        return None if dn is None else compute.normalize_backward(dn, x, layer.attention_norm, skip=dmiddle)

    def _for_all(self, gradient: Tensor, tokens: int) -> Tensor:
        """The gradient of the wanted tokens, with zeros for the others."""
        if isinstance(self.wanted, slice):
            return gradient
        return gradient.new_zeros(tokens, gradient.shape[1]).index_copy_(0, self.wanted, gradient)

    def _heads(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The projections (tokens, width) as attention takes them: (tokens, heads, size), with q and k in position."""
        layer = self.layer
        return self._place(q, layer.q_norm), self._place(k, layer.k_norm), v.view(len(v), -1, layer.head_size)

    def _place(self, x: Tensor, norm: Norm | None) -> Tensor:
        size = self.layer.head_size
        heads = self.compute.normalize(x.view(-1, size), norm) if norm else x
        return self.compute.kernels.rotate(heads.view(len(x), -1, size), self.positions.cos, self.positions.sin, False)

    def _place_backward(self, dy: Tensor, x: Tensor, norm: Norm | None) -> Tensor:
        size = self.layer.head_size
        dx = self.compute.kernels.rotate(dy, self.positions.cos, self.positions.sin, True)
        if norm:
            dx = self.compute.normalize_backward(dx.view(-1, size), x.view(-1, size), norm)
        return dx.view(x.shape)
