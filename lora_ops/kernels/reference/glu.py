"""The gated activation h = act(gate)·up: SwiGLU, GeGLU, and gpt-oss's clamped form. `Activation` has the formula."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ops.architectures.spec import Activation


def glu_forward(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    gate, up = _clamped(gate, up, activation)
    return _activate(gate, activation).mul_(up)


def glu_backward(dh: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    """Return the gradients of gate and up."""
    clamped_gate, clamped_up = _clamped(gate, up, activation)
    dgate = dh * clamped_up
    if activation.name == "silu":
        scaled = clamped_gate if activation.alpha == 1 else clamped_gate * activation.alpha
        torch.ops.aten.silu_backward(dgate, scaled, grad_input=dgate)
    else:
        torch.ops.aten.gelu_backward(dgate, clamped_gate, approximate="tanh", grad_input=dgate)
    dup = _activate(clamped_gate, activation).mul_(dh)
    if activation.limit is not None:
        dgate.masked_fill_(gate > activation.limit, 0)
        dup.masked_fill_(up.abs() > activation.limit, 0)
    return dgate, dup


def _clamped(gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    if (limit := activation.limit) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate, up + activation.up_offset if activation.up_offset else up


def _activate(gate: Tensor, activation: Activation) -> Tensor:
    if activation.name != "silu":
        return F.gelu(gate, approximate="tanh")
    return F.silu(gate) if activation.alpha == 1 else (gate * activation.alpha).sigmoid_().mul_(gate)
