"""Handles `optimize plan`: estimates a run's memory on a device, and says what would make it fit."""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from lora_ops.architectures.execution import Execution
from lora_ops.architectures.lora import LoraSpec
from lora_ops.architectures.spec import ModelSpec
from lora_ops.choices import Baseline, PolicyName
from lora_ops.commands.planned_run import PlannedRun, PlannedTeacher
from lora_ops.commands.requests import DATA_FIELDS, PlanRequest
from lora_ops.commands.results import MemoryParts, PlanResult, StreamingEstimate
from lora_ops.data.limits import DEFAULT_MAX_LENGTH
from lora_ops.evaluation.function_names import locate_score
from lora_ops.launch.objective import warn_of_unused_rollout_settings
from lora_ops.launch.settings import RolloutOptions
from lora_ops.loading.acceptance import require_readable_storage, warn_of_dequantizing
from lora_ops.loading.configs import find_described
from lora_ops.loading.teacher import Student, find_teacher, locate_teacher, separate_teacher
from lora_ops.memory.autograd import PeftFootprint
from lora_ops.memory.footprint import CheckpointPolicy, Footprint
from lora_ops.memory.gpus import GPUS
from lora_ops.memory.planner import MemoryPlan, Planner
from lora_ops.memory.setup import Setup
from lora_ops.memory.streaming import (
    DISK_BYTES_PER_SECOND,
    PCIE_BYTES_PER_SECOND,
    streaming_cost,
    streaming_obstacle,
)
from lora_ops.memory.target import Target, find_target, named_gpu
from lora_ops.objectives import samples_replies
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag
from mlkit_core.store.plans import save_plan
from mlkit_core.units import format_bytes

if TYPE_CHECKING:
    from lora_ops.commands.plan_data import PlannedData


_PartsByMethod = dict[Literal["mlkit"] | Baseline, MemoryParts]


def plan(request: PlanRequest, progress: Progress) -> PlanResult:
    with progress.collecting_warnings() as warnings:
        model, config, spec = find_described(str(request.model or request.base_model_architecture), request.revision)
        require_readable_storage(spec.storage, request.quantize)
        warn_of_dequantizing(spec.storage)
        run = _planned_run(request, model, spec, progress)
        target = find_target(request.gpu, request.device, request.nproc, request.memory_limit)
        planner, execution, teacher = run.planner_on(target)

    # Only the fused path takes several rows at once.
    rows_per_step = run.rows_per_rank if execution.path == "fused" else 1
    row_tokens = planner.longest_row
    step_tokens = rows_per_step * row_tokens
    if run.sampled_tokens:  # Sampled replies end anywhere, so a micro-batch is not a whole number of the longest.
        wanted_tokens = min(step_tokens, planner.micro_batch_for_groups(request.group_size))
        choice = planner.choose(wanted_tokens, step_tokens=step_tokens)
    else:
        wanted_tokens = min(step_tokens, planner.footprint.tiling.micro_batch_tokens)
        choice = planner.choose(wanted_tokens, row_tokens, step_tokens)

    setup = choice.footprint.setup
    policy = choice.policy.name(len(spec.layers))
    parts = _memory_parts(run, planner, choice)
    baseline = _baseline(policy, parts)
    # Sampling, scoring and training take turns with the memory that the weights leave.
    room = planner.budget.for_step(setup)
    between_steps = max(planner.generation.least_bytes, min(planner.generation.wanted_bytes, room))
    teacher_setup = teacher.footprint.setup if teacher else None
    whole_teacher = replace(teacher_setup, streamed_layers=0, streams_vocabulary=False) if teacher_setup else None
    caveats = [*run.lora.caveats(spec), *_memory_caveats(planner, choice), *_caveats(run, execution, choice)]
    result = PlanResult(
        optimization_run_id=save_plan(_train_settings(run, planner, execution, choice)),
        model=model,
        lora_rank=request.lora_rank,
        parameters=spec.parameters,
        trainable_parameters=setup.trainable_parameters,
        adapted_modules=run.lora.adapted_modules(spec),
        device=target.name,
        nproc=request.nproc,
        shard=setup.shards > 1,
        **execution.precision._asdict(),
        quantize="nf4" if setup.quantized else "none",
        max_length=run.length,
        rows_per_pass=choice.tokens // row_tokens,
        path=execution.path,
        path_reason=execution.reason,
        autograd_blocks=[],
        memory=policy,
        kept_layers=choice.policy.kept_layers,
        streamed_layers=setup.streamed_layers,
        streaming=_streaming_estimate(choice, step_tokens, target) if setup.streamed_layers else None,
        basis="estimated",
        peak_bytes=_peak_bytes(parts["mlkit"], between_steps, teacher_setup),
        overhead_bytes=planner.budget.overhead(max(choice.step_bytes, between_steps)),
        budget_bytes=target.memory,
        offloaded_bytes=choice.offloaded_bytes,
        fits=choice.fits,
        max_sequence_length=_longest_sequence(planner, choice),
        baseline=baseline,
        baseline_peak_bytes=_peak_bytes(parts[baseline], between_steps, whole_teacher),
        parts=parts,
        sampling_bytes=between_steps or None,
        teacher_bytes=teacher_setup.resident_bytes if teacher_setup else None,
        teacher_streamed_layers=teacher_setup.streamed_layers if teacher_setup else None,
        would_fit_with=[] if choice.fits else [*planner.remedies(), *_smallest_gpu(run)],
        warnings=warnings + progress.warn_all(caveats),
        **_data_fields(run.data),
    )
    if not request.measure:
        return result
    from lora_ops.commands.plan_measurement import with_measurement  # This imports torch.

    return with_measurement(result, run, config, planner.footprint, choice.policy, progress)


