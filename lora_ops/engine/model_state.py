"""Notices that a model has changed since its layers were read, in a small fraction of the time that reading takes."""

from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING

from torch import nn

from lora_ops.engine.modules import is_lora_layer
from lora_ops.engine.private_apis import accelerate_hook, children_of, hook_dicts_of, own_tensors_of

if TYPE_CHECKING:
    from peft.tuners.lora import LoraLayer


class ModelState:
    """Records all that `read_decoder` looks at, apart from the config: modules, tensors, hooks, modes and adapters."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        # Half of a PEFT model's modules are containers. They are never called, so only their children matter.
        self._called = [module for module in self._modules if not isinstance(module, nn.ModuleDict | nn.ParameterDict)]
        self._lora_layers = [module for module in self._modules if is_lora_layer(module)]
        self._dropouts = [module for module in self._modules if isinstance(module, nn.Dropout)]
        self._quantized = [module for module in self._modules if "quant_storage" in vars(module)]
        # Tensors are compared by their ids, so they are held, or a new tensor could get the id of an old one.
        self._tensors = [*model.parameters(), *model.buffers()]
        self._first_snapshot = self._snapshot()

    def has_changed(self) -> bool:
        """Return whether the model differs from what it was when this object was made."""
        return self._snapshot() != self._first_snapshot

    def _snapshot(self) -> dict[str, list[object]]:
        """Return the model's present state. It has thousands of modules, so the long lists are built by `map`."""
        modules = self._modules
        return {
            "classes": list(map(type, modules)),
            "modes": list(map(attrgetter("training"), self._called)),
            "submodules": list(children_of(modules)),
            "tensor ids": list(map(id, own_tensors_of(self._called))),
            "tensor settings": list(map(attrgetter("requires_grad", "dtype", "device"), self._tensors)),
            "hook ids": list(chain.from_iterable(hook_dicts_of(self._called))),
            "accelerate's hooks": list(map(accelerate_hook, self._called)),
            "dropout rates": [dropout.p for dropout in self._dropouts],
            "repacked": [getattr(module.quant_state, "packing_format_for_cpu", False) for module in self._quantized],
            "adapters": list(map(_adapter_state, self._lora_layers)),
        }


def _adapter_state(layer: "LoraLayer") -> tuple[object, ...]:
    """Return copies of the settings of a layer's adapters, since PEFT changes these lists and dicts in place."""
    return (
        layer.disable_adapters,
        tuple(layer.active_adapters),
        tuple(layer.merged_adapters),
        dict(layer.scaling),
        tuple(layer.lora_variant),
    )
