"""Putting a model together for training: its weights, its adapter and mlkit's backpropagation."""

import sys
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from lora_ops.backprop.patch import install_engine
from lora_ops.backprop.reading import is_plain_linear
from lora_ops.choices import Backend, MemoryPolicy
from lora_ops.loading.hardware import Hardware
from lora_ops.loading.weights import (
    add_new_adapter,
    build_skeleton,
    frozen_fingerprint,
    load_adapter,
    load_base,
    lora_config,
)
from lora_ops.memory.host import available_host_bytes
from lora_ops.memory.precision import stored_type
from lora_ops.pretrained import Pretrained
from lora_ops.ranks import Place, own_place
from lora_ops.requests import TrainSettings


class Assembled(NamedTuple):
    model: Any
    hardware: Hardware
    fingerprint: str


def assemble(
    pretrained: Pretrained, settings: TrainSettings, hardware: Hardware, memory_limit: int | None
) -> Assembled:
    place = own_place(settings.nproc)
    sharded = settings.shard and place.ranks > 1
    config = None if pretrained.adapter else lora_config(build_skeleton(pretrained), settings)
    if sharded:
        base = load_base(
            pretrained, replace(hardware, device=torch.device("cpu")), _room_on_host(pretrained, hardware, place)
        )
    else:
        base = load_base(pretrained, hardware, settings.memory_limit)
    if pretrained.adapter:
        model = load_adapter(base, pretrained.adapter, trainable=True)
    else:
        model = add_new_adapter(base, config, settings.seed)
    fingerprint = frozen_fingerprint(model)
    if sharded:
        from lora_ops.loading.sharding import shard_layers

        shard_layers(model, hardware.device)
    return Assembled(model, equip(model, hardware, settings.memory, settings.backend, memory_limit), fingerprint)


def _room_on_host(pretrained: Pretrained, hardware: Hardware, place: Place) -> int:
    """Weights that are used as stored are mapped from their files. Any others, each rank holds a copy of."""
    config = pretrained.config.to_dict()
    as_stored = stored_type(config) == hardware.described()["weight_dtype"] and hardware.quantize == "none"
    return sys.maxsize if as_stored else available_host_bytes() // place.local_ranks


def equip(model: Any, hardware: Hardware, memory: MemoryPolicy, backend: Backend, memory_limit: int | None) -> Hardware:
    """Install the engine, and return the hardware as it is then used."""
    install_engine(model, memory, backend, memory_limit, hardware.dtype)
    fully_fused = model.mlkit_report.path == "fused" and is_plain_linear(model.get_output_embeddings())
    if hardware.weight_dtype == hardware.dtype or fully_fused:
        return hardware
    warnings.warn("The weights are held in float32: only the fused path can widen them as it goes.", stacklevel=2)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(hardware.dtype)
    return hardware.widened()