def _planned_run(request: PlanRequest, model: str, spec: ModelSpec, progress: Progress) -> PlannedRun:
    lora = request.pick(LoraSpec, rank=request.lora_rank)
    lora.check_targets(spec)
    warn_of_unused_rollout_settings(request, progress)
    teacher = _planned_teacher(request, Student(model, lora, "nf4" if spec.stored_in_4_bits else request.quantize))
    if not request.data:
        length = request.max_length or min(DEFAULT_MAX_LENGTH, spec.max_positions or DEFAULT_MAX_LENGTH)
        if samples_replies(request.objective):
            length += request.max_tokens
        return PlannedRun(request, model, spec, lora, length, None, teacher)
    from lora_ops.commands.plan_data import plan_data  # This imports the readers and the tokenizer.

    data = plan_data(request, model, progress)
    return PlannedRun(request, model, spec, lora, max(data.lengths), data, teacher)


def _planned_teacher(request: PlanRequest, student: Student) -> PlannedTeacher | None:
    """Describe the teacher, if there is one that cannot use the student's own weights."""
    if not request.teacher:
        return None
    teacher = find_teacher(request.teacher)
    _, _, spec = find_described(teacher.name, teacher.revision)
    form = separate_teacher(teacher, spec, request.teacher_quantize, student)
    if form is None:
        return None
    require_readable_storage(spec.storage, form.quantize)
    return PlannedTeacher(spec, teacher.adapter, form)


def _peak_bytes(parts: MemoryParts, between_steps: int, teacher: Setup | None) -> int:
    """Return a step's peak, or what sampling needs if that is more, together with the teacher's weights."""
    step_bytes = parts.activations + parts.loss
    return parts.total + max(0, between_steps - step_bytes) + (teacher.resident_bytes if teacher else 0)


