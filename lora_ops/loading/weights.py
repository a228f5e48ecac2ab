"""Loads a base model's weights into memory with transformers, and takes fingerprints of them."""

import copy
import hashlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
    modeling_utils,
)

from lora_ops.architectures.spec import ModelSpec
from lora_ops.engine.budget import free_bytes
from lora_ops.engine.weights.files import StoredTensor
from lora_ops.kernels import flash_linear_attention
from lora_ops.loading.acceptance import require_no_unread_scales, warn_of_dequantizing
from lora_ops.loading.adapter_files import renamed
from lora_ops.loading.hardware import Hardware
from lora_ops.loading.prequantized import finish_prequantized
from lora_ops.loading.pretrained import Pretrained
from lora_ops.loading.quantization import (
    NF4_BYTES_PER_VALUE,
    count_quantizable_values,
    finish_quantizing,
    loading_options,
    quantizing_experts,
)
from lora_ops.overrides import overriding
from mlkit_core.errors import BadInput, Failed
from mlkit_core.spelling import flag
from mlkit_core.units import format_bytes

SAMPLED_VALUES = 61
"""About this many of each weight's values go into a fingerprint. Checkpoints store those, so it cannot change."""


def build_skeleton(pretrained: Pretrained) -> PreTrainedModel:
    """Return the model on the meta device, for the checks that should come before its weights are downloaded."""
    pretrained.require_loadable()
    with pretrained.loading("architecture"), torch.device("meta"), hiding_unusable_gpu_kernels():
        config = _with_default_attention(pretrained.config)
        skeleton = _auto_class(pretrained.spec).from_config(config, trust_remote_code=pretrained.trust_remote_code)
        if pretrained.spec.multimodal:
            skeleton.get_submodule(pretrained.spec.backbone)  # This raises if the language model is elsewhere.
    return skeleton


@contextmanager
def hiding_unusable_gpu_kernels() -> Iterator[None]:
    """Keep transformers from finding flash-linear-attention within the block, on a machine where it cannot run.

    Qwen3.5's code imports that library, which takes seconds and warns. transformers 5.17 would even call it on a CPU.
    """
    if flash_linear_attention.runs_here() or "fla" in sys.modules:
        yield
        return
    sys.modules["fla"] = None  # type: ignore[assignment]  # Python takes None to mean that there is no such module.
    try:
        yield
    finally:
        del sys.modules["fla"]


