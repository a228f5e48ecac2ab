"""Loads a base model and its adapters onto one generator."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from lora_ops.inference.generator import Generator
from lora_ops.launch.recorded import image_size_for
from lora_ops.loading.feature_stores import RecentFeatures
from lora_ops.loading.hardware import Hardware, HardwareConfig, choose_hardware
from lora_ops.loading.pretrained import Pretrained
from mlkit_core.errors import BadInput
from mlkit_core.progress import Progress
from session_ops.backends.images import ChatImages
from session_ops.backends.model_cache import KEPT_TOKENS
from session_ops.backends.shared_base import BaseForm, load_shared_base, load_variant
from session_ops.endpoint.served_model import ServedModel


class LoadedModels(NamedTuple):
    """Holds the models that a server offers, by name, and the generator that runs them all."""

    models: dict[str, ServedModel]
    generator: Generator
    hardware: Hardware


def load_models(
    by_name: Mapping[str, Pretrained], config: HardwareConfig, image_size: int | None, progress: Progress
) -> LoadedModels:
    """Load one base model, which is the first of `by_name`, and a variant that shares its weights for each name."""
    base, *_ = by_name.values()
    hardware = _hardware_for_all(list(by_name.values()), config)
    progress.note(f"Loading {base.name}")
    shared = load_shared_base(base, hardware, BaseForm.for_all(list(by_name.values()), hardware))
    variants = {name: load_variant(shared, pretrained, hardware) for name, pretrained in by_name.items()}

    warn_once = cache(progress.warn)
    store = RecentFeatures(base, hardware)
    models = {}
    for name, pretrained in by_name.items():
        engine = variants[name].engine
        engine.image_features = store if base.spec.multimodal else None
        images = ChatImages(pretrained, hardware, store)
        own_size = image_size_for(image_size, pretrained, progress)
        models[name] = ServedModel(name, pretrained, engine.model, images, own_size, warn_once)
    models = _with_one_vocabulary_size(models, progress)
    generator = Generator({name: variants[name] for name in models}, warn_once, kept_tokens=KEPT_TOKENS)
    return LoadedModels(models, generator, hardware)


def _hardware_for_all(models: Sequence[Pretrained], config: HardwareConfig) -> Hardware:
    """Return the hardware with the widest weights that any of the adapters needs."""
    choices = [choose_hardware(config, pretrained.spec, pretrained.lora) for pretrained in models]
    return max(choices, key=lambda hardware: (hardware.weight_dtype.itemsize, hardware.execution.path != "fused"))


def _with_one_vocabulary_size(models: dict[str, ServedModel], progress: Progress) -> dict[str, ServedModel]:
    """Return the models that can share a batch, which those with logits of different widths cannot."""
    base, *adapters = models.values()
    for adapter in adapters[1:]:
        if adapter.vocabulary_size != adapters[0].vocabulary_size:
            message = (
                f"The adapter {adapters[0].name} has {adapters[0].vocabulary_size:,} tokens and {adapter.name} has "
                f"{adapter.vocabulary_size:,}, so they cannot share a batch."
            )
            raise BadInput("invalid_argument", message, "Give each of them a server of its own.")
    if adapters and adapters[0].vocabulary_size != base.vocabulary_size:
        progress.warn("The base model itself is not served, because the adapters have resized its vocabulary.")
        return {adapter.name: adapter for adapter in adapters}
    return models
