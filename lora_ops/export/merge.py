"""Folding an adapter into its base model."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from lora_ops.choices import DType, Quantization
from lora_ops.export.base_files import CARRIED_FILES, carry_over_base_files
from lora_ops.export.model_card import write_model_card
from lora_ops.failures import translating_oom_errors
from lora_ops.inference.generation import stop_token_ids
from lora_ops.loading.adapter_files import TOKENIZER_FILES
from lora_ops.loading.adapters import load_adapter
from lora_ops.loading.hardware import HardwareConfig, choose_hardware
from lora_ops.loading.pretrained import Pretrained
from lora_ops.loading.quantization import dequantize_in_place
from lora_ops.loading.weights import load_base
from mlkit_core.files import staged
from mlkit_core.store.run_file import recorded_run

_WEIGHT_FILES = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")


class Merged(NamedTuple):
    untied_embeddings: bool
    quantize: Quantization
    stop_ids: list[int]


def save_merged(pretrained: Pretrained, output: Path, dtype: DType, quantize: Quantization) -> Merged:
    """With `quantize`, the adapter is merged into the values that the 4-bit weights stand for."""
    config = HardwareConfig(device="cpu", dtype=dtype, quantize=quantize)
    hardware = choose_hardware(config, pretrained.spec, pretrained.lora)
    with translating_oom_errors():
        base = load_base(pretrained, hardware)
        if hardware.quantize == "nf4":  # merged back into 4 bits, the update would be rounded away
            dequantize_in_place(base, hardware.dtype)
        merged, untied = base, False
        if pretrained.adapter:
            model = load_adapter(base, pretrained.spec, pretrained.adapter, trainable=False)
            untied = _untie_if_adapted(model.get_base_model())
            merged = model.merge_and_unload(safe_merge=True)
    _forget_quantizer(merged)
    with staged(output, superseded=(*_WEIGHT_FILES, *TOKENIZER_FILES, *CARRIED_FILES)) as staging:
        merged.save_pretrained(staging)
        pretrained.tokenizer.save_pretrained(staging)
        carry_over_base_files(pretrained, merged, staging)
        if adapter := pretrained.adapter:
            kind = {"merged": True, "multimodal": pretrained.spec.multimodal}
            write_model_card(
                staging, output, pretrained.name, adapter.settings, recorded_run(adapter.folder).figures, **kind
            )
    return Merged(untied, hardware.quantize, stop_token_ids(merged.generation_config, pretrained.tokenizer))


def _forget_quantizer(model: Any) -> None:
    """Or transformers would save the dense weights as if they were still quantized."""
    if vars(model).pop("hf_quantizer", None):
        for name in ("is_quantized", "quantization_method", "_weight_conversions"):
            vars(model).pop(name, None)
        vars(model.config).pop("quantization_config", None)


def _untie_if_adapted(model: Any) -> bool:
    """Merging into one of two tied matrices would change both, and loading would tie them again."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    adapted = any(type(module).__module__.startswith("peft.") for module in (embeddings, head))
    if not adapted or not getattr(model.config, "tie_word_embeddings", False):
        return False
    for module in head.modules():
        if isinstance(module, torch.nn.Linear) and module.weight.shape == embeddings.weight.shape:
            module.weight = torch.nn.Parameter(module.weight.detach().clone(), requires_grad=False)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return True
