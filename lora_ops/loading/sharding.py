"""Spreading the layers' frozen matrices over the ranks, with FSDP2. All else stays whole on each."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from lora_ops.backprop.general import checkpointable_layers
from mlkit_core.errors import BadInput


def shard_layers(model: Any, device: torch.device) -> None:
    """Move a model from the host to `device`, of whose layers only this rank's part ever stays there."""
    layers = checkpointable_layers(model.get_base_model())
    if not layers:
        message = f"The layers of the {model.config.model_type} architecture cannot be told apart for sharding."
        raise BadInput("invalid_argument", message, "Leave --shard out.")
    for module in model.modules():
        if hasattr(module, "quant_storage"):
            # FSDP takes plain parameters, so the module keeps the scales.
            module.quant_state = module.weight.quant_state
            module.quant_state.to(device)
            module.weight = nn.Parameter(module.weight.data, requires_grad=False)
    matrices = {each for layer in layers for each in layer.parameters() if each.ndim > 1 and not each.requires_grad}
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor not in matrices:
            tensor.data = tensor.data.to(device)
    whole = set(model.parameters()) - matrices
    del matrices
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for layer in layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=True, ignored_params=whole)