def _with_default_attention(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return a copy of the config without its private choice of attention, which may need a library that is absent."""
    config = copy.deepcopy(config)
    config._attn_implementation = None
    return config


def load_base(
    pretrained: Pretrained, hardware: Hardware, memory_limit: int | None = None, *, map_files: bool = False
) -> PreTrainedModel:
    """Load the whole model. With `map_files`, weights that a CPU uses as they are stored stay mapped from the files."""
    skeleton = build_skeleton(pretrained)
    _require_room(pretrained, skeleton, hardware, memory_limit)
    options = loading_options(pretrained, hardware, skeleton)
    storage = pretrained.spec.storage
    warn_of_dequantizing(storage)
    with pretrained.loading("weights"), quantizing_experts(hardware) as expert_states, ExitStack() as stack:
        if hardware.quantize == "nf4":
            stack.enter_context(_without_dense_preallocation())
        if hardware.device.type == "cpu" and not map_files:
            stack.enter_context(_reading_instead_of_mapping())
        model, report = _auto_class(pretrained.spec).from_pretrained(
            pretrained.name,
            revision=pretrained.commit,
            dtype=hardware.weight_dtype,
            device_map={"": hardware.device},
            use_safetensors=True,
            trust_remote_code=pretrained.trust_remote_code,
            attn_implementation=attention_implementation(pretrained.spec),
            output_loading_info=True,
            **options,
        )
    require_no_unread_scales(pretrained.name, _unread_tensors(model, report))
    if missing := report["missing_keys"]:
        raise missing_weights(pretrained.name, min(missing))
    model.generation_config = pretrained.generation_config(model.generation_config)
    finish_prequantized(model, storage, hardware.weight_dtype)
    finish_quantizing(model, hardware, expert_states)
    return model.requires_grad_(False)


def _unread_tensors(model: PreTrainedModel, report: Mapping[str, Any]) -> list[str]:
    """Return the stored tensors that belong to one of the model's modules, and that transformers did not use."""
    modules = dict(model.named_modules())

    def owner(name: str) -> str:
        """Return a tensor's module. The files hold a MoE's experts one by one, and the model holds them in one."""
        return re.sub(r"(?<=experts)\.\d+\.\w+$", "", name.rpartition(".")[0])

    return [name for name in report["unexpected_keys"] if owner(name) in modules]


def attention_implementation(spec: ModelSpec) -> str | None:
    """Return the `attn_implementation` to load with. None leaves the choice to transformers."""
    return "eager" if spec.needs_eager_attention else None


def missing_weights(model_name: str, parameter_name: str) -> BadInput:
    """Return the error for a checkpoint that lacks one of the model's parameters."""
    message = f"{model_name} has no weights for {parameter_name}, which would be left random."
    return BadInput("bad_model", message, "Give a complete causal language model.")


@contextmanager
def _without_dense_preallocation() -> Iterator[None]:
    """Keep transformers from taking the memory that the weights would need if they were not quantized.

    It does not know that mlkit quantizes a MoE's experts. So it would reserve room on the GPU for them in 16 bits, and
    its loading threads would read them faster than they are quantized.
    """
    with (
        overriding(modeling_utils, caching_allocator_warmup=lambda *_, **__: None),
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
    ):
        yield


def _reading_instead_of_mapping() -> AbstractContextManager[None]:
    """Make transformers read the files and not map them.

    A CPU would go on using the mapped memory, so a file that changed during a run would change the weights, and one
    that was truncated would kill the process.
    """

    def open_for_reading(*arguments: Any, **options: Any) -> Any:
        options["backend"] = "pread"
        return safe_open(*arguments, **options)

    return overriding(modeling_utils, safe_open=open_for_reading)


def adapted_in_towers(pretrained: Pretrained) -> list[str]:
    """Return the names of the adapter's tensors that belong to a vision or audio tower. Without one, there are none."""
    spec = pretrained.spec
    names = pretrained.adapter.shapes if pretrained.adapter else ()
    return [name for name in names if not is_language_model(renamed(name, spec), spec)]


def drop_other_modalities(model: nn.Module, spec: ModelSpec) -> None:
    """Free a multimodal model's towers, since images go through a copy of their own. Adapters on them stay."""
    for name, parameter in model.named_parameters():
        if not is_language_model(name, spec):
            parameter.requires_grad_(False)
            belongs_to_adapter = "lora_" in name or "modules_to_save" in name
            if not belongs_to_adapter:
                parameter.data = parameter.new_empty(0)


def frozen_fingerprints(
    model: nn.Module, spec: ModelSpec, unread: Mapping[Tensor, StoredTensor] | None = None
) -> list[str]:
    """Return hashes of a sample from each frozen weight: of the language model, and of the whole model.

    A checkpoint may hold either, because some multimodal models used to be loaded whole and others not. A weight in
    `unread` is sampled in its file, so a model has the same fingerprints whether it is streamed or not.
    """
    unread = unread or {}
    frozen = {name: weight for name, weight in model.named_parameters() if not weight.requires_grad}
    samples = {name: _sample(weight, unread.get(weight)) for name, weight in frozen.items()}
    language_model_samples = [sample for name, sample in samples.items() if is_language_model(name, spec)]
    return [_digest(language_model_samples), _digest(list(samples.values()))]


def _sample(weight: Tensor, source: StoredTensor | None) -> Tensor:
    """Return evenly spaced values of a weight as a float32 vector, from its file if `source` is given."""
    stride = max(1, weight.numel() // SAMPLED_VALUES)
    if source:
        return source.read_runs(range(0, source.numel, stride), 1).flatten().float()
    if type(weight.data).__module__.startswith("torchao."):  # Its quantized tensors cannot be flattened.
        weight = weight.dequantize()
    return weight.data.flatten()[::stride].float().cpu()


def _digest(samples: list[Tensor]) -> str:
    return hashlib.sha256(torch.cat(samples).numpy().tobytes()).hexdigest()


def is_language_model(name: str, spec: ModelSpec) -> bool:
    """Return whether a parameter belongs to the language model, and not to a vision or audio tower."""
    return not spec.multimodal or f"{spec.backbone}." in name or "lm_head." in name


def _auto_class(spec: ModelSpec) -> Any:
    """Return the class to load with. A multimodal checkpoint keeps its own, so that its adapter works there."""
    return AutoModelForImageTextToText if spec.multimodal else AutoModelForCausalLM


def _require_room(
    pretrained: Pretrained, skeleton: PreTrainedModel, hardware: Hardware, memory_limit: int | None
) -> None:
    """Raise if the weights alone need more than the memory limit, or than the device has free."""
    quantized_values = count_quantizable_values(skeleton, hardware) if hardware.quantize == "nf4" else 0
    dense_values = skeleton.num_parameters() - quantized_values
    needed = dense_values * hardware.weight_dtype.itemsize + quantized_values * NF4_BYTES_PER_VALUE
    available = memory_limit or free_bytes(hardware.device)
    if needed <= available:
        return
    message = (
        f"The weights of {pretrained.name} take {format_bytes(needed)}, "
        f"and {format_bytes(available)} is {'allowed' if memory_limit else 'free'} on {hardware.device}."
    )
    hint = (
        f"Use a smaller model, a 16-bit {flag('--dtype')}, {flag('--quantize', 'nf4')} where the command has it, "
        f"or more memory. On the fused path, train, eval and predict can also use {flag('--stream-weights')}."
    )
    raise Failed("does_not_fit", message, hint)
