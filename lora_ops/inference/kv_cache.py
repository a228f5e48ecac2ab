"""KV caches: one that grows in place, and those of recent conversations, for their next turns to start from."""

import copy
import sys
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

MAX_CONVERSATIONS = 4
SPARE_TOKENS = 32


class _GrowingLayer(DynamicLayer):  # type: ignore[misc]
    """Keeps room for more tokens. transformers' own layer copies all of itself for each one."""

    keys: Tensor
    values: Tensor
    _room: list[Tensor]
    _view: Tensor | None = None

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not (held := self.get_seq_length()):
            self.lazy_initialization(keys, values)
        length = held + keys.shape[2]
        if self.keys is not self._view or length > self._room[0].shape[2]:  # it was cropped or reordered, or is full
            self._room = [
                each.new_empty(*each.shape[:2], length + SPARE_TOKENS, each.shape[3]) for each in (keys, values)
            ]
            for room, old in zip(self._room, (self.keys, self.values), strict=True) if held else ():
                room[:, :, :held] = old
        self.keys, self.values = (room[:, :, :length] for room in self._room)
        self.keys[:, :, held:], self.values[:, :, held:], self._view = keys, values, self.keys
        return self.keys, self.values


def make_growing(cache: Any) -> Any:
    for index, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer and layer.is_initialized:
            cache.layers[index] = _GrowingLayer()
            cache.layers[index].update(layer.keys, layer.values)
    if cache.layer_class_to_replicate is DynamicLayer:
        cache.layer_class_to_replicate = _GrowingLayer
    return cache


class KvCaches:
    """For one model and adapter."""

    def __init__(self, config: Any, long_rope_from: int | None) -> None:
        self._max_tokens = long_rope_from or sys.maxsize  # past it, every key is rotated by other frequencies
        # A recurrent state cannot be wound back to a prefix.
        self._reusable = layer_kinds(config) <= {"DynamicLayer", "DynamicSlidingWindowLayer"}
        self._held: OrderedDict[str, tuple[list[int], Any]] = OrderedDict()

    def take(self, conversation: str, prompt: list[int]) -> tuple[Any, int]:
        """A cache of the longest start of `prompt` that any conversation has, and that start's length."""
        if not self._reusable or len(prompt) > self._max_tokens:
            return None, 0
        # The last token is always computed: it gives the first logits.
        shared = {key: common_length(tokens, prompt[:-1]) for key, (tokens, _) in self._held.items()}
        best = max(shared, key=lambda key: (shared[key], key == conversation), default=None)
        if best is None or not shared[best]:
            # Without the config it keeps what leaves a sliding window, so it can be cut.
            return make_growing(DynamicCache()), 0
        tokens, cache = self._held.pop(best) if best == conversation else self._held[best]
        with torch.inference_mode():
            cache = cache if best == conversation else copy.deepcopy(cache)
            if surplus := len(tokens) - shared[best]:
                cache.crop(-surplus)
        return cache, shared[best]

    def put(self, conversation: str, tokens: list[int], cache: Any) -> None:
        if cache is not None and len(tokens) <= self._max_tokens:
            self._held.pop(conversation, None)
            self._held[conversation] = tokens, cache
        while len(self._held) > MAX_CONVERSATIONS:
            self._held.popitem(last=False)


def layer_kinds(config: Any) -> set[str]:
    return {type(layer).__name__ for layer in DynamicCache(config=config).layers}


def common_length(first: list[int], second: list[int]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
