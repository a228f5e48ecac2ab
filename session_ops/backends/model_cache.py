"""Keeps recently used models in memory: a few base models, each with adapters that share its weights.

The cache keys describe the files as they are now, so a model or an adapter that has been trained again is loaded again.
"""

import gc
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from lora_ops.chat.parsing import ReplyParser
from lora_ops.inference.generation_config import stop_token_ids
from lora_ops.inference.generator import Generator
from lora_ops.loading.adapter_files import file_stamps
from lora_ops.loading.feature_stores import RecentFeatures
from lora_ops.loading.hardware import Hardware, HardwareConfig, choose_device, choose_hardware
from lora_ops.loading.pretrained import Pretrained, find_pretrained
from mlkit_core.errors import BadInput, Failed
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag
from session_ops.backends.images import ChatImages
from session_ops.backends.interface import LocalModelConfig
from session_ops.backends.shared_base import BaseForm, load_shared_base, load_variant

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

MAX_BASES = 2
MAX_ADAPTERS = 8
KEPT_TOKENS = 16_384
"""For each adapter, the KV cache keeps this many tokens of the latest conversations, or all of the very latest."""

ValueT = TypeVar("ValueT")


@dataclass(frozen=True)
class ChatModel:
    """A model with one adapter or none, and all else that is needed to generate with it."""

    generator: Generator
    hardware: Hardware
    tokenizer: "PreTrainedTokenizerBase"
    parser: ReplyParser
    max_positions: int | None
    """This is the length of the model's context, or None if its config gives no limit."""
    stop_ids: list[int]
    images: ChatImages


@dataclass(frozen=True)
class _Base:
    """A base model, which never generates itself, and the copies of it that do."""

    model: "PreTrainedModel"
    variants: OrderedDict[Hashable, ChatModel]
    """There is a copy for each adapter, from the least to the most recently used."""


_bases: OrderedDict[Hashable, _Base] = OrderedDict()


def load(wanted: LocalModelConfig, with_adapter: bool, has_images: bool, progress: Progress) -> ChatModel:
    """Return a model that is ready to generate, and load only what is not in memory yet.

    Without its adapter, the model still uses the adapter's chat template, so that a comparison sends the same prompt.
    """
    pretrained = find_pretrained(wanted.name, wanted.adapter, wanted.trust_remote_code)
    hardware = _choose_hardware(pretrained, wanted)
    form = BaseForm.for_all([pretrained], hardware)
    base_options = wanted.model_copy(update={"adapter": None, "image_size": None})
    base_files = (pretrained.revision, file_stamps(Path(wanted.name), "*"))
    base_key = (base_options, base_files, form)
    base = _get_or_load(_bases, base_key, MAX_BASES, lambda: _load_base(pretrained, hardware, form, progress))

    # Off the fused path, a generator that can take images keeps no KV cache, so text alone gets another.
    takes_images = has_images or hardware.execution.path == "fused"
    adapter_key = (pretrained.adapter.digest(), with_adapter) if pretrained.adapter else None
    load_new = partial(_load_variant, base.model, pretrained, hardware, with_adapter, takes_images)
    return _get_or_load(base.variants, (adapter_key, takes_images), MAX_ADAPTERS, load_new)


def _get_or_load(
    entries: OrderedDict[Hashable, ValueT], key: Hashable, limit: int, load_value: Callable[[], ValueT]
) -> ValueT:
    """Look `key` up in an LRU cache. Unlike `lru_cache`, this frees the oldest entry before it loads a new one."""
    if key not in entries:
        while len(entries) >= limit:
            entries.popitem(last=False)
            gc.collect()
        entries[key] = load_value()
    entries.move_to_end(key)
    return entries[key]


def _load_base(pretrained: Pretrained, hardware: Hardware, form: BaseForm, progress: Progress) -> _Base:
    progress.note(f"Loading {pretrained.name}")
    try:
        model = load_shared_base(pretrained, hardware, form)
    except Failed:
        if not _bases:
            raise
        # The model may fit once the other base models are freed.
        _bases.clear()
        gc.collect()
        model = load_shared_base(pretrained, hardware, form)
    return _Base(model, OrderedDict())


def _choose_hardware(pretrained: Pretrained, wanted: LocalModelConfig) -> Hardware:
    try:
        choose_device(wanted.device)
    except BadInput as error:
        hint = f"Start another conversation with: {command('session create')} {flag('--device', 'auto')}"
        raise BadInput(error.code, error.message, hint) from error
    config = HardwareConfig(device=wanted.device, dtype=wanted.dtype, quantize=wanted.quantize, float32_on_cpu=True)
    return choose_hardware(config, pretrained.spec, pretrained.lora)


def _load_variant(
    base: "PreTrainedModel", pretrained: Pretrained, hardware: Hardware, with_adapter: bool, takes_images: bool
) -> ChatModel:
    """Return a copy of `base` with the adapter's tokenizer and stop tokens, and its weights if `with_adapter`."""
    loaded = load_variant(base, pretrained, hardware, with_adapter)
    store = RecentFeatures(pretrained, hardware)
    if takes_images and pretrained.spec.multimodal:
        loaded.engine.image_features = store
    images = ChatImages(pretrained, hardware, store)
    tokenizer = pretrained.tokenizer
    parser = ReplyParser(tokenizer)
    stop_ids = stop_token_ids(loaded.engine.model.generation_config, tokenizer) + parser.stop_ids
    # The generator outlives this reply's `Progress`. A Python warning goes to whichever reply is under way.
    generator = Generator({None: loaded}, warnings.warn, kept_tokens=KEPT_TOKENS)
    return ChatModel(generator, loaded.hardware, tokenizer, parser, pretrained.spec.max_positions, stop_ids, images)
