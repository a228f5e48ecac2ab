"""Loads a base model once, and makes copies of it that share its weights and each have their own adapter."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch

from lora_ops.loading.assembly import LoadedModel, copy_with_adapter
from lora_ops.loading.hardware import Hardware
from lora_ops.loading.narrowing import gains_by_narrowing, narrow_matrices
from lora_ops.loading.pretrained import Pretrained
from lora_ops.loading.weights import adapted_in_towers, drop_other_modalities, load_base

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class BaseForm(NamedTuple):
    """Says how a base model is held."""

    weight_dtype: torch.dtype
    is_narrowed: bool
    has_towers: bool

    @classmethod
    def for_all(cls, users: Sequence[Pretrained], hardware: Hardware) -> "BaseForm":
        """Return the smallest form that suits each of these adapters."""
        is_narrowed = all(gains_by_narrowing(user, hardware) for user in users)
        return cls(hardware.weight_dtype, is_narrowed, has_towers=any(map(_needs_towers, users)))


def load_shared_base(pretrained: Pretrained, hardware: Hardware, form: BaseForm) -> "PreTrainedModel":
    """Load a base model that never generates itself, and only lends its weights to `load_variant`."""
    model = load_base(replace(pretrained, adapter=None), hardware)
    if not form.has_towers:
        drop_other_modalities(model, pretrained.spec)
    if form.is_narrowed:
        narrow_matrices(model, pretrained.spec)
    return model


def load_variant(
    base: "PreTrainedModel", pretrained: Pretrained, hardware: Hardware, with_adapter: bool = True
) -> LoadedModel:
    """Return a copy of `base` with the adapter's generation config, and with its weights if `with_adapter`."""
    loaded = copy_with_adapter(base, pretrained if with_adapter else replace(pretrained, adapter=None), hardware)
    model = loaded.engine.model
    model.generation_config = pretrained.generation_config(model.generation_config)
    return loaded


def _needs_towers(pretrained: Pretrained) -> bool:
    """Return whether loading the adapter reads a vision or audio tower's weights, as DoRA on that tower does."""
    adapter = pretrained.adapter
    if adapter is None:
        return False
    in_towers = adapted_in_towers(pretrained)
    if adapter.initializes_from_base_weights:
        return bool(in_towers)
    return any(not name.endswith(("lora_A.weight", "lora_B.weight")) for name in in_towers)
