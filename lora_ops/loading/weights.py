"""Loading the weights, and putting a new or an existing adapter on them."""

import copy
import hashlib
import warnings
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from lora_ops.backprop.budget import free_bytes
from lora_ops.loading.hardware import Hardware
from lora_ops.loading.quantizing import layer_matrices, loading_options, ready_for_training
from lora_ops.memory.setup import NF4_SCALE_BYTES
from lora_ops.pretrained import ADAPTER_WEIGHTS, Adapter, Pretrained, is_out_of_memory
from lora_ops.requests import ALL_LINEAR, TrainSettings
from mlkit_core.errors import BadInput, Failed
from mlkit_core.text import shortened
from mlkit_core.units import format_bytes


def build_skeleton(pretrained: Pretrained) -> Any:
    """The model's modules without memory behind them, for the checks that should come before a download."""
    with pretrained.loading("architecture"), torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(pretrained.config), trust_remote_code=pretrained.trust_remote_code
        )


def load_base(pretrained: Pretrained, hardware: Hardware, memory_limit: int | None = None) -> Any:
    _require_room(pretrained, hardware, memory_limit)
    quantizing = loading_options(pretrained, hardware)
    # Only the eager implementation applies Gemma-2's cap on attention scores.
    capped = getattr(pretrained.config.get_text_config(), "attn_logit_softcapping", None)
    with pretrained.loading("weights"):
        model, report = AutoModelForCausalLM.from_pretrained(
            pretrained.name,
            dtype=hardware.weight_dtype,
            device_map={"": hardware.device},
            use_safetensors=True,
            trust_remote_code=pretrained.trust_remote_code,
            attn_implementation="eager" if capped else None,
            output_loading_info=True,
            **quantizing,
        )
    if missing := report["missing_keys"]:
        message = f"{pretrained.name} has no weights for {min(missing)}, which would be left random."
        raise BadInput("bad_model", message, "Give a complete causal language model.")
    model.generation_config = pretrained.generation_config(model.generation_config)
    ready_for_training(model, hardware)
    return model.requires_grad_(False)


def _require_room(pretrained: Pretrained, hardware: Hardware, memory_limit: int | None) -> None:
    skeleton, quantized = build_skeleton(pretrained), hardware.quantize == "nf4"
    packed = quantized * sum(module.weight.numel() for module in layer_matrices(skeleton).values())
    needed = (skeleton.num_parameters() - packed) * hardware.weight_dtype.itemsize + packed * (0.5 + NF4_SCALE_BYTES)
    available = memory_limit or free_bytes(hardware.device)
    if needed > available:
        raise Failed(
            "does_not_fit",
            f"The weights of {pretrained.name} take {format_bytes(needed)}, "
            f"and {format_bytes(available)} is {'allowed' if memory_limit else 'free'} on {hardware.device}.",
            "Use a smaller model, a 16-bit --dtype, --quantize nf4 where the command has it, or more memory.",
        )


def lora_config(skeleton: Any, settings: TrainSettings) -> Any:
    modules = dict(skeleton.named_modules())
    if settings.targets != [ALL_LINEAR]:
        for target in settings.targets:
            _check_target(target, modules, skeleton)
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=int(settings.alpha) if settings.alpha and settings.alpha.is_integer() else settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=ALL_LINEAR if settings.targets == [ALL_LINEAR] else settings.targets,
        use_rslora=settings.rslora,
        use_dora=settings.dora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in modules.values()),
    )


def add_new_adapter(base: Any, config: Any, seed: int) -> Any:
    torch.manual_seed(seed)
    return get_peft_model(base, config)


def load_adapter(base: Any, adapter: Adapter, trainable: bool) -> Any:
    """PEFT only warns of weights that it could not place; here that is an error."""
    try:
        with warnings.catch_warnings(action="ignore"):
            model = PeftModel.from_pretrained(
                base, str(adapter.folder), is_trainable=trainable, torch_device=str(base.device)
            )
        with safe_open(adapter.folder / ADAPTER_WEIGHTS, framework="pt") as file:
            saved = set(file.keys())
        expected = set(get_peft_model_state_dict(model, save_embedding_layers=False))
        if odd := (expected - saved) | {name for name in saved - expected if "lora_" in name}:
            raise ValueError(f"only one of them has {min(odd)}")
    except (RuntimeError, ValueError, TypeError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        reason = shortened(" ".join(str(error).split()), 240).rstrip(".")
        message = f"The adapter in {adapter.folder} does not load on {base.name_or_path}: {reason}."
        raise BadInput(
            "bad_adapter", message, "Give the model that it was trained on, or leave --model out."
        ) from error
    if narrow := [name for name, each in model.named_parameters() if each.requires_grad and each.element_size() < 4]:
        message = f"The adapter also trains {narrow[0]}, whose updates 16 bits would round away."
        raise BadInput("bad_adapter", message, "Continue it with --dtype float32.")
    model.active_peft_config.base_model_name_or_path = base.name_or_path
    return model


def frozen_fingerprint(model: Any) -> str:
    """A hash of a sample from each frozen weight."""
    frozen = (parameter.data.flatten() for parameter in model.parameters() if not parameter.requires_grad)
    sample = torch.cat([weight[:: max(1, len(weight) // 61)].float() for weight in frozen])
    return hashlib.sha256(sample.cpu().numpy().tobytes()).hexdigest()


def _check_target(target: str, modules: dict[str, Any], skeleton: Any) -> None:
    adaptable = {
        name: module for name, module in modules.items() if isinstance(module, nn.Linear | nn.Embedding | Conv1D)
    }
    matches = [module for name, module in adaptable.items() if name == target or name.endswith(f".{target}")]
    ends = (skeleton.get_input_embeddings(), skeleton.get_output_embeddings())
    if not matches:
        names = sorted({name.rpartition(".")[2] for name, module in adaptable.items() if module not in ends})
        hint = f"Choose from {', '.join(names)}, or use {ALL_LINEAR} alone."
        raise BadInput("unknown_target", f"The model has no linear module named {target}.", hint)
    if getattr(skeleton.config, "tie_word_embeddings", False) and any(module in ends for module in matches):
        message = f"{target} cannot be a target, because the model's head and embeddings share their weights."
        raise BadInput("tied_target", message, "Leave it out of --targets.")
