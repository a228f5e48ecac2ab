"""What TRL's trainers mean by `fused_lm_head=True`. They keep its options in a closure around the model's forward."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lora_ops.engine.blocks.interface import chunks
from lora_ops.engine.head import MODULE_HEAD_TOKENS, Head, entropy_of
from lora_ops.engine.modules import Unsupported, is_plain_linear

_OPTIONS = {"temperature", "cast_lm_head_to_fp32", "outputs"}
_FROM_THE_CONFIG = {"original_forward", "text_config", "final_logit_softcapping", "logit_scale", "backbone_attr"}
_OUTPUTS = {"log_probs", "entropy", "is_top1", "mean_logits"}


class TrlHead(NamedTuple):
    temperature: float = 1.0
    outputs: frozenset[str] = frozenset(_OUTPUTS - {"mean_logits"})


def read_trl_head(model: Any, compute_dtype: torch.dtype) -> TrlHead:
    """Raises `Unsupported` unless mlkit knows all that the call asks for."""
    if "forward" not in vars(model):
        return TrlHead()
    function = getattr(model.forward, "__func__", model.forward)
    closure = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    if not _OPTIONS <= closure.keys() <= _OPTIONS | _FROM_THE_CONFIG:
        raise Unsupported("this version of TRL sets up its fused head in a way that mlkit does not know")
    if unknown := set(closure["outputs"]) - _OUTPUTS:
        raise Unsupported(f"the trainer asks for {', '.join(sorted(unknown))}")
    if closure["cast_lm_head_to_fp32"] and compute_dtype.itemsize < 4:
        raise Unsupported("the trainer sets cast_lm_head_to_fp32")
    return TrlHead(float(closure["temperature"]), frozenset(closure["outputs"]))


@torch.no_grad()
def mean_logits(head: Head, hidden: Tensor) -> Tensor:
    module: Any = head.module
    if head.cap or not is_plain_linear(module):
        return torch.cat([head.logits(hidden[chunk]).mean(dim=1) for chunk in chunks(len(hidden), MODULE_HEAD_TOKENS)])
    mean_row = torch.stack([rows.sum(dim=0, dtype=torch.float32) for rows in module.weight.split(4096)]).sum(dim=0)
    means = (hidden.to(mean_row) * mean_row).sum(dim=1) / len(module.weight)
    logits: Tensor = head.scale * (means if module.bias is None else means + module.bias.float().mean())
    return logits


class EntropyGradient(torch.autograd.Function):
    """Most trainers only log the entropy, so its gradient is worked out only if one comes to need it."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, entropy: Tensor, head: Head) -> Tensor:
        ctx.head = head
        ctx.save_for_backward(hidden)
        return entropy.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dentropy: Tensor) -> tuple[Tensor, None, None]:
        (hidden,) = ctx.saved_tensors
        grad_hidden = torch.empty_like(hidden)
        for chunk in chunks(len(hidden), MODULE_HEAD_TOKENS):
            with torch.enable_grad():
                part = hidden[chunk].detach().to(ctx.head.module.weight).requires_grad_()
                entropy = entropy_of(ctx.head.logits(part).log_softmax(dim=1))
            (grad_hidden[chunk],) = torch.autograd.grad(entropy, part, dentropy[chunk].to(entropy.dtype))
        return grad_hidden, None, None
