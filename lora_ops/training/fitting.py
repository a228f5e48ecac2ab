"""Fitting a run into the memory, before any weight is loaded."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lora_ops.backprop.budget import free_bytes
from lora_ops.choices import FUSED_ARCHITECTURES
from lora_ops.data.examples import Example
from lora_ops.loading.hardware import Hardware
from lora_ops.memory.fused import FusedFootprint
from lora_ops.memory.policy import Budget, Planner
from lora_ops.memory.setup import Setup, ranks_of
from lora_ops.memory.shape import Shape
from lora_ops.memory.tiling import shared_length, tiling_for
from lora_ops.pretrained import Pretrained
from lora_ops.ranks import Place
from lora_ops.requests import ALL_LINEAR, TrainSettings
from mlkit_core.errors import Failed
from mlkit_core.units import format_bytes


class Fit(NamedTuple):
    micro_batch_tokens: int
    memory_limit: int | None
    """For tensors, on each device."""


def fit_run(
    pretrained: Pretrained, settings: TrainSettings, hardware: Hardware, rows: Sequence[Example], place: Place
) -> Fit:
    """Raises if the longest row cannot fit."""
    shape = Shape.from_config(pretrained.config.get_text_config().to_dict())
    if shape.architecture not in FUSED_ARCHITECTURES:
        return Fit(1, settings.memory_limit)  # too little is known of the other paths' needs to refuse a run
    setup = Setup(
        shape=shape,
        device=hardware.device.type,
        ranks=ranks_of(shape, None if settings.targets == [ALL_LINEAR] else settings.targets, settings.rank),
        dropout=settings.dropout > 0,
        element_size=hardware.dtype.itemsize,
        weight_size=hardware.weight_dtype.itemsize,
        quantized=hardware.quantize == "nf4",
        shards=place.ranks if settings.shard else 1,
        threads=torch.get_num_threads(),
    )
    free = free_bytes(hardware.device) // (place.local_ranks if setup.on_cpu else 1)
    budget = Budget(settings.memory_limit) if settings.memory_limit else Budget(free, runtime=0)
    tiling = tiling_for(setup.device)
    planner = Planner(FusedFootprint(setup, tiling), budget, settings.memory, max(map(len, rows)))
    # A prefix is computed once, so it should not crowd the rows that share it out of the micro-batch.
    prefix = 0 if setup.dropout else min(shared_length(rows[0].token_ids, row.token_ids) for row in rows)
    choice = planner.choose(tiling.micro_batch_tokens + prefix)
    if choice.fits:
        return Fit(choice.tokens, setup.resident_bytes + budget.for_step(setup))

    has = f"{format_bytes(budget.bytes)} is {'allowed' if settings.memory_limit else 'free'} on {hardware.device}"
    needed = setup.resident_bytes + planner.footprint.step_bytes(choice.tokens, choice.saving)
    if setup.weight_bytes > budget.bytes:
        message = f"The weights of {pretrained.name} take {format_bytes(setup.weight_bytes)}, and {has}."
    else:
        message = f"The longest row, of {choice.tokens:,} tokens, needs an estimated {format_bytes(needed)}, and {has}."
    remedies = ", or with ".join(planner.remedies())
    hint = (
        f"It would fit with {remedies}." if remedies else "Use a smaller model or more memory; see mlkit optimize plan."
    )
    raise Failed("does_not_fit", message, hint)
