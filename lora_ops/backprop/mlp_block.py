"""The second half of a layer: y = middle + Down(silu(Gate(n))·Up(n)), with n = norm(middle).

Tokens do not mix here, so the block works on a chunk of them, and its wide tensors do not grow with the length.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lora_ops.backprop.description import Compute, Layer
from lora_ops.backprop.projection import ProjectionPass


class MlpSaved(NamedTuple):
    gate: Tensor
    up: Tensor
    u_gate: Tensor | None
    u_up: Tensor | None
    u_down: Tensor | None = None


@dataclass(frozen=True)
class MlpBlock:
    layer: Layer
    projections: dict[str, ProjectionPass]
    compute: Compute

    def forward(self, middle: Tensor, first_row: int) -> tuple[Tensor, MlpSaved]:
        saved = self._widen(self.compute.normalize(middle, self.layer.mlp_norm), first_row)
        h = self.compute.kernels.swiglu_forward(saved.gate, saved.up)
        update, u_down = self.projections["down"].forward(h, first_row)
        return update.to(middle.dtype).add_(middle), saved._replace(u_down=u_down)

    def backward(self, dy: Tensor, middle: Tensor, saved: MlpSaved | None, first_row: int) -> Tensor:
        """Without `saved`, Gate and Up are recomputed. Down never is: no gradient depends on its output."""
        kernels, projections = self.compute.kernels, self.projections
        n = self.compute.normalize(middle, self.layer.mlp_norm)
        gate, up, u_gate, u_up, u_down = saved or self._widen(n, first_row)
        dh = projections["down"].backward(dy, kernels.swiglu_forward(gate, up), u_down, None, first_row)
        dgate, dup = kernels.swiglu_backward(dh, gate, up)
        del dh, gate, up
        dn = projections["gate"].backward(dgate, n, u_gate, None, first_row)
        dn = projections["up"].backward(dup, n, u_up, dn, first_row)
        del dgate, dup
        return self.compute.normalize_backward(dn, middle, self.layer.mlp_norm, skip=dy)

    def _widen(self, n: Tensor, first_row: int) -> MlpSaved:
        (gate, u_gate), (up, u_up) = (self.projections[name].forward(n, first_row) for name in ("gate", "up"))
        return MlpSaved(gate, up, u_gate, u_up)
