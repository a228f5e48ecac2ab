"""Fits a run into memory before any weight is loaded, by sizing its batches and streaming its weights."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from lora_ops.chat.prompts import Prompt
from lora_ops.choices import StreamWeights
from lora_ops.data.examples import Example, count_tokens, sequences_of, smallest_parts
from lora_ops.engine.budget import free_bytes
from lora_ops.kernels.cpu.builds import is_built
from lora_ops.loading.assembly import Recipe
from lora_ops.loading.hardware import Hardware
from lora_ops.loading.streaming import StreamingPlan
from lora_ops.memory.generation import NO_GENERATION, GenerationNeeds, generation_needs
from lora_ops.memory.host import available_host_bytes
from lora_ops.memory.planner import Budget, MemoryPlan, Planner, estimate
from lora_ops.memory.setup import Setup
from lora_ops.memory.streaming import (
    as_stored,
    cannot_stream,
    pinnable_bytes,
    streaming_cost,
    streaming_obstacle,
)
from lora_ops.memory.target import RUNTIME_BYTES
from lora_ops.memory.teacher import with_teacher
from lora_ops.memory.tiling import shared_length, tiling_for
from lora_ops.model.batching import BatchLimits, packed_tokens
from lora_ops.rank_info import RankInfo
from mlkit_core.errors import Failed
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag
from mlkit_core.units import counted, format_bytes

EVALUATION_WAVE = 16
"""`eval` takes this many micro-batches through a streamed layer at once, if memory allows."""


class TeacherWork(NamedTuple):
    """Describes a teacher that scores each step's examples, on the same device as its student."""

    recipe: Recipe
    stream_weights: StreamWeights
    step_tokens: int


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Describes the work that a model is loaded for."""

    examples: Sequence[Example]
    step_tokens: int = 0
    """One rank gets at most this many tokens in a step."""
    stream_weights: StreamWeights = "off"
    prompts: Sequence[Prompt] = ()
    """Replies are generated to these, with up to `reply_tokens` tokens each."""
    reply_tokens: int = 0
    samples: int = 1
    """Each prompt gets this many replies."""
    replies_at_once: int = 0
    """If each step samples its own replies, one rank generates this many."""
    teacher: TeacherWork | None = None


class Fit(NamedTuple):
    """Says how a run uses its memory."""

    limits: BatchLimits
    memory_limit: int | None
    """Tensors may take this many bytes on each device."""
    streaming: StreamingPlan | None = None
    teacher: "Fit | None" = None
    shards: int = 1


def largest_step_tokens(examples: Sequence[Example], batch_size: int, world_size: int) -> int:
    """Return the most tokens that one rank can get in a step, which is if it gets the longest examples."""
    examples_per_rank = math.ceil(batch_size / world_size)
    return sum(heapq.nlargest(examples_per_rank, map(len, examples)))


def fit_to_memory(recipe: Recipe, work: Workload, rank: RankInfo, progress: Progress) -> Fit:
    """Choose how a training run uses its memory. Raise `does_not_fit` if the longest row cannot fit."""
    hardware = recipe.hardware
    obstacle = _streaming_obstacle(recipe, work)
    if not recipe.pretrained.spec.exact or hardware.execution.path == "stock":
        # Too little is known of such a model's needs to refuse it, so it runs one example at a time.
        return Fit(
            BatchLimits(1), recipe.memory_limit, teacher=_fit_teacher_alone(work, progress), shards=recipe.shards
        )

    recipe = _sharded_within_machines(recipe, work, rank, progress)
    planner = _planner(recipe, work, rank, can_stream=obstacle is None)
    teacher_fit = None
    if work.teacher:
        planner, teacher_fit = _fit_teacher(planner, work.teacher, work, progress)
    planner, choice = _choose(planner, _wanted_tokens(planner, hardware, work), work.step_tokens)
    if not choice.fits:
        raise _refusal(planner, choice, recipe, obstacle if work.stream_weights == "auto" else None)

    streaming = _streaming_plan(planner, choice)
    if streaming:
        _announce(f"{_what_is_streamed(choice)} {_cost(choice, streaming, work, hardware)}", planner, progress)
    setup = choice.footprint.setup
    step_budget = planner.budget.for_step(setup)
    limits = BatchLimits(choice.tokens, choice.wave_tokens, generation_bytes=step_budget)
    return Fit(limits, setup.resident_bytes + step_budget, streaming, teacher_fit, recipe.shards)


def _sharded_within_machines(recipe: Recipe, work: Workload, rank: RankInfo, progress: Progress) -> Recipe:
    """Give each machine a copy of the sharded weights if that fits, so that no gather has to cross the network."""
    if recipe.shards <= rank.local_world_size or rank.world_size % rank.local_world_size:
        return recipe
    one_copy_each = replace(recipe, shards=rank.local_world_size)
    planner = _planner(one_copy_each, work, rank, can_stream=False)
    _, choice = _choose(planner, _wanted_tokens(planner, recipe.hardware, work), work.step_tokens)
    if not choice.fits:
        progress.note(f"One machine has no room for the weights, so they are sharded over all {recipe.shards} ranks")
        return recipe
    progress.note(f"The weights fit on one machine, so each keeps a copy, over {counted(one_copy_each.shards, 'rank')}")
    return one_copy_each


def _fit_teacher(student: Planner, teacher: TeacherWork, work: Workload, progress: Progress) -> tuple[Planner, Fit]:
    """Choose how the teacher uses the memory that the student can spare. Also return the student's new planner."""
    own_work = Workload(examples=work.examples, stream_weights=teacher.stream_weights)
    can_stream = _streaming_obstacle(teacher.recipe, own_work) is None
    planner = _planner(teacher.recipe, own_work, RankInfo(), can_stream).for_evaluation()
    if student.budget.runtime is not None:  # The libraries' workspaces are not allocated yet.
        student = replace(
            student, budget=replace(student.budget, runtime=RUNTIME_BYTES[planner.footprint.setup.device])
        )
    student, choice = with_teacher(student, planner, teacher.step_tokens)
    setup = choice.footprint.setup
    streaming = None
    if setup.streamed_layers:
        # The student may need the host's memory, for its own weights or for its activations.
        streaming = StreamingPlan(tuple(setup.streamed_indices), setup.streams_vocabulary, pinned_bytes=0)
        read_bytes = format_bytes(setup.streamed_layer_bytes + setup.streamed_head_bytes)
        message = (
            f"mlkit streams {setup.streamed_layers} of the teacher's {len(setup.layers)} layers. "
            f"Their {read_bytes} are read once for every {choice.tokens_at_once:,} tokens that it scores."
        )
        if teacher.stream_weights == "on":
            progress.note(message)
        else:
            progress.warn(f"The teacher does not fit whole beside the student. {message}")
    return student, Fit(BatchLimits(choice.tokens, choice.wave_tokens), None, streaming)


