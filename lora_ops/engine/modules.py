"""Looking at a model's modules: whether a call can be replaced without skipping anyone's code, and in which mode."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations


class Unsupported(Exception):
    """The model or the call needs a more general path; the message says why."""


def is_plain_linear(module: nn.Module) -> bool:
    """Whether the module is a frozen, unhooked x·Wᵀ + b, so that its weight may be used in its place."""
    return type(module) is nn.Linear and not has_hooks(module) and not is_trainable(module)


def class_name(module: nn.Module) -> str:
    kind = type_before_parametrizations(module)
    return f"{kind.__module__}.{kind.__name__}"


def require_stock(module: nn.Module, name: str) -> None:
    if not class_name(module).startswith(("transformers.", "torch.nn.")):
        raise Unsupported(f"{name} is a {class_name(module)}, not one of transformers' own modules")
    require_no_hooks(module, name)


def require_no_hooks(module: nn.Module, name: str) -> None:
    if has_hooks(module):
        raise Unsupported(f"{name} has a hook")


def adds_neftune_noise(model: Any) -> bool:
    embeddings = model.get_input_embeddings()
    return bool(embeddings.training and getattr(embeddings, "neftune_noise_alpha", None))


def has_hooks(module: nn.Module) -> bool:
    """transformers' own hooks do not count, because they only record outputs."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values(), *module._backward_hooks.values())
    foreign = any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
    return foreign or getattr(vars(module).get("_hf_hook"), "offload", False)


def is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()