def _memory_parts(run: PlannedRun, planner: Planner, choice: MemoryPlan) -> _PartsByMethod:
    """Return what mlkit and the two baselines need for the same micro-batch."""
    # PEFT cannot stream, so the baselines hold all the weights.
    peft = PeftFootprint(planner.footprint.setup, planner.footprint.tiling, run.length)
    return {
        "mlkit": _parts(choice.footprint, choice.tokens, choice.policy, choice.wave_tokens),
        "peft": _parts(peft, choice.tokens, CheckpointPolicy(len(run.spec.layers))),
        "peft_checkpointing": _parts(peft, choice.tokens, CheckpointPolicy(0)),
    }


def _baseline(policy: PolicyName, parts: _PartsByMethod) -> Baseline:
    """Return the baseline that makes a like trade between memory and time."""
    is_above_checkpointing = parts["mlkit"].total > parts["peft_checkpointing"].total
    if policy == "keep" or (policy == "mixed" and is_above_checkpointing):
        return "peft"
    return "peft_checkpointing"


def _longest_sequence(planner: Planner, choice: MemoryPlan) -> int:
    """Return the longest sequence that fits. A plan that keeps all its weights resident gives the figure for that."""
    if choice.footprint.setup.streamed_layers:
        return planner.longest_sequence()
    return replace(planner, can_stream=False).longest_sequence()


def _data_fields(data: "PlannedData | None") -> dict[str, Any]:
    if data is None:
        return {}
    return {
        "rows": len(data.examples),
        "steps": data.schedule.total_steps,
        "tokens": data.tokens,
        "median_length": statistics.median_low(data.lengths),
    }


def _streaming_estimate(choice: MemoryPlan, step_tokens: int, target: Target) -> StreamingEstimate:
    setup = choice.footprint.setup
    waves = choice.waves_in(step_tokens)
    cost = streaming_cost(setup, waves, target.name)
    speeds = [f"{cost.flops_per_second / 1e12:,.4g} TFLOP/s", f"disk {DISK_BYTES_PER_SECOND / 1e9:g} GB/s"]
    if not setup.on_cpu:
        speeds.append(f"PCIe {PCIE_BYTES_PER_SECOND / 1e9:g} GB/s")
    return StreamingEstimate(
        read_bytes_per_step=cost.bytes_per_step,
        tokens_per_step=step_tokens,
        waves_per_step=waves,
        tokens_to_hide_disk_reads=cost.tokens_to_hide_disk,
        tokens_to_hide_host_reads=cost.tokens_to_hide_host,
        host_bytes_to_pin=None if setup.on_cpu else setup.streamed_layer_bytes + setup.streamed_head_bytes,
        assumptions=", ".join(speeds),
    )


def _parts(footprint: Footprint, tokens: int, policy: CheckpointPolicy, wave_tokens: int = 0) -> MemoryParts:
    setup = footprint.setup
    step = footprint.step_bytes(tokens, policy, wave_tokens)
    loss = footprint.loss_bytes(max(tokens, wave_tokens))
    return MemoryParts(
        weights=setup.weight_bytes,
        adapter=setup.adapter_bytes,
        optimizer=setup.optimizer_bytes,
        activations=step - loss,
        loss=loss,
        total=setup.resident_bytes + step,
    )


def _train_settings(run: PlannedRun, planner: Planner, execution: Execution, choice: MemoryPlan) -> dict[str, Any]:
    """Return the settings that a run takes from this plan."""
    request = run.request
    setup = choice.footprint.setup
    policy = choice.policy.name(len(run.spec.layers))
    as_given = {"targets", "dropout", "dora", "batch_size", "nproc", "shard", "objective", "stream_weights"}
    settings = request.model_dump(include=as_given) | {
        "model": run.model,
        **request.model_dump(include={"revision"}, exclude_none=True),
        "rank": request.lora_rank,
        "max_length": run.length - run.sampled_tokens,
        **execution.precision._asdict(),
        "quantize": "nf4" if setup.quantized else "none",
        "memory": "auto" if policy == "mixed" else policy,
        "device": setup.device if request.device == "auto" else request.device,
    }
    if run.sampled_tokens:
        settings |= request.model_dump(include=set(RolloutOptions.model_fields), exclude_none=True)
        settings["reward"] = list(map(locate_score, request.reward))
    if request.teacher:
        settings["teacher"] = locate_teacher(request.teacher)
    if run.data:
        given_data_fields = DATA_FIELDS & request.model_fields_set
        settings |= run.data.settings.model_dump(mode="json", include={"max_length", *given_data_fields})
    if request.gpu or request.memory_limit:
        # A run's limit is for tensors alone, so it is the plan's budget without the overhead.
        settings["memory_limit"] = max(
            1, planner.budget.reserved + setup.resident_bytes + planner.budget.for_step(setup)
        )
    return settings