def _fit_teacher_alone(work: Workload, progress: Progress) -> Fit | None:
    """Fit the teacher, if there is one, without regard to a student whose needs are not known."""
    if work.teacher is None:
        return None
    own_work = Workload(examples=work.examples, stream_weights=work.teacher.stream_weights)
    return fit_for_evaluation(work.teacher.recipe, own_work, progress)


def fit_for_evaluation(recipe: Recipe, work: Workload, progress: Progress) -> Fit:
    """Choose whether `eval` or `predict` streams the weights. Refuse neither, as the estimate is an upper bound."""
    micro_batch_tokens = tiling_for(recipe.hardware.device.type).micro_batch_tokens
    resident = Fit(BatchLimits(micro_batch_tokens), None)
    if _streaming_obstacle(recipe, work):
        return resident

    planner = _planner(recipe, work, RankInfo(), can_stream=True)
    host_bytes = planner.budget.host_bytes
    planner = planner.for_evaluation()
    wave_tokens = min(max(1, count_tokens(work.examples)), EVALUATION_WAVE * micro_batch_tokens)
    planner, choice = _choose(planner, micro_batch_tokens, wave_tokens)
    setup = choice.footprint.setup
    if not setup.streamed_layers:
        return resident

    on_disk = as_stored(setup)
    read_bytes = format_bytes(on_disk.streamed_layer_bytes + on_disk.streamed_head_bytes)
    occasions = []
    if work.examples:
        occasions.append(f"for every {choice.wave_tokens:,} tokens of the loss")
    if work.prompts:
        occasions.append("for each token that a batch of replies grows by")
    cost = f"Their {read_bytes} are read once {', and once '.join(occasions)}."
    _announce(f"{_what_is_streamed(choice)} {cost}", planner, progress)
    pinned_bytes = pinnable_bytes(setup, host_bytes, offloaded_bytes=0)
    streaming = StreamingPlan(tuple(setup.streamed_indices), setup.streams_vocabulary, pinned_bytes)
    limits = BatchLimits(choice.tokens, choice.wave_tokens, generation_bytes=planner.budget.for_step(setup))
    return Fit(limits, None, streaming)


