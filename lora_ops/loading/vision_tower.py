"""Loads a model's vision tower without its language model, and runs images through it."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lora_ops.data.images import Image
from lora_ops.data.records import InvalidRow
from lora_ops.engine.images import ImageFeatures, takes_features
from lora_ops.loading.hardware import Hardware
from lora_ops.loading.image_processor import ImageProcessor
from lora_ops.loading.model_files import UnreadableInParts, WeightFiles
from lora_ops.loading.placeholders import build_with_placeholders
from lora_ops.loading.pretrained import Pretrained
from lora_ops.loading.weights import adapted_in_towers, build_skeleton, is_language_model, load_base
from mlkit_core.errors import BadInput, Failed, first_line
from mlkit_core.spelling import command, flag

_READ_OUTPUTS = ("pooler_output", "deepstack_features")
"""A language model reads these of the tower's outputs. Only Qwen3-VL has the second."""


class VisionTower:
    """Holds the frozen tower and its projector, in the compute dtype and never quantized."""

    def __init__(self, pretrained: Pretrained, hardware: Hardware) -> None:
        self._hardware = hardware
        self._model = _load_tower(replace(pretrained, adapter=None), hardware).base_model

    @torch.no_grad()
    def features_of(self, image: Image, processor: ImageProcessor) -> ImageFeatures:
        try:
            inputs = processor.inputs_for(image)
        except InvalidRow as problem:
            raise BadInput("bad_image", f"Cannot go on, because {problem}.", "Run the command again.") from None
        taken = inspect.signature(self._model.get_image_features).parameters
        arguments = {name: self._on_device(value) for name, value in inputs.items() if name in taken}
        try:
            output = self._model.get_image_features(**arguments, return_dict=True)
        except (IndexError, ValueError) as error:
            width, height = image.size
            message = f"The vision tower cannot take the image {image.source.name}, of {width} x {height} pixels"
            raise BadInput("bad_image", f"{message} ({first_line(error)}).", "Crop it, or remove its row.") from error
        features = ImageFeatures(
            tower_output={name: _on_host(output[name]) for name in _READ_OUTPUTS if output.get(name) is not None},
            shape_inputs={name: inputs[name] for name in arguments if not name.startswith("pixel")},
        )
        _require_usable(features, image)
        return features

    def _on_device(self, value: Tensor) -> Tensor:
        return value.to(self._hardware.device, self._hardware.dtype if value.is_floating_point() else None)


def require_can_see(pretrained: Pretrained, hardware: Hardware) -> None:
    """Refuse a model and an adapter that would not get the same result from features that were computed beforehand."""
    if hardware.execution.path != "fused" and not takes_features(build_skeleton(pretrained)):
        message = f"transformers' code for {pretrained.name} cannot be given the features of an image."
        raise BadInput("bad_model", message, "Upgrade transformers, or use a model that mlkit's fused path covers.")
    adapter = pretrained.adapter
    in_tower = adapted_in_towers(pretrained)
    if adapter is None or not in_tower:
        return
    # Training on text alone leaves the B matrices of a tower at zero.
    tensors = adapter.read_tensors()
    if any("lora_A" not in name and tensors[name].any() for name in in_tower):
        message = f"The adapter in {adapter.folder} changes the vision tower, which mlkit keeps frozen."
        hint = f"Merge it with {command('optimize merge')}, and give the result as {flag('--model')}."
        raise BadInput("bad_adapter", message, hint)


def _load_tower(pretrained: Pretrained, hardware: Hardware) -> PreTrainedModel:
    """Return the model with only its vision tower's weights in memory."""
    spec = pretrained.spec

    def is_needed(name: str) -> bool:
        return not is_language_model(name, spec) and "audio" not in name

    try:
        skeleton = build_skeleton(pretrained)
        files = WeightFiles(pretrained, skeleton)
        model, placeholders = build_with_placeholders(pretrained, skeleton, files, hardware.dtype)
        for name in filter(is_needed, placeholders):
            placeholders[name].data = files.dense(name, placeholders[name].dtype)
    except UnreadableInParts:  # Only transformers can read such files, and only whole.
        model = load_base(pretrained, replace(hardware.upcast(), quantize="none"))
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        tensor.data = tensor.data.to(hardware.device) if is_needed(name) else tensor.new_empty(0)
    return model.eval()


def _on_host(value: Any) -> Any:
    """Copy a tensor or nested lists of them. A copy does not keep the larger tensor of which one may be a view."""
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else [_on_host(each) for each in value]


def _require_usable(features: ImageFeatures, image: Image) -> None:
    assert image.layout is not None
    embeddings = features.embeddings
    if len(embeddings) != image.layout.placeholder_count:
        message = (
            f"For the image {image.source.name}, the model's processor writes {image.layout.placeholder_count:,} "
            f"tokens, and its vision tower gives {len(embeddings):,}."
        )
        raise BadInput("bad_model", message, "Give a model whose processor's files belong to its config.json.")
    if not embeddings.isfinite().all():
        message = f"The vision tower's output for the image {image.source.name} is not finite."
        raise Failed("non_finite_features", message, f"Try {flag('--dtype', 'float32')}, and check the weights.")
