"""Reads a PEFT model into a `Decoder`, or says why the fused path does not fit it.

A model is read at every call, so switching, merging or disabling adapters takes effect at once.
"""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from lora_ops.backprop.description import Adapter, Decoder, Layer, Norm, Projection, Unsupported
from lora_ops.backprop.frozen import dense_weight, gathered, is_4bit, is_sharded, is_split
from lora_ops.choices import FUSED_ARCHITECTURES
from lora_ops.kernels.dropout import SEED_LIMIT, Dropout

_LORA_LAYERS = {"peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit"}


def read_decoder(model: Any) -> Decoder:
    """Describe a transformers causal language model, drawing new dropout seeds from torch's generator."""
    config = model.config
    if config.model_type not in FUSED_ARCHITECTURES:
        raise Unsupported(f"the {config.model_type} architecture has no hand-derived backward")
    if config.hidden_act not in ("silu", "swish"):
        raise Unsupported(f"the MLP's activation is {config.hidden_act}")
    if config.attention_dropout:
        raise Unsupported("the model has attention dropout")
    backbone = model.model
    layers = [_read_layer(layer, config) for layer in backbone.layers[: config.num_hidden_layers]]
    if len({layer.attention_norm.weight.device for layer in layers} | {backbone.norm.weight.device}) > 1:
        raise Unsupported("the layers are spread over several devices")
    return Decoder(layers, _read_norm(backbone.norm))


def is_plain_linear(module: nn.Module) -> bool:
    """Whether the module is a frozen, unhooked x·Wᵀ + b, so that its weight may be used in its place."""
    return type(module) is nn.Linear and not _has_hooks(module) and not _is_trainable(module)


def _read_layer(layer: Any, config: Any) -> Layer:
    attention, mlp = layer.self_attn, layer.mlp
    # A sharded layer has FSDP's class and hooks, whose work `gathered` does.
    for module in (attention, mlp) if is_sharded(layer) else (layer, attention, mlp):
        _require_stock(module)
    owners = dict.fromkeys(("q", "k", "v", "o"), attention) | dict.fromkeys(("gate", "up", "down"), mlp)
    window = config.sliding_window if config.model_type == "mistral" else getattr(attention, "sliding_window", None)
    return Layer(
        projections={name: _read_projection(getattr(owner, f"{name}_proj")) for name, owner in owners.items()},
        attention_norm=_read_norm(layer.input_layernorm),
        mlp_norm=_read_norm(layer.post_attention_layernorm),
        q_norm=_read_norm(attention.q_norm) if hasattr(attention, "q_norm") else None,
        k_norm=_read_norm(attention.k_norm) if hasattr(attention, "k_norm") else None,
        head_size=attention.head_dim,
        window=window,
        gathered=partial(gathered, layer) if is_sharded(layer) else nullcontext,
    )


def _read_norm(module: Any) -> Norm:
    if _is_trainable(module) or is_split(module.weight):
        raise Unsupported("a norm's weight is trainable or sharded")
    _require_stock(module)
    return Norm(module.weight, module.variance_epsilon)


def _read_projection(module: Any) -> Projection:
    adapter = None
    if _class_name(module) in _LORA_LAYERS and not _has_hooks(module):
        adapter, module = _read_adapter(module), module.base_layer
    if type(module) is not nn.Linear and not is_4bit(module):
        raise Unsupported(f"a projection is a {_class_name(module)}, or is hooked")
    if _has_hooks(module) or _is_trainable(module):
        raise Unsupported("a projection has a hook, or a trainable weight or bias")
    return Projection(partial(dense_weight, module), module.bias, adapter)


def _class_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _read_adapter(module: Any) -> Adapter | None:
    if module.disable_adapters and module.merged:
        module.unmerge()  # as PEFT's own forward does
    active = [name for name in module.active_adapters if name in module.lora_A]
    if module.disable_adapters or module.merged or not active:
        return None
    if len(active) > 1:
        raise Unsupported("several adapters are active at once")
    name = active[0]
    if name in module.lora_variant:
        variant = "DoRA" if module.use_dora.get(name) else type(module.lora_variant[name]).__name__
        raise Unsupported(f"the adapter uses {variant}")
    a, b, dropout = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
    probability = dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0
    if b.bias is not None or probability == 1 or is_split(a.weight):
        raise Unsupported("the adapter has a bias, drops everything or is sharded")
    mask = Dropout(probability, seed=int(torch.randint(SEED_LIMIT, ()))) if probability else Dropout()
    return Adapter(a.weight, b.weight, float(module.scaling[name]), mask)


def _require_stock(module: nn.Module) -> None:
    if not type(module).__module__.startswith("transformers.models.") or _has_hooks(module):
        raise Unsupported(f"a {type(module).__name__} is custom or hooked")


def _has_hooks(module: nn.Module) -> bool:
    """Whether skipping the module's call would skip someone's code. transformers' own hooks only record outputs."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values(), *module._backward_hooks.values())
    foreign = any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
    return foreign or getattr(getattr(module, "_hf_hook", None), "offload", False)


def _is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
