"""The KV caches of recent conversations with one model and adapter, for their next turns to start from."""

import copy
from collections import OrderedDict
from typing import Any

import torch
from transformers import DynamicCache

MAX_CONVERSATIONS = 4


class KvCaches:
    def __init__(self, config: Any) -> None:
        # A recurrent state cannot be wound back to a prefix.
        kinds = {type(layer).__name__ for layer in DynamicCache(config=config).layers}
        self._reusable = kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"}
        self._held: OrderedDict[str, tuple[list[int], Any]] = OrderedDict()

    def take(self, conversation: str, prompt: list[int]) -> tuple[Any, int]:
        """A cache of the longest start of `prompt` that any conversation has, and that start's length."""
        if not self._reusable:
            return None, 0
        # The last token is always computed: it gives the first logits.
        shared = {key: _common_length(tokens, prompt[:-1]) for key, (tokens, _) in self._held.items()}
        best = max(shared, key=lambda key: (shared[key], key == conversation), default=None)
        if best is None or not shared[best]:
            return DynamicCache(), 0  # without the config it keeps what leaves a sliding window, so it can be cut
        tokens, cache = self._held.pop(best) if best == conversation else self._held[best]
        with torch.inference_mode():
            cache = cache if best == conversation else copy.deepcopy(cache)
            if surplus := len(tokens) - shared[best]:
                cache.crop(-surplus)
        return cache, shared[best]

    def put(self, conversation: str, tokens: list[int], cache: Any) -> None:
        if cache is not None:
            self._held.pop(conversation, None)
            self._held[conversation] = tokens, cache
        while len(self._held) > MAX_CONVERSATIONS:
            self._held.popitem(last=False)


def _common_length(first: list[int], second: list[int]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
