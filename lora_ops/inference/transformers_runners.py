"""Runs transformers' own forward pass for the generator, for the models that are not on the fused path."""

import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from lora_ops.engine.engine import require_adapter_in_layers
from lora_ops.engine.images import model_inputs
from lora_ops.engine.modules import Unsupported
from lora_ops.engine.rope import forget_earlier_lengths, rope_depends_on_length
from lora_ops.engine.sdpa import efficient_sdpa
from lora_ops.inference.prefix_cache import PADDING_SLOT
from lora_ops.inference.runner import AdapterName, Chunk
from lora_ops.inference.slots import SlotTensors
from lora_ops.kernels.matmul import upcast
from lora_ops.kernels.rows import upload
from lora_ops.loading.assembly import LoadedModel

if TYPE_CHECKING:
    from transformers import PreTrainedModel

ModelCache: TypeAlias = Cache | list[Tensor] | None
"""A model carries this from one call to the next. A few recurrent models, such as RWKV, use a plain list."""

_KV_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}
"""These classes of transformers' cache hold each token's keys and values, or nothing at all."""


def why_one_at_a_time(loaded: LoadedModel) -> str | None:
    """Return why a model's keys and values cannot be kept in the shared KV cache, as a clause, or None if they can."""
    model = loaded.engine.model
    if not _adapter_is_in_layers(loaded):
        return "this kind of adapter acts on the whole prompt"
    if loaded.engine.image_features is not None:
        return "off the fused path, a prompt with an image must be computed whole"
    if rope_depends_on_length(model):
        return "the model's RoPE would give a row the frequencies of the longest in its batch"
    if not {type(layer).__name__ for layer in DynamicCache(config=model.config).layers} <= _KV_LAYERS:
        return "the model has recurrent layers, or others that cache more than keys and values"
    if _cache_after_two_tokens(model) is None:
        return "the model has a cache of its own kind"
    return None


