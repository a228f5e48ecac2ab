"""Fitting a run into the memory, before any weight is loaded."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lora_ops.data.examples import Example, sequences_of
from lora_ops.engine.budget import free_bytes
from lora_ops.engine.micro_batches import packed_tokens
from lora_ops.kernels.cpu.builds import is_built
from lora_ops.loading.assembly import Recipe
from lora_ops.loading.hardware import Hardware
from lora_ops.memory.host import available_host_bytes
from lora_ops.memory.planner import Budget, Choice, Planner, estimate
from lora_ops.memory.tiling import shared_length
from lora_ops.rank_info import RankInfo
from mlkit_core.errors import Failed
from mlkit_core.units import format_bytes


class Fit(NamedTuple):
    micro_batch_tokens: int
    memory_limit: int | None
    """For tensors, on each device."""


def fit_to_memory(recipe: Recipe, hardware: Hardware, items: Sequence[Example], rank: RankInfo) -> Fit:
    """Raises if the longest row cannot fit."""
    spec, limit, device = recipe.pretrained.spec, recipe.memory_limit, hardware.device
    if not spec.exact or hardware.execution.path == "stock":
        return Fit(1, limit)  # too little is known of such a model's needs to refuse a run
    quantized, shards = hardware.quantize == "nf4", rank.world_size if recipe.shard else 1
    threads, native = torch.get_num_threads(), is_built() and hardware.config.backend in ("auto", "native")
    footprint = estimate(spec, recipe.lora, hardware.execution, device.type, quantized, shards, threads, native)
    setup, per_rank = footprint.setup, available_host_bytes() // rank.local_world_size
    free, host = (per_rank, None) if setup.on_cpu else (free_bytes(device), per_rank)
    budget = Budget(limit, host_bytes=host) if limit else Budget(free, runtime=0, host_bytes=host)
    rows = sequences_of(items)
    sharing = hardware.execution.path == "fused" and not setup.dropout
    longest = max(packed_tokens([item], sharing) for item in items)
    planner = Planner(footprint, budget, recipe.memory, longest, 2 if items[0].rejected_sequences else 1)
    # A prefix is computed once, so it should not crowd the rows that share it out of the micro-batch.
    prefix = 0 if setup.dropout else min(shared_length(rows[0].token_ids, row.token_ids) for row in rows)
    choice = planner.choose(footprint.tiling.micro_batch_tokens + prefix if hardware.execution.path == "fused" else 1)
    if not choice.fits:
        raise _refusal(planner, choice, recipe, hardware)
    return Fit(choice.tokens, setup.resident_bytes + budget.for_step(setup))


def _refusal(planner: Planner, choice: Choice, recipe: Recipe, hardware: Hardware) -> Failed:
    footprint, budget = planner.footprint, planner.budget
    has = f"{format_bytes(budget.bytes)} is {'allowed' if recipe.memory_limit else 'free'} on {hardware.device}"
    row, weights = f"The longest row, of {choice.tokens:,} tokens,", footprint.setup.weight_bytes
    if weights > budget.bytes:
        message = f"The weights of {recipe.pretrained.name} take {format_bytes(weights)}, and {has}."
    elif planner.host_is_too_small(choice.tokens, choice.policy):
        pinned, free = format_bytes(footprint.offloaded_bytes(choice.tokens)), format_bytes(budget.host_bytes or 0)
        message = f"{row} would offload {pinned} to pinned host memory, and the host has {free} free."
    else:
        needed = footprint.setup.resident_bytes + footprint.step_bytes(choice.tokens, choice.policy)
        message = f"{row} needs an estimated {format_bytes(needed)}, and {has}."
    remedies = ", or with ".join(planner.remedies())
    hint = (
        f"It would fit with {remedies}." if remedies else "Use a smaller model or more memory; see mlkit optimize plan."
    )
    return Failed("does_not_fit", message, hint)
