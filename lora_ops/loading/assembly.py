"""Puts a model together from its weights, its adapter and mlkit's engine."""

import copy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from lora_ops.architectures.lora import LoraSpec
from lora_ops.choices import MemoryPolicy
from lora_ops.engine.engine import Engine, engine_for
from lora_ops.engine.images import FeatureStore
from lora_ops.engine.modules import is_plain_linear
from lora_ops.engine.patch import install_engine
from lora_ops.engine.weights.files import StoredTensor
from lora_ops.engine.weights.interface import RESIDENT, WeightStore
from lora_ops.loading.adapters import add_new_adapter, load_adapter, lora_config
from lora_ops.loading.hardware import Hardware, warn_of_upcast_weights
from lora_ops.loading.narrowing import gains_by_narrowing, narrow_matrices, widen_matrices
from lora_ops.loading.nf4_check import warn_of_wrong_dequantization
from lora_ops.loading.pretrained import Pretrained
from lora_ops.loading.streaming import StreamingPlan, load_streamed_base
from lora_ops.loading.weights import build_skeleton, drop_other_modalities, frozen_fingerprints, load_base
from lora_ops.memory.host import available_host_bytes
from lora_ops.rank_info import RankInfo
from mlkit_core.progress import Progress


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Holds all that a rank needs to build the model that is trained. Rank 0 makes it, and sends it to the others."""

    pretrained: Pretrained
    hardware: Hardware
    lora: LoraSpec
    token_ids: list[int] = field(default_factory=list)
    """These tokens' rows of the embeddings and the head are trained as well."""
    seed: int = 0
    shards: int = 1
    """Each copy of the frozen layers is spread over this many consecutive ranks."""
    memory: MemoryPolicy = "auto"
    memory_limit: int | None = None
    """Tensors may take this many bytes on each device."""
    streaming: StreamingPlan | None = None
    image_features: FeatureStore | None = None


class LoadedModel(NamedTuple):
    module: PeftModel | PreTrainedModel
    engine: Engine
    hardware: Hardware
    """This differs from the hardware that was asked for if the weights had to be upcast."""
    fingerprints: tuple[str, ...] = ()
    """A resumed run recognizes its base model by any of these hashes. A new run stores the first."""


class _Base(NamedTuple):
    model: PreTrainedModel
    weights: WeightStore = RESIDENT
    unread: Mapping[Tensor, StoredTensor] = {}
    """For each placeholder of a streamed weight, this says where the weight is in the model's files."""


def load_for_training(
    recipe: Recipe, rank: RankInfo, progress: Progress, before_sharding: Callable[[], None] = lambda: None
) -> LoadedModel:
    """Load the base model with a trainable adapter, which is either new or the one that the run continues."""
    pretrained = recipe.pretrained
    spec = pretrained.spec
    is_sharded = recipe.shards > 1
    if pretrained.adapter:
        base = _load_base_for_training(recipe, is_sharded, rank, progress)
        model = load_adapter(base.model, spec, pretrained.adapter, trainable=True)
    else:
        # The targets are checked on a model without weights, so that a mistake in them is reported at once.
        config = lora_config(build_skeleton(pretrained), spec, recipe.lora, recipe.token_ids)
        base = _load_base_for_training(recipe, is_sharded, rank, progress)
        model = add_new_adapter(base.model, config, recipe.seed)
    model.active_peft_config.revision = pretrained.commit

    fingerprints = frozen_fingerprints(model, spec, base.unread)
    drop_other_modalities(model, spec)
    if is_sharded:
        from lora_ops.loading.sharding import shard_layers  # Importing FSDP is slow.

        before_sharding()
        shard_layers(model, recipe.hardware, recipe.shards)
    loaded = _with_engine(model, recipe.hardware, recipe.memory, recipe.memory_limit, base.weights)
    loaded.engine.image_features = recipe.image_features
    return loaded._replace(fingerprints=tuple(fingerprints))


