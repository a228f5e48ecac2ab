"""Inspects a model's modules, to tell whether the engine can replace a call without skipping anyone's code.

It also has the two context managers that switch off training mode and autocast for a moment.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from lora_ops.engine.private_apis import accelerate_hook, has_child, hook_dicts_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Unsupported(Exception):
    """Says that the model or the call needs a more general path. The message is a clause that follows "because"."""


def is_plain_linear(module: nn.Module) -> bool:
    """Return whether a module is a frozen `nn.Linear` without hooks, so that its weight may be used in its place."""
    return type(module) is nn.Linear and not has_hooks(module) and not is_trainable(module)


def is_lora_layer(module: nn.Module) -> bool:
    """Return whether a module is one of PEFT's wrappers that hold LoRA matrices."""
    return has_child(module, "lora_A")


def class_name(module: nn.Module) -> str:
    """Return the dotted name of a module's class, ignoring the subclass that a parametrization makes."""
    module_class = type_before_parametrizations(module)
    return f"{module_class.__module__}.{module_class.__name__}"


def require_stock(module: nn.Module, name: str) -> None:
    """Raise `Unsupported` unless a module is transformers' or PyTorch's own, and has no hooks."""
    if not class_name(module).startswith(("transformers.", "torch.nn.")):
        raise Unsupported(f"{name} is a {class_name(module)}, not one of transformers' own modules")
    require_no_hooks(module, name)


def require_no_hooks(module: nn.Module, name: str) -> None:
    """Raise `Unsupported` if a module has a hook, which the fused path would skip."""
    if has_hooks(module):
        raise Unsupported(f"{name} has a hook")


def adds_neftune_noise(model: "PreTrainedModel") -> bool:
    """Return whether a trainer has set the embeddings up to add NEFTune's noise to the next batch."""
    embeddings = model.get_input_embeddings()
    return bool(embeddings.training and getattr(embeddings, "neftune_noise_alpha", None))


def has_hooks(module: nn.Module) -> bool:
    """Return whether calling a module runs a hook that matters, such as accelerate's for offloaded weights.

    transformers' own hooks do not count, because they only record outputs.
    """
    for hooks in hook_dicts_of([module]):
        for hook in hooks.values():
            if not getattr(hook, "__module__", "").startswith("transformers."):
                return True
    return bool(getattr(accelerate_hook(module), "offload", False))


def is_trainable(module: nn.Module) -> bool:
    """Return whether any parameter of a module or of its submodules requires a gradient."""
    return any(parameter.requires_grad for parameter in module.parameters())


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put a model in eval mode within the block, and give each module its own mode back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Switch autocast off within the block, if it is on."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()
