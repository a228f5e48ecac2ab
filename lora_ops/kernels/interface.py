"""Defines `Kernels`, the functions that every back end provides, and builds that set for each back end.

The modules in `reference/` document what each function computes.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lora_ops.architectures.spec import Activation
from lora_ops.choices import BackendName
from lora_ops.kernels import flash_attention, flash_linear_attention, matmul
from lora_ops.kernels.cache import CachedSequences, CosSin, LayerCache
from lora_ops.kernels.dropout import Dropout
from lora_ops.kernels.grouped import ExpertMatrices, LowRank, Section
from lora_ops.kernels.reference import (
    attention,
    convolution,
    cross_entropy,
    decoding,
    delta_rule,
    experts,
    glu,
    lora,
    rms_norm,
    rope,
)
from lora_ops.kernels.reference.cross_entropy import SoftmaxState
from lora_ops.kernels.reference.delta_rule import DeltaRuleInputs
from lora_ops.kernels.rows import AttentionBackward, AttentionForward, AttentionOptions, Rows

GROUPS = {
    "linear": ("add_linear",),
    "lora": ("lora_forward", "lora_backward_b", "lora_backward_a", "lora_glu_backward"),
    "rms_norm": ("rms_norm_forward", "rms_norm_backward"),
    "rope": ("rope",),
    "glu": ("glu_forward", "glu_backward"),
    "cross_entropy": ("softmax_tile",),
    "attention": ("attention_forward", "attention_backward"),
    "experts": ("grouped_linear", "grouped_outer", "add_by_token"),
    "convolution": ("convolve",),
    "delta_rule": ("delta_rule_forward", "delta_rule_backward"),
    "decoding": ("add_rms_norm", "rope_and_store", "decode_attention"),
}
"""This names the functions in each group of kernels. A group's functions always come from one back end."""


@dataclass(frozen=True)
class Kernels:
    """Holds the kernel functions of a back end.

    Inputs may have any strides, and are left unchanged. A tensor that is passed in to be written to must have a column
    stride of 1.
    """

    name: BackendName
    add_linear: matmul.AddLinear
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
    attention_forward: AttentionForward
    attention_backward: AttentionBackward
    grouped_linear: Callable[[Tensor, ExpertMatrices, Section, float, Tensor | None, LowRank | None], Tensor]
    grouped_outer: Callable[[Tensor, Tensor, Section, Tensor], None]
    add_by_token: Callable[[Tensor, Section, Tensor], None]
    convolve: Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]
    delta_rule_forward: Callable[[DeltaRuleInputs, Rows, Tensor | None, bool], tuple[Tensor, Tensor | None]]
    delta_rule_backward: Callable[
        [Tensor, Tensor | None, DeltaRuleInputs, Rows, Tensor | None], tuple[DeltaRuleInputs, Tensor | None]
    ]
    add_rms_norm: Callable[[Tensor, Tensor, float, Tensor, float, float], Tensor]
    rope_and_store: Callable[[Tensor, Tensor, Tensor, CosSin | None, CosSin | None, LayerCache, Tensor], Tensor]
    decode_attention: Callable[[Tensor, LayerCache, CachedSequences, AttentionOptions], Tensor]

    def wrapped(self, decorator: Callable[[Callable[..., Any]], Any]) -> "Kernels":
        """Return a copy in which `decorator` is applied to every function."""
        functions = {name: decorator(getattr(self, name)) for name in _function_names(GROUPS)}
        return replace(self, **functions)

    def with_flash_attention(self) -> "Kernels":
        """Return a copy that uses PyTorch's FlashAttention wherever that suits, and its own attention elsewhere."""
        return replace(
            self,
            attention_forward=partial(flash_attention.attention_forward, otherwise=self.attention_forward),
            attention_backward=partial(flash_attention.attention_backward, otherwise=self.attention_backward),
        )

    def is_reference(self, group: str) -> bool:
        """Return whether a group's functions are the reference's, even if they call this back end's other kernels.

        For attention, this describes the kernel that runs where FlashAttention does not.
        """
        name = GROUPS[group][0]
        function = getattr(self, name)
        function = getattr(function, "keywords", {}).get("otherwise", function)
        return getattr(function, "func", function) is getattr(REFERENCE, name)

    def with_reference(self, groups: Iterable[str]) -> "Kernels":
        """Return a copy that uses the reference kernels for these groups."""
        functions = {name: getattr(REFERENCE, name) for name in _function_names(groups)}
        return _bind_building_blocks(replace(self, **functions))


def _function_names(groups: Iterable[str]) -> list[str]:
    return [name for group in groups for name in GROUPS[group]]


def _bind_building_blocks(kernels: Kernels) -> Kernels:
    """Make each reference function that is built from other kernels call this back end's faster ones.

    Such a function has a parameter with the name of each kernel that it calls.
    """
    functions: dict[str, Any] = {}
    for name in _function_names(GROUPS):
        function = getattr(kernels, name)
        if function is not getattr(REFERENCE, name):
            continue
        called = inspect.signature(function).parameters.keys() & set(_function_names(GROUPS))
        faster = {
            each: getattr(kernels, each) for each in called if getattr(kernels, each) is not getattr(REFERENCE, each)
        }
        if faster:
            functions[name] = partial(function, **faster)
    return replace(kernels, **functions)


def _from_modules(backend: BackendName, **module_by_group: ModuleType) -> Kernels:
    """Build a back end's kernels by taking each group's functions from the module that is given for it."""
    functions = {}
    for group, module in module_by_group.items():
        for name in GROUPS[group]:
            functions[name] = getattr(module, name)
    return Kernels(backend, **functions)


REFERENCE = _from_modules(
    "torch",
    linear=matmul,
    lora=lora,
    rms_norm=rms_norm,
    rope=rope,
    glu=glu,
    cross_entropy=cross_entropy,
    attention=attention,
    experts=experts,
    convolution=convolution,
    delta_rule=delta_rule,
    decoding=decoding,
)


@cache
def native_kernels() -> Kernels:
    """Return the C kernels for a CPU. The groups without any use the reference, on the native matmul."""
    from lora_ops.kernels.cpu import attention, decoding, linear, rowwise

    kernels = _from_modules(
        "native",
        linear=linear,
        lora=lora,
        rms_norm=rowwise,
        rope=rowwise,
        glu=rowwise,
        cross_entropy=rowwise,
        attention=attention,
        experts=experts,
        convolution=convolution,
        delta_rule=delta_rule,
        decoding=decoding,
    )
    return _bind_building_blocks(kernels)


@cache
def triton_kernels() -> Kernels:
    """Return the kernels for a GPU. They are imported only here, because Triton exists only on Linux."""
    from lora_ops.kernels.triton import (
        attention,
        convolution,
        cross_entropy,
        decoding,
        experts,
        glu,
        lora,
        rms_norm,
        rope,
    )

    return _from_modules(
        "triton",
        linear=matmul,
        lora=lora,
        rms_norm=rms_norm,
        rope=rope,
        glu=glu,
        cross_entropy=cross_entropy,
        attention=attention,
        experts=experts,
        convolution=convolution,
        delta_rule=flash_linear_attention,
        decoding=decoding,
    )
