"""Puts a LoRA adapter on a base model with PEFT. The adapter is either new or loaded from a folder."""

import re
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from peft.tuners.lora import model as peft_lora
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lora_ops.architectures.lora import ALL_LINEAR, LoraSpec, tied_target, unknown_target
from lora_ops.architectures.spec import ModelSpec
from lora_ops.failures import is_out_of_memory
from lora_ops.loading.acceptance import use_unquantized_hint
from lora_ops.loading.adapter_files import PEFT_PREFIX, Adapter, renamed
from lora_ops.loading.expert_updates import apply_updates_to_quantized_experts
from lora_ops.loading.quantization import experts_as_parameters
from lora_ops.loading.weights import is_language_model
from lora_ops.overrides import overriding
from mlkit_core.errors import BadInput, first_line
from mlkit_core.spelling import flag
from mlkit_core.text import shortened


def lora_config(
    skeleton: PreTrainedModel, spec: ModelSpec, lora: LoraSpec, token_ids: list[int] | None = None
) -> LoraConfig:
    """Return PEFT's config for a new adapter, or raise if the model lacks one of its targets.

    `skeleton` may be on the meta device. `token_ids` are the rows of the embeddings and the head to train as well.
    """
    alpha = 2 * lora.rank if lora.alpha is None else lora.alpha
    if alpha == int(alpha):
        alpha = int(alpha)  # adapter_config.json then says 16 and not 16.0.
    targets = _targets_by_spec(spec, lora, alpha) if spec.exact else _targets_by_name(skeleton, spec, lora)
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=alpha,
        lora_dropout=lora.dropout,
        use_rslora=lora.rslora,
        use_dora=lora.dora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in skeleton.modules()),
        trainable_token_indices=_trainable_tokens(skeleton, spec, token_ids) if token_ids else None,
        **targets,
    )


def _targets_by_spec(spec: ModelSpec, lora: LoraSpec, alpha: float) -> dict[str, Any]:
    """Return the arguments of `LoraConfig` that select the targets, for a family that mlkit knows."""
    lora.check_targets(spec)
    linears = dict(spec.named_linears(vocabulary=True))
    has_parameter_weights = any(linear.is_parameter for linear in linears.values())
    if not spec.multimodal and not has_parameter_weights:
        if lora.targets == [ALL_LINEAR]:
            return {"target_modules": ALL_LINEAR}
        if ALL_LINEAR not in lora.targets:
            return {"target_modules": lora.targets}

    # The targets get their full names. PEFT would find a short one in the vision tower too, or apply it to the experts.
    ranks = lora.ranks(spec)
    parameters = [name for name in ranks if linears[name].is_parameter]
    # A parameter that holds both the gate and the up projection gets twice the rank and twice the alpha.
    doubled_names = {name.rpartition(".")[2] for name in parameters if ranks[name] != lora.rank}
    doubled_patterns = [rf".*\.{re.escape(name)}" for name in doubled_names]
    return {
        "target_modules": [name for name in ranks if name not in parameters],
        "target_parameters": parameters or None,
        "rank_pattern": dict.fromkeys(doubled_patterns, 2 * lora.rank),
        "alpha_pattern": dict.fromkeys(doubled_patterns, 2 * alpha),
    }


def _targets_by_name(skeleton: PreTrainedModel, spec: ModelSpec, lora: LoraSpec) -> dict[str, Any]:
    """Return the arguments of `LoraConfig` that select the targets, for a family that mlkit does not know.

    The model's own modules say which targets exist.
    """
    if lora.targets == [ALL_LINEAR] and not spec.multimodal:
        return {"target_modules": ALL_LINEAR}
    adaptable_types = (nn.Linear, nn.Embedding, Conv1D)
    modules = {name: module for name, module in skeleton.named_modules() if isinstance(module, adaptable_types)}
    modules = {name: module for name, module in modules.items() if is_language_model(f"{name}.", spec)}
    vocabulary = vocabulary_modules(skeleton)
    inner_names = [name for name in modules if name not in vocabulary]
    is_tied = getattr(skeleton.config, "tie_word_embeddings", False)
    for target in lora.targets:
        matches = [name for name in modules if f".{name}".endswith(f".{target}")]
        if not matches and target != ALL_LINEAR:
            raise unknown_target(target, (name.rpartition(".")[2] for name in inner_names))
        if is_tied and any(name in vocabulary for name in matches):
            raise tied_target(target)

    targets = [target for target in lora.targets if target != ALL_LINEAR]
    if spec.multimodal:  # PEFT would find a short name in the vision tower too.
        targets = [name for name in modules if any(f".{name}".endswith(f".{target}") for target in targets)]
    if ALL_LINEAR in lora.targets:
        targets += [name for name in inner_names if not isinstance(modules[name], nn.Embedding)]
    return {"target_modules": targets}


