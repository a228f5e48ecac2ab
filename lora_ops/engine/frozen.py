"""Reads a frozen weight in any of the forms that it may have: dense, in bitsandbytes' 4 bits, or sharded by FSDP2."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from lora_ops.engine.modules import Unsupported
from lora_ops.kernels.grouped import ExpertMatrices
from lora_ops.kernels.interface import Kernels
from lora_ops.kernels.nf4 import dequantize, stack_states

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState
    from bitsandbytes.nn import Linear4bit
    from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class FrozenLinear:
    """Multiplies by a frozen weight, which it fetches for each matmul and never saves, so that it may have any form."""

    weight: Callable[[], Tensor]
    """This returns the dense matrix W, (out, in)."""
    bias: Tensor | None

    def forward(self, x: Tensor, kernels: Kernels, add_to: Tensor | None = None) -> Tensor:
        """Return x·Wᵀ + bias, (tokens, out). If `add_to` is given, the result is added to it in place."""
        y = kernels.add_linear(add_to, x, self.weight())
        if self.bias is not None:
            y.add_(self.bias.to(x.dtype))
        return y

    def backward_input(self, dy: Tensor, kernels: Kernels, add_to: Tensor | None = None) -> Tensor:
        """Return the input's gradient dy·W, (tokens, in). If `add_to` is given, the result is added to it in place."""
        return kernels.add_linear(add_to, dy, self.weight().T)


class QuantizedExperts(nn.Module):
    """Holds a MoE's 3-D weight in NF4, as a torch parametrization. Each expert is quantized on its own."""

    def __init__(self, states: list["QuantState"]) -> None:
        super().__init__()
        self.scales = stack_states(states)

    def forward(self, packed: Tensor) -> Tensor:
        """Dequantize and stack all the experts, as transformers' own forward pass needs them."""
        matrices = ExpertMatrices(packed.data, scales=self.scales)
        return torch.stack([matrices.dense(expert) for expert in range(len(packed))])

    def stand_in(self, device: torch.device) -> nn.Parameter:
        """Return a parameter that has the shape and dtype of the dense weight, and only one element of memory."""
        zero = torch.zeros((), dtype=self.scales.dtype, device=device)
        return nn.Parameter(zero.expand(len(self.scales.absmax), *self.scales.shape), requires_grad=False)


def weight_reader(module: nn.Module) -> Callable[[], Tensor]:
    """Return a function that does the work of `dense_weight`, but asks only once in which form the weight is held."""
    if is_4bit(module):
        return partial(dense_weight, module)
    return lambda: cast(Tensor, module.weight).data


def dense_weight(module: nn.Module) -> Tensor:
    """Return a linear module's matrix, (out, in), which is dequantized if it is held in 4 bits."""
    weight = cast(Tensor, module.weight).data
    if is_4bit(module):
        return dequantize(weight, _quant_state(module))
    return weight


def expert_matrices(experts: nn.Module, name: str, is_transposed: bool) -> ExpertMatrices:
    """Return the stacked parameter `name` of a module as it is held, which may be in NF4."""
    if is_parametrized(experts, name):
        parametrizations = getattr(experts.parametrizations, name)
        quantized: QuantizedExperts = parametrizations[0]
        return ExpertMatrices(parametrizations.original.data, is_transposed, quantized.scales)
    return ExpertMatrices(getattr(experts, name).data, is_transposed)


def is_4bit(module: nn.Module) -> bool:
    """Return whether a module is bitsandbytes' 4-bit linear layer. Raise `Unsupported` for one that cannot train."""
    is_from_bitsandbytes = type(module).__module__.startswith("bitsandbytes.")
    if not (is_from_bitsandbytes and hasattr(module, "quant_storage")):
        return False
    if getattr(_quant_state(module), "packing_format_for_cpu", False):
        raise Unsupported("bitsandbytes has repacked the weights for inference")
    return True


def quant_states(module: nn.Module) -> list["QuantState"]:
    """Return the scales of the 4-bit weights that a module holds itself, and not through a submodule."""
    if isinstance(module, QuantizedExperts):
        return [module.scales]
    if not hasattr(module, "quant_storage"):
        return []
    state = _quant_state(module)
    return [state] if state else []


def is_sharded(layer: nn.Module) -> bool:
    """Return whether FSDP2 manages this module's parameters."""
    return hasattr(layer, "unshard")


def is_dtensor(tensor: Tensor) -> bool:
    """Return whether a tensor is distributed over ranks, without importing torch's distributed tensors."""
    return hasattr(tensor, "to_local")


def shard_count(model: nn.Module) -> int:
    """Return the number of ranks over which a model's weights are sharded, which is 1 if they are whole."""
    for parameter in model.parameters():
        if is_dtensor(parameter):
            return cast("DTensor", parameter).device_mesh.size()
    return 1


def resident_bytes(model: nn.Module) -> int:
    """Return the bytes that the weights and the adapter take on this device."""
    tensors = [_local_shard(tensor) for tensor in (*model.parameters(), *model.buffers())]
    for module in model.modules():
        for state in quant_states(module):
            tensors.append(state.absmax)
            if state.nested:  # With double quantization, the scales have scales of their own.
                tensors.append(state.state2.absmax)
    # A placeholder has a weight's shape, but a storage of only one element.
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


def _local_shard(tensor: Tensor) -> Tensor:
    return cast("DTensor", tensor).to_local() if is_dtensor(tensor) else tensor


def _quant_state(module: "Linear4bit") -> "QuantState":
    """Return a 4-bit module's scales. They are on its weight until FSDP replaces that, and then only on the module."""
    return getattr(module.weight, "quant_state", None) or module.quant_state
