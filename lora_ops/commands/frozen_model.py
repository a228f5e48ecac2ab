"""Loads a model that is not trained, for `optimize eval` and `optimize predict`."""

from dataclasses import replace

from lora_ops.architectures.lora import LoraSpec
from lora_ops.engine.images import FeatureStore
from lora_ops.loading.assembly import Recipe, load_for_evaluation
from lora_ops.loading.hardware import Hardware
from lora_ops.loading.pretrained import Pretrained
from lora_ops.model.local import LocalModel
from lora_ops.model.replica import Replica
from lora_ops.training.memory_fit import Workload, fit_for_evaluation
from mlkit_core.progress import Progress


def load_frozen_model(
    pretrained: Pretrained, hardware: Hardware, work: Workload, image_features: FeatureStore | None, progress: Progress
) -> LocalModel:
    """Load the model and its adapter, and stream the weights if the work asks for that or does not fit otherwise."""
    # Dropout is off in an evaluation, and the base model alone has no adapted matrices.
    lora = replace(pretrained.lora or LoraSpec(targets=[]), dropout=0.0)
    fit = fit_for_evaluation(Recipe(pretrained=pretrained, hardware=hardware, lora=lora), work, progress)
    loaded = load_for_evaluation(pretrained, hardware, fit.streaming, progress, only_generates=not work.examples)
    loaded.engine.image_features = image_features
    return LocalModel(Replica(loaded, fit.limits), progress.warn)