def _trainable_tokens(
    skeleton: PreTrainedModel, spec: ModelSpec, token_ids: list[int]
) -> list[int] | dict[str, list[int]]:
    """Return the `trainable_token_indices` that train these tokens in both the embeddings and the head."""
    if spec.tied_embeddings:  # PEFT then ties the head's rows to those of the embeddings.
        return token_ids
    return dict.fromkeys(vocabulary_modules(skeleton), token_ids)


def vocabulary_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the input embeddings and the head, by their names."""
    embeddings_and_head = (model.get_input_embeddings(), model.get_output_embeddings())
    return {name: module for name, module in model.named_modules() if module in embeddings_and_head}


def add_new_adapter(base: PreTrainedModel, config: LoraConfig, seed: int) -> PeftModel:
    """Return the base model with a trainable adapter, whose initial values depend only on the seed."""
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Unsupported layer type")  # PEFT says this of every MoE parameter.
        try:
            return _peft_model(base, config)
        except (ValueError, TypeError, ImportError) as error:
            if not getattr(base, "is_quantized", False):
                raise
            message = f"PEFT cannot put this adapter on the model's quantized layers: {first_line(error)}."
            raise BadInput("bad_model", shortened(message, 400), use_unquantized_hint()) from error


def _peft_model(base: PreTrainedModel, config: LoraConfig) -> PeftModel:
    """Call `get_peft_model`, with the adjustments that mlkit's quantized experts need."""
    with _skipping_needless_bitsandbytes_import(base), experts_as_parameters(base):
        model = get_peft_model(base, config)
    apply_updates_to_quantized_experts(model)
    return model


def _skipping_needless_bitsandbytes_import(base: PreTrainedModel) -> AbstractContextManager[None]:
    """Keep PEFT from importing bitsandbytes, which takes seconds, unless the model is quantized with it.

    PEFT reads the same two attributes before it wraps a layer of bitsandbytes, so the adapter is the same either way.
    """
    if getattr(base, "is_loaded_in_4bit", False) or getattr(base, "is_loaded_in_8bit", False):
        return nullcontext()
    return overriding(peft_lora, is_bnb_available=lambda: False, is_bnb_4bit_available=lambda: False)


