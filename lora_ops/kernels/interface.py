"""The one interface that both back ends fill. The PyTorch twins document each function."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from lora_ops.kernels import attention, attention_flash, cross_entropy, lora, rms_norm, rope, swiglu
from lora_ops.kernels.attention import Rows
from lora_ops.kernels.cross_entropy import SoftmaxState
from lora_ops.kernels.dropout import Dropout


@dataclass(frozen=True)
class Kernels:
    """Inputs may have any strides and are left unchanged. Outputs passed in must have adjacent columns."""

    name: Literal["torch", "triton"]
    lora_forward: Callable[[Tensor, Tensor, Tensor, float, Dropout, Tensor | None], Tensor]
    lora_backward_b: Callable[[Tensor, Tensor, Tensor, float, Tensor], Tensor]
    lora_backward_a: Callable[[Tensor, Tensor, Tensor, Dropout, Tensor, Tensor | None], None]
    rms_norm_forward: Callable[[Tensor, Tensor, float, torch.dtype], Tensor]
    rms_norm_backward: Callable[[Tensor, Tensor, Tensor, float, Tensor | None], Tensor]
    rotate: Callable[[Tensor, Tensor, Tensor, bool], Tensor]
    swiglu_forward: Callable[[Tensor, Tensor], Tensor]
    swiglu_backward: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    absorb_logits: Callable[[Tensor, Tensor, float | None, SoftmaxState], Tensor]
    attention_forward: Callable[[Tensor, Tensor, Tensor, Rows, int | None], tuple[Tensor, Tensor]]
    attention_backward: Callable[
        [Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Rows, int | None], tuple[Tensor, Tensor, Tensor]
    ]


TWINS = Kernels(
    "torch",
    lora.lora_forward,
    lora.lora_backward_b,
    lora.lora_backward_a,
    rms_norm.rms_norm_forward,
    rms_norm.rms_norm_backward,
    rope.rotate,
    swiglu.swiglu_forward,
    swiglu.swiglu_backward,
    cross_entropy.absorb_logits,
    attention.attention_forward,
    attention.attention_backward,
)


@cache
def triton_kernels() -> Kernels:
    """Imported on demand: Triton is missing off Linux, and decides at import whether it interprets."""
    from lora_ops.kernels import cross_entropy_triton, lora_triton, rms_norm_triton, rope_triton, swiglu_triton

    return Kernels(
        "triton",
        lora_triton.lora_forward,
        lora_triton.lora_backward_b,
        lora_triton.lora_backward_a,
        rms_norm_triton.rms_norm_forward,
        rms_norm_triton.rms_norm_backward,
        rope_triton.rotate,
        swiglu_triton.swiglu_forward,
        swiglu_triton.swiglu_backward,
        cross_entropy_triton.absorb_logits,
        attention_flash.attention_forward,
        attention_flash.attention_backward,
    )