def _streaming_obstacle(recipe: Recipe, work: Workload) -> str | None:
    """Return why the weights cannot be streamed, if they cannot. If streaming was asked for, that is an error."""
    obstacle = streaming_obstacle(recipe.pretrained.spec.storage, recipe.hardware.execution, recipe.shards)
    if not obstacle and recipe.pretrained.adapter:
        obstacle = recipe.pretrained.adapter.streaming_obstacle
    if obstacle and work.stream_weights == "on":
        raise cannot_stream(obstacle)
    return obstacle


def _planner(recipe: Recipe, work: Workload, rank: RankInfo, can_stream: bool) -> Planner:
    spec = recipe.pretrained.spec
    hardware = recipe.hardware
    footprint = estimate(
        spec,
        recipe.lora,
        hardware.execution,
        hardware.device.type,
        quantized=hardware.quantize == "nf4",
        shards=recipe.shards,
        threads=torch.get_num_threads(),
        native=is_built() and hardware.config.backend in ("auto", "native"),
        triton=hardware.config.backend != "torch",
    )
    shares_prefixes = hardware.execution.path == "fused" and not footprint.setup.dropout
    return Planner(
        footprint,
        _budget(recipe.memory_limit, hardware.device, rank),
        recipe.memory,
        longest_row=max((packed_tokens([part], shares_prefixes) for part in smallest_parts(work.examples)), default=1),
        sequences_per_row=2 if work.examples and work.examples[0].is_pair else 1,
        stream_weights=work.stream_weights,
        can_stream=can_stream,
        can_stream_vocabulary=not recipe.lora.changes_vocabulary(spec),
        generation=_generation_needs(footprint.setup, work, is_fused=hardware.execution.path == "fused"),
        sampled_tokens=work.examples[0].sequences[0].supervised_tokens if work.replies_at_once else 0,
    )


def _generation_needs(setup: Setup, work: Workload, is_fused: bool) -> GenerationNeeds:
    if not work.prompts:
        return NO_GENERATION
    longest = max(len(prompt.token_ids) for prompt in work.prompts) + work.reply_tokens
    return generation_needs(setup, longest, work.replies_at_once or len(work.prompts) * work.samples, is_fused)


def _budget(memory_limit: int | None, device: torch.device, rank: RankInfo) -> Budget:
    host_bytes_per_rank = available_host_bytes() // rank.local_world_size
    is_cpu = device.type == "cpu"
    host_bytes = None if is_cpu else host_bytes_per_rank
    if memory_limit:
        return Budget(memory_limit, host_bytes=host_bytes)
    # The runtime is loaded already, so what is free now needs no allowance for it.
    return Budget(host_bytes_per_rank if is_cpu else free_bytes(device), runtime=0, host_bytes=host_bytes)


def _wanted_tokens(planner: Planner, hardware: Hardware, work: Workload) -> int:
    """Return the micro-batch size that would be fastest if memory allowed it."""
    if hardware.execution.path != "fused":
        return 1  # The other paths take one example at a time.
    if work.replies_at_once:
        return planner.micro_batch_for_groups(len(work.examples[0].sequences))
    tokens = planner.footprint.tiling.micro_batch_tokens
    if planner.footprint.setup.dropout:
        return tokens
    # A prefix that all sequences share is computed once, so it should not crowd them out of the micro-batch.
    sequences = sequences_of(work.examples)
    return tokens + min(shared_length(sequences[0].token_ids, each.token_ids) for each in sequences)


def _choose(planner: Planner, wanted_tokens: int, step_tokens: int) -> tuple[Planner, MemoryPlan]:
    """Return the choice, and the planner whose budget it keeps to."""
    choice = planner.choose(wanted_tokens, step_tokens=step_tokens)
    setup = choice.footprint.setup
    is_users_limit = planner.budget.runtime is None
    if not setup.streamed_layers or is_users_limit:
        return planner, choice
    # Resident layers would take all the free memory, and the libraries' workspaces are not allocated yet.
    careful = replace(planner, budget=replace(planner.budget, runtime=RUNTIME_BYTES[setup.device]))
    careful_choice = careful.choose(wanted_tokens, step_tokens=step_tokens)
    return (careful, careful_choice) if careful_choice.fits else (planner, choice)


