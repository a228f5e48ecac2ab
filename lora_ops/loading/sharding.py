"""Sharding the layers' frozen matrices over the ranks, with FSDP2. All else stays whole on each."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from lora_ops.engine.frozen import QuantizedExperts, quant_states
from lora_ops.engine.general import checkpointable_layers
from lora_ops.loading.hardware import Hardware
from mlkit_core.errors import BadInput


def shard_layers(model: Any, hardware: Hardware) -> None:
    """Move a model from the host to its device, where only this rank's part of each layer ever stays."""
    device, layers = hardware.device, checkpointable_layers(model.get_base_model())
    if not layers:
        raise BadInput(
            "invalid_argument", "The model's layers cannot be told apart for sharding.", "Leave --shard out."
        )
    for module in model.modules():
        for state in quant_states(module):
            state.to(device)
        if hasattr(module, "quant_storage"):
            # FSDP takes plain parameters, so the module keeps the scales.
            module.quant_state = module.weight.quant_state
            module.weight = _as_float_storage(module.weight, hardware.weight_dtype)
        elif isinstance(module, nn.ModuleList) and any(isinstance(each, QuantizedExperts) for each in module):
            module.original = _as_float_storage(module.original, hardware.weight_dtype)
    matrices = {each for layer in layers for name, each in layer.named_parameters() if _is_shardable(name, each)}
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor not in matrices:
            tensor.data = tensor.data.to(device)
    whole = set(model.parameters()) - matrices
    del matrices
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for layer in layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=True, ignored_params=whole)


def _as_float_storage(packed: Any, dtype: torch.dtype) -> nn.Parameter:
    """The same bytes as floats, if they divide evenly. torch 2.11 cannot shard integers, and only copies the bytes."""
    data = packed.data.view(torch.uint8)
    is_column = data.shape[1] == 1  # as a linear module's is; experts have a row each
    if (len(data) if is_column else data.shape[1]) % dtype.itemsize == 0:
        data = data.flatten().view(dtype)[:, None] if is_column else data.view(dtype)
    return nn.Parameter(data, requires_grad=False)


def _is_shardable(name: str, weight: nn.Parameter) -> bool:
    return weight.ndim > 1 and weight.is_floating_point() and not weight.requires_grad and not name.endswith("bias")
