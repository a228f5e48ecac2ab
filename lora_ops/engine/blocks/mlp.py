"""The gated MLP: Down(act(Gate(x))·Up(x)), with the variations of `MlpSpec`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lora_ops.architectures.spec import MlpSpec
from lora_ops.engine.blocks.interface import PER_LAYER_INPUT, Batch, Input
from lora_ops.engine.blocks.projection import Projection, ProjectionGroup


class MlpSaved(NamedTuple):
    projected: list[Tensor]
    """The outputs of `MlpBlock.inputs`."""
    input_us: list[Tensor | None]
    output_u: Tensor | None = None


@dataclass(frozen=True)
class MlpBlock:
    spec: MlpSpec
    inputs: ProjectionGroup
    """The gate and up projections, then the output gate's if there is one."""
    output: Projection

    def forward(self, x: Input, batch: Batch) -> tuple[Tensor, MlpSaved]:
        projected, input_us = self.inputs.forward(x(), batch)
        h = batch.compute.kernels.glu_forward(*self._gate_and_up(projected, batch), self.spec.activation)
        y, output_u = self.output.forward(h, batch)
        return y.mul_(projected[-1].sigmoid()) if self.spec.output_gate else y, MlpSaved(projected, input_us, output_u)

    def backward(self, dy: Tensor, x: Input, saved: MlpSaved | None, batch: Batch, needs_dx: bool) -> Tensor | None:
        """Without `saved`, Gate and Up are recomputed. Down is not, unless an output gate needs its result."""
        spec, kernels, n = self.spec, batch.compute.kernels, x()
        projected, input_us, output_u = saved or MlpSaved(*self.inputs.forward(n, batch))
        gate, up = self._gate_and_up(projected, batch)
        doutput_gate = []
        if spec.output_gate:
            y, output_u = self.output.forward(kernels.glu_forward(gate, up, spec.activation), batch)
            sigmoid, dsigmoid = projected[-1].sigmoid(), y.mul_(dy).sum(dim=1, keepdim=True)
            dy, doutput_gate = dy * sigmoid, [dsigmoid * sigmoid * (1 - sigmoid)]
            del y
        gradients = list(self.output.backward_gated(dy, gate, up, spec.activation, output_u, batch))
        del gate, up, projected
        if spec.gates_per_layer_input:
            batch.shared_gradients[PER_LAYER_INPUT][batch.chunk] = gradients.pop()
        elif len(spec.inputs) == 1:
            gradients = [torch.cat(gradients, dim=1)]
        return self.inputs.backward(gradients + doutput_gate, n, input_us, batch, needs_dx)

    def _gate_and_up(self, projected: list[Tensor], batch: Batch) -> tuple[Tensor, Tensor]:
        if self.spec.gates_per_layer_input:
            return projected[0], batch.shared[PER_LAYER_INPUT][batch.chunk].to(projected[0].dtype)
        gate, up = projected[0].chunk(2, dim=1) if len(self.spec.inputs) == 1 else projected[:2]
        return gate, up