def _streaming_plan(planner: Planner, choice: MemoryPlan) -> StreamingPlan | None:
    setup = choice.footprint.setup
    if not setup.streamed_layers:
        return None
    pinned_bytes = pinnable_bytes(setup, planner.budget.host_bytes, choice.offloaded_bytes)
    return StreamingPlan(tuple(setup.streamed_indices), setup.streams_vocabulary, pinned_bytes)


def _announce(message: str, planner: Planner, progress: Progress) -> None:
    """Say what is streamed. Where the user did not ask for streaming, this is a warning."""
    if planner.stream_weights == "on":
        progress.note(message)
    else:
        progress.warn(f"The model does not fit whole in {format_bytes(planner.budget.bytes)}. {message}")


def _what_is_streamed(choice: MemoryPlan) -> str:
    setup = choice.footprint.setup
    layers = f"{setup.streamed_layers} of the {len(setup.layers)} layers"
    if setup.streams_vocabulary:
        return f"mlkit streams {layers}, the embeddings and the head."
    return f"mlkit streams {layers}. The embeddings and the head stay resident, because the adapter may change them."


def _cost(choice: MemoryPlan, streaming: StreamingPlan, work: Workload, hardware: Hardware) -> str:
    """Say how much a step reads, and whether it will have to wait for that."""
    setup = choice.footprint.setup
    waves = choice.waves_in(work.step_tokens)
    gpu_name = "" if setup.on_cpu else torch.cuda.get_device_name(hardware.device)
    cost = streaming_cost(setup, waves, gpu_name)
    is_all_pinned = streaming.pinned_bytes == setup.streamed_layer_bytes + setup.streamed_head_bytes
    source = "disk"
    tokens_to_hide = cost.tokens_to_hide_disk
    if cost.tokens_to_hide_host and is_all_pinned:
        source = "pinned host memory"
        tokens_to_hide = cost.tokens_to_hide_host
    elif streaming.pinned_bytes:
        source = f"disk and {format_bytes(streaming.pinned_bytes)} of pinned host memory"
    in_parts = f", since memory holds only {choice.wave_tokens:,} of its tokens at once" if waves > 1 else ""
    verdict = "so they will wait for it" if work.step_tokens < tokens_to_hide else "so it should cost little time"
    if work.replies_at_once:
        read_bytes = format_bytes(setup.streamed_layer_bytes + setup.streamed_head_bytes)
        return f"Their {read_bytes} are read from {source} for each token that a step's replies grow by, which is slow."
    return (
        f"A step reads about {format_bytes(cost.bytes_per_step)} from {source}{in_parts}. The reading overlaps fully "
        f"with computing in steps of an estimated {counted(tokens_to_hide, 'token')} or more. These steps have up to "
        f"{work.step_tokens:,}, {verdict}."
    )


def _refusal(planner: Planner, choice: MemoryPlan, recipe: Recipe, obstacle: str | None) -> Failed:
    """Return the error for a run that does not fit. `obstacle` is why streaming, which might help, is not possible."""
    setup = choice.footprint.setup
    budget = planner.budget
    has = f"{format_bytes(budget.bytes)} is {'allowed' if recipe.memory_limit else 'free'} on {recipe.hardware.device}"
    row = f"The longest row, of {choice.tokens:,} tokens,"
    if setup.weight_bytes > budget.bytes and not setup.streamed_layers:
        message = f"The weights of {recipe.pretrained.name} take {format_bytes(setup.weight_bytes)}, and {has}."
    elif planner.host_is_too_small(choice.tokens, choice.policy):
        pinned = format_bytes(choice.offloaded_bytes)
        free = format_bytes(budget.host_bytes or 0)
        message = f"{row} would offload {pinned} to pinned host memory, and the host has {free} free."
    else:
        if planner.generation.least_bytes > choice.step_bytes and not planner.sampled_tokens:
            row = f"The longest reply for {flag('--eval-metric')}"
        needed = format_bytes(setup.resident_bytes + max(choice.step_bytes, planner.generation.least_bytes))
        streamed = " even with the weights streamed" if setup.streamed_layers else ""
        message = f"{row} needs an estimated {needed}{streamed}, and {has}."
    if budget.reserved:
        message += f" The teacher takes {format_bytes(budget.reserved)} of that."
    if obstacle:
        message += f" The weights cannot be streamed, because {obstacle}."
    remedies = ", or with ".join(planner.remedies())
    if remedies:
        return Failed("does_not_fit", message, f"It would fit with {remedies}.")
    return Failed("does_not_fit", message, f"Use a smaller model or more memory; see {command('optimize plan')}.")
