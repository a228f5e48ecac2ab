"""Turns the tokens of images into what a language model reads. `data/image_tokens.py` explains their negative ids.

The vision tower is frozen, so an image is only a run of input embeddings that have been computed beforehand.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.utils import ModelOutput

from lora_ops.architectures.vision import vision_spec
from lora_ops.data.image_tokens import TokenIds, image_keys, image_runs, keys_and_offsets
from lora_ops.kernels.rows import upload

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True, eq=False)
class ImageFeatures:
    """Holds what the vision tower and the processor have made of one image. Its tensors are on the host."""

    tower_output: dict[str, Any]
    """These are the parts of the tower's output that the language model reads, in the model's own form."""
    shape_inputs: dict[str, Tensor]
    """These are the processor's outputs that describe the image's shape, such as Qwen's `image_grid_thw`."""

    @property
    def embeddings(self) -> Tensor:
        """Return the input embedding of each of the image's tokens, (tokens, hidden)."""
        output = self.tower_output["pooler_output"]
        parts = [output] if isinstance(output, Tensor) else output
        return torch.cat([part.flatten(0, -2) for part in parts])


class FeatureStore(Protocol):
    def __getitem__(self, key: int) -> ImageFeatures:
        """Return the features of the image that has this key."""


def text_ids(token_ids: Tensor, model: "PreTrainedModel") -> Tensor:
    """Return ids that an embedding can look up. Gemma 4's per-layer embeddings take an image for padding."""
    padding_id = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    return token_ids.masked_fill(token_ids < 0, padding_id)


def with_image_embeddings(x: Tensor, token_ids: Tensor, store: FeatureStore | None) -> Tensor:
    """Replace the embeddings, (tokens, hidden), of the image tokens among `token_ids`, which are on the host."""
    places = np.flatnonzero(token_ids.numpy() < 0)
    if not len(places):
        return x
    assert store is not None, "A model that is given images needs their features."
    keys, offsets = keys_and_offsets(token_ids.numpy()[places])
    rows = torch.empty(len(places), x.shape[1], dtype=x.dtype)
    for key in np.unique(keys).tolist():
        is_own = keys == key
        rows[is_own] = store[key].embeddings[offsets[is_own]].to(x.dtype)
    return x.index_copy(0, upload(places, x.device), upload(rows, x.device))


def rope_axes(token_ids: Sequence[int] | TokenIds, store: FeatureStore) -> NDArray[np.int64]:
    """Return the positions of one sequence's tokens in time, height and width, (3, tokens), as Qwen's M-RoPE has them.

    An image's tokens are numbered by their row and their column. The text after it goes on from the highest of those.
    """
    axes = np.tile(np.arange(len(token_ids)), (3, 1))
    for run, key in zip(image_runs(token_ids), image_keys(token_ids), strict=True):
        # The grid counts patches, of which a square is merged into each token.
        _, patch_rows, patch_columns = store[key].shape_inputs["image_grid_thw"][0].tolist()
        count = run.stop - run.start
        merged_side = round((patch_rows * patch_columns / count) ** 0.5)
        rows, columns = np.divmod(np.arange(count), patch_columns // merged_side)
        axes[:, run] = axes[0, run.start] + np.stack([np.zeros_like(rows), rows, columns])
        axes[:, run.stop :] -= count - max(patch_rows, patch_columns) // merged_side
    return axes


def model_inputs(token_ids: Tensor, model: "PreTrainedModel", store: FeatureStore | None) -> dict[str, Any]:
    """Return the arguments by which transformers' own forward pass takes one whole sequence, (tokens,), on the host."""
    is_image = token_ids < 0
    if not is_image.any():
        return {"input_ids": upload(token_ids[None], model.device)}
    assert store is not None, "A model that is given images needs their features."
    features = [store[key] for key in image_keys(token_ids.numpy())]
    output = {name: _joined([each.tower_output[name] for each in features]) for name in features[0].tower_output}
    offered = {name: torch.cat([each.shape_inputs[name] for each in features]) for name in features[0].shape_inputs}
    offered["input_ids"] = token_ids.masked_fill(is_image, model.config.image_token_id)[None]
    # Without its token types, Gemma 3 would silently attend to an image causally.
    offered[vision_spec(model.config.model_type).token_types_argument] = is_image.long()[None]

    taken = inspect.signature(type(model.base_model).forward).parameters
    inputs: dict[str, Any] = {name: upload(value, model.device) for name, value in offered.items() if name in taken}
    on_device = ModelOutput({name: _moved(value, model) for name, value in output.items()})
    return inputs | {"mm_encoder_outputs": {"image": on_device}}


def takes_features(model: "PreTrainedModel") -> bool:
    """Return whether a model's own forward pass can be given the tower's output in place of the pixels."""
    return "mm_encoder_outputs" in inspect.signature(type(model.base_model).forward).parameters


def _joined(values: list[Any]) -> Any:
    """Join one part of the tower's output for several images, as if they had gone through the tower together."""
    first = values[0]
    if isinstance(first, Tensor):
        return torch.cat(values)
    has_a_list_for_each_layer = not isinstance(first[0], Tensor)
    if has_a_list_for_each_layer:
        return [_joined(list(layer)) for layer in zip(*values, strict=True)]
    return [tensor for value in values for tensor in value]


def _moved(value: Any, model: "PreTrainedModel") -> Any:
    return value.to(model.device, model.dtype) if isinstance(value, Tensor) else [_moved(each, model) for each in value]