class BatchedRunner:
    """Keeps keys and values in the shared slots, and copies those of a batch into transformers' cache for a call."""

    state_bytes = 0
    takes_one_sequence = False

    def __init__(self, models: Mapping[AdapterName, LoadedModel]) -> None:
        self._models = {name: loaded.engine.model for name, loaded in models.items()}
        first = next(iter(models.values()))
        # An unknown family may not heed a mask or position ids, so it gets no padding.
        self._can_pad = first.engine.spec.exact
        probe = _cache_after_two_tokens(first.engine.model)
        assert probe is not None
        shapes = [(layer.keys[0, :, 0].shape, layer.values[0, :, 0].shape) for layer in probe.layers]
        self._device = first.engine.model.device
        self._slots = SlotTensors(shapes, probe.layers[0].keys.dtype, self._device)
        self.slot_bytes = 2 * self._slots.slot_bytes
        self._max_copied_tokens = 0
        """A call's copy of the keys and values has a prefix once for each row, and padding too."""

    def held_bytes(self) -> int:
        return self._slots.nbytes

    def resize(self, slot_count: int, capacity: int) -> None:
        self._slots.resize(slot_count)
        self._max_copied_tokens = capacity

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        batches: dict[object, list[int]] = defaultdict(list)
        for index, chunk in enumerate(chunks):
            can_join = self._can_pad and len(chunk.token_ids) == 1
            batches[(chunk.adapter, None if can_join else index)].append(index)
        logits_by_chunk: dict[int, Tensor] = {}
        for joinable in batches.values():
            width = max(len(chunks[index].slots) for index in joinable)
            batch_size = max(1, self._max_copied_tokens // width)
            for start in range(0, len(joinable), batch_size):
                indices = joinable[start : start + batch_size]
                logits = self._run_batch([chunks[index] for index in indices])
                logits_by_chunk.update(zip(indices, logits, strict=True))
        return torch.cat([logits_by_chunk[index][: chunk.logit_count] for index, chunk in enumerate(chunks)])

    def _run_batch(self, chunks: list[Chunk]) -> Tensor:
        """Compute chunks of one length and adapter, and return their last logits, (chunks, tokens, vocabulary)."""
        new_count = len(chunks[0].token_ids)
        width = max(len(chunk.slots) for chunk in chunks)
        table = np.full((len(chunks), width), PADDING_SLOT, np.int32)
        for row, chunk in zip(table, chunks, strict=True):
            row[-len(chunk.slots) :] = chunk.slots
        mask = np.stack([np.arange(width) >= width - len(chunk.slots) for chunk in chunks]).astype(np.int64)
        slots = upload(table, self._device)
        earlier_slots = slots[:, :-new_count]
        new_slots = slots[:, -new_count:]

        cache = DynamicCache()  # Without a config it drops no key that leaves a window, which the mask then hides.
        if width > new_count:
            for index, (keys, values) in enumerate(self._slots.layers):
                cache.update(keys[earlier_slots].transpose(1, 2), values[earlier_slots].transpose(1, 2), index)
        inputs = {"attention_mask": upload(mask, self._device)}
        if self._can_pad:
            inputs["position_ids"] = upload(mask.cumsum(axis=1)[:, -new_count:] - 1, self._device)
        model = self._models[chunks[0].adapter]
        logit_count = max(1, chunks[0].logit_count)
        inputs["input_ids"] = upload(np.array([chunk.token_ids for chunk in chunks]), self._device)
        logits, _ = _call(model, cache, logit_count, **inputs)
        for (keys, values), layer in zip(self._slots.layers, cache.layers, strict=True):
            keys[new_slots] = layer.keys[:, :, -new_count:].transpose(1, 2)
            values[new_slots] = layer.values[:, :, -new_count:].transpose(1, 2)
        return logits


class OneSequenceRunner:
    """Leaves the cache to the model, and so serves one request from its start to its end before the next.

    If the model can keep no cache, every step computes the whole sequence again.
    """

    slot_bytes = 0
    state_bytes = 0
    takes_one_sequence = True

    def __init__(self, models: Mapping[AdapterName, LoadedModel]) -> None:
        self._models = models
        self._token_ids: list[int] = []
        self._cache: ModelCache = None

    def held_bytes(self) -> int:
        """Return the size of the keys and values in the model's cache, as far as they can be found."""
        layers = getattr(self._cache, "layers", ())
        tensors = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, Tensor))

    def resize(self, slot_count: int, capacity: int) -> None:
        """Do nothing, since the model's cache grows by itself."""

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        (chunk,) = chunks
        loaded = self._models[chunk.adapter]
        model = loaded.engine.model
        spec = loaded.engine.spec
        if chunk.start == 0:
            self._token_ids = []
        self._token_ids += chunk.token_ids
        store = loaded.engine.image_features
        if not _adapter_is_in_layers(loaded):
            inputs = model_inputs(torch.tensor(self._token_ids), model, store)
            with efficient_sdpa():
                return upcast(loaded.module(**inputs, use_cache=False).logits[0, -chunk.logit_count :])

        switches_to_long_rope = chunk.start == spec.long_rope_from and not spec.dynamic_rope
        if chunk.start == 0 or switches_to_long_rope:
            self._cache = None
            forget_earlier_lengths(model)
            if hasattr(model.base_model, "rope_deltas"):  # Qwen keeps here how far the last prompt's images shifted it.
                model.base_model.rope_deltas = None
        token_ids = self._token_ids if self._cache is None else chunk.token_ids
        inputs = model_inputs(torch.tensor(token_ids), model, store)
        logits, self._cache = _call(model, self._cache, chunk.logit_count, **inputs)
        return logits[0]


def _adapter_is_in_layers(loaded: LoadedModel) -> bool:
    try:
        require_adapter_in_layers(loaded.module)
    except Unsupported:
        return False
    return True


def _cache_after_two_tokens(model: "PreTrainedModel") -> DynamicCache | None:
    """Return a cache that the model has filled with two tokens' keys and values, or None if it does not do that."""
    cache = DynamicCache()
    try:
        _, returned = _call(model, cache, logit_count=1, input_ids=torch.tensor([[0, 0]], device=model.device))
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):
        return None  # The model has asked the cache for something that only its own kind has.
    is_used = returned is cache
    layers = cache.layers if is_used else []
    is_filled = bool(layers) and all(layer.get_seq_length() == 2 and layer.keys.ndim == 4 for layer in layers)
    return cache if is_filled else None


def _call(model: "PreTrainedModel", cache: ModelCache, logit_count: int, **inputs: Any) -> tuple[Tensor, ModelCache]:
    """Run the model on rows of new tokens. Return their last logits, (rows, logit_count, vocabulary), and the cache."""
    parameters = inspect.signature(type(model).forward).parameters
    cache_name = next((name for name in ("cache", "cache_params", "state") if name in parameters), "past_key_values")
    if "logits_to_keep" in parameters:
        inputs["logits_to_keep"] = logit_count
    with efficient_sdpa():
        output = model(use_cache=True, **{cache_name: cache}, **inputs)
    return upcast(output.logits[:, -logit_count:]), output.get(cache_name)
