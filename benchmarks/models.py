"""Builds random models at the widths of real ones, and the adapter that every benchmark trains."""

import copy
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from benchmarks.recipe import RANK
from lora_ops.architectures.presets import PRESETS
from lora_ops.architectures.shallow import shallow_config
from lora_ops.loading.adapters import add_new_adapter


def random_model(
    preset: str, layers: int | list[int], dtype: torch.dtype, device: torch.device, **sizes: int
) -> PreTrainedModel:
    """Build a preset with random weights, and with only its first `layers` layers or those of these indices.

    `sizes` replaces values in the preset's config.
    """
    indices = list(range(layers)) if isinstance(layers, int) else layers
    config = AutoConfig.for_model(**shallow_config(PRESETS[preset].config, indices) | sizes)
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def llama_8b(layers: int, dtype: torch.dtype, device: torch.device, **sizes: int) -> PreTrainedModel:
    """Build the first layers of Llama-3.1-8B, with random weights."""
    return random_model("LLAMA_3_1_8B", layers, dtype, device, **sizes)


def with_adapter(base: PreTrainedModel, dropout: float = 0.0) -> PeftModel:
    """Add an adapter to every linear layer, and return the model in training mode."""
    lora = LoraConfig(r=RANK, lora_dropout=dropout, target_modules="all-linear", task_type="CAUSAL_LM")
    model = add_new_adapter(base, lora, seed=0).train()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # If B stayed at zero, A would have no gradient.
            torch.nn.init.normal_(parameter, std=0.01)
    return model


def sharing_parameters(model: PeftModel) -> PeftModel:
    """Return a copy of the model's modules that uses the same parameter tensors, and so takes almost no memory."""
    already_copied = {id(parameter): parameter for parameter in model.parameters()}
    return copy.deepcopy(model, memo=already_copied)


def gradient(model: torch.nn.Module) -> torch.Tensor:
    """Return the gradients of all the trainable parameters as one vector."""
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])


def save_small_adapter(name: str, folder: Path, seed: int = 0) -> PeftModel:
    """Save a random adapter that changes the named model's replies a little, and return the adapted model."""
    torch.manual_seed(seed)
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")).eval()
    for parameter_name, parameter in model.named_parameters():
        if "lora_B" in parameter_name:
            torch.nn.init.normal_(parameter, std=0.002)
    model.save_pretrained(folder)
    return model
