"""Shards the layers' frozen matrices over the ranks with FSDP2. Everything else stays whole on every rank."""

import zlib
from collections.abc import Sequence
from typing import cast

import torch
import torch.distributed as dist
from peft import PeftModel
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from lora_ops.engine.frozen import QuantizedExperts, quant_states
from lora_ops.engine.general import checkpointable_layers
from lora_ops.engine.weights.files import bytes_of
from lora_ops.loading.hardware import Hardware
from mlkit_core.errors import BadInput, Failed
from mlkit_core.spelling import flag


def shard_layers(model: PeftModel, hardware: Hardware, shards: int) -> None:
    """Move a model from the host to its device, which keeps only this rank's shard of each layer.

    Each group of `shards` consecutive ranks holds one copy. The weights are frozen, so the groups never exchange them.
    """
    layers = checkpointable_layers(model.get_base_model())
    if not layers:
        message = "The model's layers cannot be told apart for sharding."
        raise BadInput("invalid_argument", message, f"Leave {flag('--shard')} out.")
    _make_4bit_weights_shardable(model, hardware.device)
    unsharded = _move_unsharded_tensors(model, layers, hardware.device)
    expected_checksums = _checksums(layers[0])
    shape = (dist.get_world_size() // shards, shards)
    mesh = init_device_mesh(hardware.device.type, shape, mesh_dim_names=("copy", "shard"))["shard"]
    for layer in layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=True, ignored_params=unsharded)
    _require_exact_gather(layers[0], expected_checksums)


def _make_4bit_weights_shardable(model: PeftModel, device: torch.device) -> None:
    """Turn packed weights into plain float parameters, which FSDP can shard, and move their scales to the device."""
    for module in model.modules():
        for state in quant_states(module):
            state.to(device)
        is_4bit_linear = hasattr(module, "quant_storage")
        if is_4bit_linear:
            # A plain parameter has no place for the scales, so the module keeps them.
            module.quant_state = module.weight.quant_state
            module.weight = _as_float32(module.weight)
        elif _is_parametrization_of_experts(module):
            module.original = _as_float32(module.original)


def _is_parametrization_of_experts(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList) and any(isinstance(child, QuantizedExperts) for child in module)


def _move_unsharded_tensors(model: PeftModel, layers: Sequence[nn.Module], device: torch.device) -> set[nn.Parameter]:
    """Move all but the layers' frozen matrices to the device, and return the parameters that were moved."""
    sharded: set[nn.Parameter] = set()
    for layer in layers:
        sharded.update(weight for name, weight in layer.named_parameters() if _is_shardable(name, weight))
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor not in sharded:
            # Even a CPU needs a copy, because the tensor may be mapped from a file that could change.
            tensor.data = tensor.data.to(device, copy=True)
    return set(model.parameters()) - sharded


def _as_float32(packed: Tensor) -> nn.Parameter:
    """Return the same bytes as float32 values, if they divide evenly, because torch 2.11 cannot shard integers.

    They must not be 16-bit floats. On a GPU, FSDP copies those through float32, which rewrites the bytes of every NaN.
    """
    data = packed.data.view(torch.uint8)
    is_column = data.shape[1] == 1  # A linear module's bytes are a column, and each expert's are a row.
    bytes_per_matrix = len(data) if is_column else data.shape[1]
    if bytes_per_matrix % torch.float32.itemsize == 0:
        data = data.flatten().view(torch.float32)[:, None] if is_column else data.view(torch.float32)
    return nn.Parameter(data, requires_grad=False)


def _checksums(layer: nn.Module) -> dict[str, int]:
    """Return a checksum of the bytes of each matrix that is sharded.

    It is taken of a copy, because FSDP cannot free memory that NumPy has seen.
    """
    return {
        name: zlib.crc32(bytes_of(weight.detach().to("cpu", copy=True).contiguous()))
        for name, weight in layer.named_parameters()
        if _is_shardable(name, weight)
    }


def _require_exact_gather(layer: nn.Module, expected: dict[str, int]) -> None:
    """Raise unless gathering the layer gives back the very bytes that were sharded."""
    fsdp_layer = cast(FSDPModule, layer)  # `fully_shard` has added this class to the layer's.
    fsdp_layer.unshard()
    gathered = _checksums(layer)
    fsdp_layer.reshard()
    if changed := [name for name, checksum in expected.items() if gathered[name] != checksum]:
        message = f"Sharding and gathering changed the first layer's {changed[0]}, so training would be wrong."
        hint = (
            "Check that all machines have the same model. "
            f"Otherwise use {flag('--stream-weights')} in place of {flag('--shard')}."
        )
        raise Failed("sharding_changed_weights", message, hint)


def _is_shardable(name: str, weight: nn.Parameter) -> bool:
    """Return whether the parameter is a frozen floating-point matrix, and not a stack of experts' biases."""
    return weight.ndim > 1 and weight.is_floating_point() and not weight.requires_grad and not name.endswith("bias")
