"""Replaces a plan's estimates by measurements, where real steps on this machine can give them."""

from collections.abc import Mapping
from typing import Any

import torch

from lora_ops.commands.plan_data import PlannedData
from lora_ops.commands.planned_run import PlannedRun
from lora_ops.commands.results import Measurement, PlanResult
from lora_ops.data.examples import count_tokens
from lora_ops.failures import translating_oom_errors
from lora_ops.loading.hardware import Hardware, HardwareConfig, choose_hardware
from lora_ops.memory.footprint import CheckpointPolicy, Footprint
from lora_ops.training.trial import Trial
from mlkit_core.progress import Progress

REFERENCE_PASS_COST = 0.5
"""A reference pass is a forward pass alone, which takes about this fraction of a training step's time."""


def with_measurement(
    result: PlanResult,
    run: PlannedRun,
    config: Mapping[str, Any],
    footprint: Footprint,
    policy: CheckpointPolicy,
    progress: Progress,
) -> PlanResult:
    """Run the plan's step, and return the plan with what was measured."""
    setup = footprint.setup
    hardware = _hardware_here(result, run, setup.on_cpu)
    trial = Trial(
        config=config,
        lora=run.lora,
        hardware=hardware,
        footprint=footprint,
        policy=policy,
        sequences=result.rows_per_pass * run.sequences_per_row,
        length=run.length,
        baseline_checkpoints=result.baseline != "peft",
        steps=run.data.first_steps() if run.data and not run.sampled_tokens else [],
        progress=progress,
    )
    with translating_oom_errors():
        measured = trial.measure()

    layers = len(run.spec.layers)
    dtype = hardware.execution.precision.dtype
    measurement = Measurement(device=str(hardware.device), dtype=dtype, layers=layers, **measured._asdict())
    update: dict[str, Any] = {"measurement": measurement}
    warnings = []
    ran_whole = measured.layers_run == layers
    if not ran_whole:
        warnings.append(f"Only 2 of the {layers} layers ran at a time, at true width. The rest is extrapolated.")

    if run.sampled_tokens:
        warnings.append("The steps ran without sampling, so the plan's own figures are still estimates.")
    elif result.streamed_layers:
        warnings.append("The steps ran on resident weights, so the plan's own figures are still estimates.")
    elif hardware.device.type != setup.device or setup.shards > 1:
        warnings.append(f"The steps ran on {hardware.device} alone, so the plan's own figures are still estimates.")
    else:
        update["basis"] = "measured" if ran_whole else "extrapolated"
        update["peak_bytes"] = measured.peak_bytes
        update["baseline_peak_bytes"] = measured.baseline_peak_bytes
        update["fits"] = measured.peak_bytes + result.overhead_bytes <= result.budget_bytes
        if run.data:
            update["estimated_seconds"] = _estimated_seconds(run, run.data, measured.data_seconds)
    update["warnings"] = result.warnings + progress.warn_all(warnings)
    return result.model_copy(update=update)


def _hardware_here(result: PlanResult, run: PlannedRun, is_planned_for_cpu: bool) -> Hardware:
    """Return the hardware on this machine that is nearest to the plan's."""
    if is_planned_for_cpu:
        wanted = result.pick(HardwareConfig, device="cpu")
    elif torch.cuda.is_available():
        wanted = result.pick(HardwareConfig, device=run.request.device)
    else:
        # The dtype that was chosen for a GPU may be emulated on this CPU, and take many times as long.
        wanted = result.pick(HardwareConfig, device="cpu", dtype=run.request.dtype)
    return choose_hardware(wanted, run.spec, run.lora)


def _estimated_seconds(run: PlannedRun, data: PlannedData, first_steps_seconds: float) -> float:
    """Estimate the whole run's time from that of its first steps."""
    tokens_per_second = sum(map(count_tokens, data.first_steps())) / first_steps_seconds * run.request.nproc
    tokens = float(data.tokens)
    if run.objective.needs_reference:
        # The reference pass scores each example that the run uses, once.
        tokens += REFERENCE_PASS_COST * min(data.tokens, count_tokens(data.examples))
    return round(tokens / tokens_per_second, 1)
