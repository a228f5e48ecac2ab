"""Loading a base model's weights."""

import copy
import hashlib
from collections.abc import Iterable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from lora_ops.architectures.spec import ModelSpec
from lora_ops.engine.budget import free_bytes
from lora_ops.loading.hardware import Hardware
from lora_ops.loading.pretrained import Pretrained
from lora_ops.loading.quantization import (
    finish_quantizing,
    loading_options,
    quantizable_weights,
    quantizing_experts,
)
from lora_ops.memory.setup import NF4_SCALE_BYTES
from mlkit_core.errors import BadInput, Failed
from mlkit_core.units import format_bytes


def build_skeleton(pretrained: Pretrained) -> Any:
    """The model's modules without memory behind them, for the checks that should come before a download."""
    with pretrained.loading("architecture"), torch.device("meta"):
        config = copy.deepcopy(pretrained.config)
        return _auto_class(pretrained.spec).from_config(config, trust_remote_code=pretrained.trust_remote_code)


def load_base(pretrained: Pretrained, hardware: Hardware, memory_limit: int | None = None) -> Any:
    _require_room(pretrained, hardware, memory_limit)
    options = loading_options(pretrained, hardware)
    with pretrained.loading("weights"), quantizing_experts(hardware) as expert_states:
        model, report = _auto_class(pretrained.spec).from_pretrained(
            pretrained.name,
            dtype=hardware.weight_dtype,
            device_map={"": hardware.device},
            use_safetensors=True,
            trust_remote_code=pretrained.trust_remote_code,
            attn_implementation="eager" if pretrained.spec.needs_eager_attention else None,
            output_loading_info=True,
            **options,
        )
    if missing := report["missing_keys"]:
        message = f"{pretrained.name} has no weights for {min(missing)}, which would be left random."
        raise BadInput("bad_model", message, "Give a complete causal language model.")
    model.generation_config = pretrained.generation_config(model.generation_config)
    finish_quantizing(model, hardware, expert_states)
    return model.requires_grad_(False)


def drop_other_modalities(model: Any, spec: ModelSpec) -> None:
    """Free a multimodal model's vision and audio towers, which text never passes through. Adapters on them stay."""
    for name, parameter in model.named_parameters():
        if not _is_language_model(name, spec):
            parameter.requires_grad_(False)
            if "lora_" not in name and "modules_to_save" not in name:
                parameter.data = parameter.new_empty(0)


def frozen_fingerprints(model: Any, spec: ModelSpec) -> list[str]:
    """Hashes of a sample from each frozen weight: of the language model, and of the whole model.

    A checkpoint may hold either, because some multimodal models used to be loaded whole and others not.
    """
    frozen = {name: each for name, each in model.named_parameters() if not each.requires_grad}
    return [_digest(each for name, each in frozen.items() if _is_language_model(name, spec)), _digest(frozen.values())]


def _digest(weights: Iterable[torch.Tensor]) -> str:
    flat = (weight.data.flatten() for weight in weights)
    sample = torch.cat([weight[:: max(1, len(weight) // 61)].float() for weight in flat])
    return hashlib.sha256(sample.cpu().numpy().tobytes()).hexdigest()


def _is_language_model(name: str, spec: ModelSpec) -> bool:
    return not spec.multimodal or f"{spec.backbone}." in name or "lm_head." in name


def _auto_class(spec: ModelSpec) -> Any:
    """A multimodal checkpoint loads as the class that it names, so that its adapter works on that class."""
    return AutoModelForImageTextToText if spec.multimodal else AutoModelForCausalLM


def _require_room(pretrained: Pretrained, hardware: Hardware, memory_limit: int | None) -> None:
    skeleton = build_skeleton(pretrained)
    packed = quantizable_weights(skeleton, hardware) if hardware.quantize == "nf4" else 0
    needed = (skeleton.num_parameters() - packed) * hardware.weight_dtype.itemsize + packed * (0.5 + NF4_SCALE_BYTES)
    available = memory_limit or free_bytes(hardware.device)
    if needed > available:
        raise Failed(
            "does_not_fit",
            f"The weights of {pretrained.name} take {format_bytes(needed)}, "
            f"and {format_bytes(available)} is {'allowed' if memory_limit else 'free'} on {hardware.device}.",
            "Use a smaller model, a 16-bit --dtype, --quantize nf4 where the command has it, or more memory.",
        )