def _smallest_gpu(run: PlannedRun) -> list[str]:
    """Return the flag that names the smallest GPU with bfloat16 on which the run fits, if there is one."""
    for name, gpu in sorted(GPUS.items(), key=lambda item: item[1].mebibytes):
        if not gpu.has_bfloat16:
            continue
        if run.planner_on(named_gpu(name)).planner.fits():
            instead = f" in place of {flag('--memory-limit')}" if run.request.memory_limit else ""
            return [flag("--gpu", name) + instead]
    return []


def _memory_caveats(planner: Planner, choice: MemoryPlan) -> Iterator[str]:
    """Yield warnings about what the plan needs of the host's memory."""
    setup = planner.footprint.setup
    offloaded = format_bytes(choice.offloaded_bytes)
    if planner.host_is_too_small(choice.tokens, choice.policy):
        free = format_bytes(planner.budget.host_bytes or 0)
        yield f"Offloading needs {offloaded} of pinned host memory, and {free} is free."
    is_host_unknown = not setup.on_cpu and planner.budget.host_bytes is None
    if is_host_unknown and choice.footprint.setup.streamed_layers and choice.offloaded_bytes:
        yield f"This plan assumes that the host can pin {offloaded} for the activations."
    if setup.quantized and setup.shards > 1:
        whole = format_bytes(replace(setup, shards=1).weight_bytes)
        yield f"Each rank first holds the 4-bit model on its host ({whole})."
        shard = flag("--shard")
        yield f"With {shard}, weights are quantized on the CPU, which is slow. A 4-bit checkpoint avoids that."


def _caveats(run: PlannedRun, execution: Execution, choice: MemoryPlan) -> Iterator[str]:
    """Yield warnings about how far the plan can be trusted, and about why it does not fit."""
    spec = run.spec
    request = run.request
    if not spec.exact:
        yield f"The planner does not know this {spec.family} model, and takes it to be built like Llama."
    if execution.path != "fused":
        yield (
            f"{run.model} trains on the {execution.path} path, because {execution.reason}. There the estimate is not "
            f"an upper bound, and can be 25% off or more. {flag('--measure')} checks it."
        )
    obstacle = streaming_obstacle(spec.storage, execution, shards=1)
    if obstacle and not choice.fits and request.stream_weights == "auto":
        yield f"The weights cannot be streamed, because {obstacle}."
    tensor_bytes = choice.footprint.setup.resident_bytes + choice.step_bytes
    if not choice.fits and request.memory_limit and tensor_bytes <= request.memory_limit:
        yield (
            f"The tensors alone fit in {flag('--memory-limit')}, and they are all that train's limit counts. "
            "plan takes the limit for the device's whole memory, so it also counts the overhead."
        )
    if run.sampled_tokens and choice.footprint.setup.streamed_layers:
        yield "Sampling also reads the streamed weights, once for each token that a step's replies grow by."
    prompt_limit = run.length - run.sampled_tokens
    if spec.max_positions and prompt_limit > spec.max_positions:
        too_long = flag("--max-length", prompt_limit)
        yield f"The model takes at most {spec.max_positions:,} tokens, so train refuses {too_long}."
