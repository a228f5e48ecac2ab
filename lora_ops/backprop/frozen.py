"""The forms that a frozen weight may have: dense, in bitsandbytes' 4 bits, or sharded by FSDP2."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lora_ops.backprop.description import Unsupported


def dense_weight(module: Any, dtype: torch.dtype) -> Tensor:
    """The module's (out, in) matrix. A copy, where one is needed, lasts for one product."""
    weight: Tensor = module.weight.data
    if is_4bit(module):
        from bitsandbytes.functional import dequantize_4bit

        weight = dequantize_4bit(weight, _quant_state(module))
    return weight.to(dtype)


def is_4bit(module: nn.Module) -> bool:
    if not (type(module).__module__.startswith("bitsandbytes.") and hasattr(module, "quant_storage")):
        return False
    if getattr(_quant_state(module), "packing_format_for_cpu", False):
        raise Unsupported("bitsandbytes has repacked the weights for inference")
    return True


def is_sharded(layer: nn.Module) -> bool:
    return hasattr(layer, "unshard")


def is_split(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def shard_count(model: nn.Module) -> int:
    split: Any = next(filter(is_split, model.parameters()), None)
    return 1 if split is None else int(split.device_mesh.size())


@contextmanager
def gathered(layer: Any) -> Iterator[None]:
    layer.unshard()
    try:
        yield
    finally:
        layer.reshard()


def resident_bytes(model: Any) -> int:
    """What the weights and the adapter take on this device."""
    tensors = [each.to_local() if is_split(each) else each for each in (*model.parameters(), *model.buffers())]
    for module in model.modules():
        if state := hasattr(module, "quant_storage") and _quant_state(module):
            tensors += [state.absmax, *([state.state2.absmax] if state.nested else [])]
    return sum(tensor.nbytes for tensor in tensors)


def _quant_state(module: Any) -> Any:
    """FSDP replaces the parameter that carries the state, and then the module has it."""
    return getattr(module.weight, "quant_state", None) or module.quant_state