def load_for_evaluation(
    pretrained: Pretrained,
    hardware: Hardware,
    streaming: StreamingPlan | None,
    progress: Progress,
    only_generates: bool = False,
) -> LoadedModel:
    """Load the model with its frozen adapter and an engine. One that `only_generates` cannot give a loss."""
    if streaming:
        streamed = _Base(*load_streamed_base(pretrained, hardware, streaming, progress))
        return with_frozen_adapter(streamed.model, pretrained, hardware, streamed.weights)
    base = load_base(pretrained, hardware)
    if only_generates and gains_by_narrowing(pretrained, hardware):
        narrow_matrices(base, pretrained.spec)
    return with_frozen_adapter(base, pretrained, hardware)


def with_frozen_adapter(
    base: PreTrainedModel, pretrained: Pretrained, hardware: Hardware, weights: WeightStore = RESIDENT
) -> LoadedModel:
    """Give a loaded base model its adapter, if there is one, and an engine. Only the language model is kept."""
    model = base.eval()
    if pretrained.adapter:
        model = load_adapter(base, pretrained.spec, pretrained.adapter, trainable=False)
    drop_other_modalities(model, pretrained.spec)
    return _with_engine(model, hardware, "keep", None, weights)


def copy_with_adapter(base: PreTrainedModel, pretrained: Pretrained, hardware: Hardware) -> LoadedModel:
    """Return a copy of `base` with a frozen adapter. It uses the same weights, unless the adapter writes to them."""
    # deepcopy takes an object from its memo, which is keyed by id, instead of copying it.
    memo = {}
    if not (pretrained.adapter and pretrained.adapter.changes_base_weights):
        for weight in base.parameters():
            is_plain = type(weight) is nn.Parameter  # A subclass, such as a 4-bit weight, has state beside its data.
            memo[id(weight)] = nn.Parameter(weight.data, requires_grad=False) if is_plain else weight
    return with_frozen_adapter(copy.deepcopy(base, memo), pretrained, hardware)


def _load_base_for_training(recipe: Recipe, is_sharded: bool, rank: RankInfo, progress: Progress) -> _Base:
    pretrained = recipe.pretrained
    hardware = recipe.hardware
    if recipe.streaming:
        return _Base(*load_streamed_base(pretrained, hardware, recipe.streaming, progress))
    if is_sharded:
        on_host = replace(hardware, device=torch.device("cpu"))
        return _Base(load_base(pretrained, on_host, _room_on_host(pretrained, hardware, rank), map_files=True))
    # The planner has already checked that a known architecture fits, without the towers that are dropped afterwards.
    memory_limit = None if pretrained.spec.exact else recipe.memory_limit
    return _Base(load_base(pretrained, hardware, memory_limit))


def _room_on_host(pretrained: Pretrained, hardware: Hardware, rank: RankInfo) -> int:
    """Return the host memory that one rank may fill with the whole model, before that is sharded."""
    has_stored_dtype = pretrained.spec.stored_dtype == hardware.execution.precision.weight_dtype
    if has_stored_dtype and hardware.quantize == "none":
        return sys.maxsize  # Such weights are mapped from their files, and take no memory of their own.
    return available_host_bytes() // rank.local_world_size


def _with_engine(
    model: PeftModel | PreTrainedModel,
    hardware: Hardware,
    memory: MemoryPolicy,
    memory_limit: int | None,
    weights: WeightStore,
) -> LoadedModel:
    """Make the model's engine. If that has to call the model's own modules, upcast the weights to the compute dtype."""
    widen = partial(widen_matrices, model, hardware.weight_dtype)
    engine = engine_for(model, memory, hardware.config.backend, memory_limit, hardware.dtype, weights, widen)
    warn_of_wrong_dequantization(engine.spec, hardware)
    install_engine(model, engine)
    calls_modules = engine.report.path != "fused" or not is_plain_linear(model.get_output_embeddings())
    if calls_modules and hardware.weight_dtype != hardware.dtype:
        warn_of_upcast_weights()
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(hardware.dtype)
        hardware = hardware.upcast()
    elif calls_modules:
        widen()
    return LoadedModel(model, engine, hardware)
