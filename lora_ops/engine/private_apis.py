"""Holds the engine's uses of the private APIs of PyTorch, transformers and accelerate, each in one small function.

`tests/lora_ops/engine/test_private_apis.py` has a test for each, which fails if a release of the library changes it.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from lora_ops.engine.nested import take_tensors
from lora_ops.overrides import overriding

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_HOOK_DICTS = attrgetter("_forward_pre_hooks", "_forward_hooks", "_backward_hooks")
_ALLOCATING_OPERATORS = {torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.new_empty}

Effect = Literal["allocates", "computes", "writes", "views"]
"""An operator returns an empty tensor, returns a new tensor with values, changes an argument, or returns a view."""


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target, in one launch on a GPU."""
    torch._foreach_copy_(targets, sources)


def zero_each(tensors: list[Tensor]) -> None:
    """Fill the tensors with zeros, in one launch on a GPU."""
    torch._foreach_zero_(tensors)


def add_each(targets: list[Tensor], addends: Sequence[Tensor]) -> None:
    """Add each addend to its target in place, in one launch on a GPU."""
    torch._foreach_add_(targets, list(addends))


class OperatorObserver(TorchDispatchMode):
    """Reports each of PyTorch's operators within its block: a function that repeats it, its effect and its result."""

    def __init__(self, on_operator: Callable[[Callable[[], Any], Effect, Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_operator = on_operator

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(function, *args, **(kwargs or {}))
        result = call()
        effect: Effect
        if function._schema.is_mutable:
            effect = "writes"
        elif function.overloadpacket in _ALLOCATING_OPERATORS:
            effect = "allocates"
        else:  # An operator such as `reshape` copies only if it has to, so its result must be looked at.
            effect = "views" if _storages_of(result) <= _storages_of(args) else "computes"
        self._on_operator(call, effect, result)
        return result


def _storages_of(nested: object) -> set[int]:
    tensors, _ = take_tensors(nested)
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


# A model has thousands of modules, and the next three functions run for every batch. So they loop by `map`, in C.


def hook_dicts_of(modules: Iterable[nn.Module]) -> Iterator[dict[int, Callable[..., Any]]]:
    """Yield each module's forward pre-hooks, forward hooks and backward hooks, as dicts by the ids of their handles."""
    return chain.from_iterable(map(_HOOK_DICTS, modules))


def children_of(modules: Iterable[nn.Module]) -> Iterator[nn.Module | None]:
    """Yield the direct submodules of these modules."""
    return _values_of("_modules", modules)


def own_tensors_of(modules: Sequence[nn.Module]) -> Iterator[Tensor | None]:
    """Yield the parameters and then the buffers that these modules hold themselves, and not through a submodule."""
    return chain(_values_of("_parameters", modules), _values_of("_buffers", modules))


def _values_of(dict_name: str, modules: Iterable[nn.Module]) -> Iterator[Any]:
    dicts = map(attrgetter(dict_name), modules)
    return chain.from_iterable(map(dict.values, dicts))


def has_child(module: nn.Module, name: str) -> bool:
    """Return whether a module has a direct submodule of this name. `hasattr` also finds what a wrapper forwards."""
    return name in module._modules


def replacing_children(container: nn.Module, children: dict[str, nn.Module]) -> AbstractContextManager[None]:
    """Give a container such as a `ModuleList` other submodules within the block."""
    return overriding(container, _modules=children)


def accelerate_hook(module: nn.Module) -> object | None:
    """Return the hook by which accelerate moves a module's inputs or offloaded weights, if the module has one."""
    return vars(module).get("_hf_hook")


def using_eager_implementations(config: "PreTrainedConfig") -> AbstractContextManager[None]:
    """Make the model of this config run transformers' plain attention and experts within the block."""
    return overriding(config, _attn_implementation_internal="eager", _experts_implementation_internal="eager")


def using_pytorch_recurrences(module: nn.Module) -> AbstractContextManager[None]:
    """Make a recurrent module run transformers' plain PyTorch functions within the block.

    transformers wraps those functions, and calls another library's kernel instead wherever that library is installed.
    """
    source = sys.modules[type(module).__module__]
    names = [name for name in ("causal_conv1d_fn", "torch_chunk_gated_delta_rule") if hasattr(source, name)]
    return overriding(source, **{name: _plain_function(getattr(source, name)) for name in names})


def _plain_function(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(wrapper, nn.Module):  # Where the `kernels` library is installed, it adds a wrapper of its own.
        wrapper = inspect.getclosurevars(type(wrapper).forward).nonlocals["func"]
    return cast(Callable[..., Any], inspect.unwrap(wrapper))


@contextmanager
def not_profiling_operators() -> Iterator[None]:
    """Keep a running profiler from recording operators within the block. It still records allocations."""
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(True)
