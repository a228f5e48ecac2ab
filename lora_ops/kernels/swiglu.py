"""The SwiGLU product h = silu(gate)·up, in PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


def swiglu_backward(dh: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of gate and up."""
    dgate = dh * up
    torch.ops.aten.silu_backward(dgate, gate, grad_input=dgate)
    return dgate, F.silu(gate).mul_(dh)
