"""The one interface that every back end fills. The reference kernels document each function."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lora_ops.architectures.spec import Activation
from lora_ops.choices import BackendName
from lora_ops.kernels import flash_attention
from lora_ops.kernels.dropout import Dropout
from lora_ops.kernels.reference import attention, cross_entropy, glu, lora, rms_norm, rope
from lora_ops.kernels.reference.cross_entropy import SoftmaxState
from lora_ops.kernels.rows import AttentionOptions, Rows

GROUPS = {
    "lora": ("lora_forward", "lora_backward_b", "lora_backward_a", "lora_glu_backward"),
    "rms_norm": ("rms_norm_forward", "rms_norm_backward"),
    "rope": ("rope",),
    "glu": ("glu_forward", "glu_backward"),
    "cross_entropy": ("softmax_tile",),
    "attention": ("attention_forward", "attention_backward"),
}
"""The functions of one group always come from the same back end."""


@dataclass(frozen=True)
class Kernels:
    """Inputs may have any strides and are left unchanged. Outputs passed in must have adjacent columns."""

    name: BackendName
    lora_forward: Callable[[Tensor, Tensor, Sequence[Tensor], float, Dropout], tuple[Tensor, list[Tensor]]]
    lora_backward_b: Callable[[Sequence[Tensor], Tensor, Sequence[Tensor], float, Sequence[Tensor]], Tensor]
    lora_backward_a: Callable[[Tensor, Tensor, Tensor, Dropout, Tensor, Tensor | None, bool], Tensor | None]
    lora_glu_backward: Callable[
        [Tensor, Tensor, Tensor, Activation, Tensor, Dropout, Tensor, Tensor], tuple[Tensor, Tensor]
    ]
    rms_norm_forward: Callable[[Tensor, Tensor, float, float, torch.dtype], Tensor]
    rms_norm_backward: Callable[[Tensor, Tensor, Tensor, float, float, Tensor | None], Tensor]
    rope: Callable[[Tensor, Tensor, Tensor, bool], Tensor]
    glu_forward: Callable[[Tensor, Tensor, Activation], Tensor]
    glu_backward: Callable[[Tensor, Tensor, Tensor, Activation], tuple[Tensor, Tensor]]
    softmax_tile: Callable[[Tensor, Tensor, float, float | None, SoftmaxState], Tensor]
    attention_forward: Callable[[Tensor, Tensor, Tensor, Rows, AttentionOptions], tuple[Tensor, Tensor]]
    attention_backward: Callable[
        [Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Rows, AttentionOptions], tuple[Tensor, Tensor, Tensor]
    ]

    def wrapped(self, wrap: Callable[[Callable[..., Any]], Any]) -> "Kernels":
        return replace(self, **{name: wrap(getattr(self, name)) for group in GROUPS.values() for name in group})

    def with_reference(self, groups: Iterable[str]) -> "Kernels":
        return _with_own_glu(
            replace(self, **{name: getattr(REFERENCE, name) for each in groups for name in GROUPS[each]})
        )


def _with_own_glu(kernels: Kernels) -> Kernels:
    """The reference's LoRA kernels call the gated activation, and should call the back end's."""
    if kernels.lora_glu_backward is not lora.lora_glu_backward or kernels.glu_forward is glu.glu_forward:
        return kernels
    composed = partial(lora.lora_glu_backward, glu_forward=kernels.glu_forward, glu_backward=kernels.glu_backward)
    return replace(kernels, lora_glu_backward=composed)


def _collect(name: BackendName, *modules: ModuleType) -> Kernels:
    """`modules` are in the order of `GROUPS`."""
    pairs = zip(modules, GROUPS.values(), strict=True)
    return Kernels(name, **{function: getattr(module, function) for module, group in pairs for function in group})


REFERENCE = _collect("torch", lora, rms_norm, rope, glu, cross_entropy, attention)


@cache
def native_kernels() -> Kernels:
    from lora_ops.kernels.cpu import attention, rowwise

    return _with_own_glu(_collect("native", lora, rowwise, rowwise, rowwise, rowwise, attention))


@cache
def triton_kernels() -> Kernels:
    """Imported on demand, because Triton exists only on Linux."""
    from lora_ops.kernels.triton import cross_entropy, glu, lora, rms_norm, rope

    return _collect("triton", lora, rms_norm, rope, glu, cross_entropy, flash_attention)