def load_adapter(base: PreTrainedModel, spec: ModelSpec, adapter: Adapter, trainable: bool) -> PeftModel:
    """Return the base model with a saved adapter on it, or raise if the adapter does not fit the model."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tensors = {renamed(key, spec): tensor for key, tensor in adapter.read_tensors().items()}
            unused = _unused_tensors(base, tensors)
            tensors = {key: tensor for key, tensor in tensors.items() if key not in unused}
            _resize_embeddings(base, adapter)
            model = _peft_model(base, _saved_config(base, spec, adapter, tensors, trainable))
            _set_adapter_weights(model, tensors)
    except (RuntimeError, ValueError, TypeError, KeyError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        reason = shortened(" ".join(str(error).split()), 240).rstrip(".")
        message = f"The adapter in {adapter.folder} does not load on {base.name_or_path}: {reason}."
        hint = f"Give the model that it was trained on, or leave {flag('--model')} out."
        raise BadInput("bad_adapter", message, hint) from error
    if unused:
        warnings.warn(
            f"{len(unused)} of the adapter's tensors are unused, such as {min(unused).removeprefix(PEFT_PREFIX)}. "
            "They adapt modules that the model never runs, like K and V in a layer that reuses another layer's.",
            stacklevel=1,
        )
    if not trainable:
        return model.requires_grad_(False).eval()
    _require_no_16_bit_training(model)
    return model


def _set_adapter_weights(model: PeftModel, tensors: dict[str, Tensor]) -> None:
    """Copy the saved tensors into the model. PEFT only warns of a missing or extra LoRA weight, and this raises."""
    report = set_peft_model_state_dict(model, tensors)
    missing = [key for key in report.missing_keys if ".default" in key and "lora_" in key]
    unexpected = [key for key in report.unexpected_keys if "lora_" in key]
    if missing or unexpected:
        example = min(missing + unexpected).replace(".default", "")
        raise ValueError(f"only one of them has {example}")


def _require_no_16_bit_training(model: PeftModel) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.element_size() < torch.float32.itemsize:
            message = f"The adapter also trains {name}, and 16 bits would round its updates away."
            raise BadInput("bad_adapter", message, f"Continue it with {flag('--dtype', 'float32')}.")


def _unused_tensors(base: PreTrainedModel, tensors: dict[str, Tensor]) -> set[str]:
    """Return the keys that adapt a module which checkpoints have, and which transformers leaves out on purpose."""
    modules = dict(base.named_modules())
    ignored_patterns = _ignored_checkpoint_keys(base)
    unused = set()
    for key in tensors:
        module_name = _adapted_module(key)
        if module_name is None or module_name in modules:
            continue
        if any(re.search(pattern, f"{module_name}.weight") for pattern in ignored_patterns):
            unused.add(key)
    return unused


def _ignored_checkpoint_keys(base: PreTrainedModel) -> set[str]:
    """Return patterns for the checkpoint keys that transformers skips. It lists them in a private attribute."""
    patterns: set[str] = set()
    for module in base.modules():
        patterns.update(getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ())
    return patterns


def _adapted_module(key: str) -> str | None:
    """Return the name of the module that an adapter's tensor adapts, or None if it is not a LoRA tensor."""
    module_name, separator, _ = key.removeprefix(PEFT_PREFIX).partition(".lora_")
    return module_name if separator else None


def _resize_embeddings(base: PreTrainedModel, adapter: Adapter) -> None:
    """Make room for an adapter's added tokens. It brings either whole embeddings, or only the rows that it trains."""
    token_ids = adapter.config.get("trainable_token_indices") or []
    if isinstance(token_ids, dict):  # Each module has a list of its own.
        token_ids = [token_id for module_ids in token_ids.values() for token_id in module_ids or ()]
    rows = base.get_input_embeddings().num_embeddings
    needed_rows = adapter.embedding_rows or max(rows, max(token_ids, default=0) + 1)
    if needed_rows != rows:
        base.resize_token_embeddings(needed_rows, mean_resizing=False)


def _saved_config(
    base: PreTrainedModel, spec: ModelSpec, adapter: Adapter, tensors: dict[str, Tensor], trainable: bool
) -> LoraConfig:
    """Return the adapter's saved config, adjusted to the model that it is being loaded on."""
    config = LoraConfig.from_pretrained(str(adapter.folder))
    config.inference_mode = not trainable
    config.base_model_name_or_path = base.name_or_path
    were_tensors_renamed = any(key not in adapter.shapes for key in tensors)
    if spec.multimodal or were_tensors_renamed:
        _take_targets_from_tensors(config, base, spec, tensors)
    return config


def _take_targets_from_tensors(
    config: LoraConfig, base: PreTrainedModel, spec: ModelSpec, tensors: dict[str, Tensor]
) -> None:
    """Make the config target exactly the modules that the adapter has tensors for.

    Its own targets were written for one model class, and may mean other modules on this one.
    """
    adapted = {_adapted_module(key) for key in tensors}
    adaptable = {name for name, module in base.named_modules() if _is_linear_or_leaf(module)}
    # The modules that hold a MoE's experts are reached through `target_parameters` instead.
    parameter_owners = {name.rpartition(".")[0] for name, linear in spec.named_linears() if linear.is_parameter}
    config.target_modules = (adapted & adaptable) - parameter_owners
    config.exclude_modules = None
    config.layers_to_transform = None
    config.layers_pattern = None
    config.target_parameters = [renamed(name, spec) for name in config.target_parameters or ()] or None
    config.rank_pattern = {renamed(name, spec): rank for name, rank in config.rank_pattern.items()}
    config.alpha_pattern = {renamed(name, spec): alpha for name, alpha in config.alpha_pattern.items()}


def _is_linear_or_leaf(module: nn.Module) -> bool:
    return hasattr(module, "in_features") or not list(module.children())
