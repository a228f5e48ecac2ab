"""Formats the report of `optimize plan`."""

from lora_ops.commands.results import Measurement, PlanResult, StreamingEstimate
from mlkit_core.units import counted, format_bytes, format_duration

from .tables import join_sections, labelled_once, table

BAR_WIDTH = 10
_PARTIAL_BLOCKS = " ▏▎▍▌▋▊▉"
"""The character at index N fills N eighths of a cell."""
_TRAINER_LABELS = {"mlkit": "mlkit", "peft": "PEFT", "peft_checkpointing": "PEFT, checkpointing"}


def plan_report(plan: PlanResult) -> str:
    """Return the planned run's settings, its estimated memory, any measurement, and whether it fits."""
    sections = [_settings(plan), _memory_by_part(plan)]
    if plan.measurement:
        sections.append(_measurement(plan.measurement, _TRAINER_LABELS[plan.baseline]))
    return join_sections(*sections, _conclusion(plan))


def _settings(plan: PlanResult) -> str:
    device = plan.device
    if plan.nproc > 1:
        device += f" x {plan.nproc}"
    if plan.shard:
        device += ", sharded"
    weights = plan.weight_dtype if plan.quantize == "none" else plan.quantize
    memory: str = plan.memory
    if plan.memory == "mixed":
        memory += f" ({counted(plan.kept_layers, 'layer')} kept)"
    if plan.offloaded_bytes:
        memory += f", {format_bytes(plan.offloaded_bytes)} off the device"

    rows = [
        ("model", f"{plan.model}, {plan.parameters:,} parameters"),
        ("adapter", f"rank {plan.lora_rank}, {plan.trainable_parameters:,} parameters"),
        ("device", device),
        ("path", plan.path),
        ("precision", f"{weights} weights, {plan.dtype} compute"),
    ]
    if plan.rows:
        rows.append(("data", f"{plan.rows:,} rows; median {plan.median_length:,} tokens, longest {plan.max_length:,}"))
    rows.append(("micro-batch", f"{counted(plan.rows_per_pass, 'row')} of {plan.max_length:,} tokens"))
    rows.append(("memory", memory))
    if plan.streaming:
        rows += _streaming_rows(plan.streamed_layers, plan.streaming)
    if plan.sampling_bytes:
        rows.append(("sampling", f"{format_bytes(plan.sampling_bytes)}, in turns with the activations and the loss"))
    if plan.teacher_bytes:
        streamed = counted(plan.teacher_streamed_layers or 0, "layer")
        rows.append(("teacher", f"{format_bytes(plan.teacher_bytes)} on the device, {streamed} streamed"))
    return table(rows)


def _conclusion(plan: PlanResult) -> str:
    """Return the peak, whether it fits, what would make it fit, and the plan's id."""
    needed = format_bytes(plan.peak_bytes + plan.overhead_bytes)
    fits = "yes" if plan.fits else "no"
    longest = f"{plan.max_sequence_length:,} tokens (estimated)" if plan.max_sequence_length else "none fits"
    rows = [
        ("peak", f"{format_bytes(plan.peak_bytes)} ({plan.basis})"),
        ("overhead", f"{format_bytes(plan.overhead_bytes)} (an allowance for the runtime)"),
        ("fits", f"{fits}: needs {needed} of {format_bytes(plan.budget_bytes)}"),
        *labelled_once("would fit with", plan.would_fit_with),
        ("saving", f"{plan.vram_peak_memory_savings_pct}% against {_TRAINER_LABELS[plan.baseline]}"),
        ("longest sequence that fits", longest),
    ]
    if plan.steps:
        rows.append(("steps", f"{plan.steps:,}, over {plan.tokens:,} tokens"))
    if plan.estimated_seconds:
        rows.append(("time", f"{format_duration(plan.estimated_seconds)} (estimated)"))
    usage = " (train with --plan)" if plan.fits else ""
    rows.append(("plan", plan.optimization_run_id + usage))
    return table(rows)


def _streaming_rows(layers: int, estimate: StreamingEstimate) -> list[tuple[str, str]]:
    in_waves = f", in {estimate.waves_per_step} waves" if estimate.waves_per_step > 1 else ""
    read = format_bytes(estimate.read_bytes_per_step)
    rows = [
        ("streamed", counted(layers, "layer")),
        ("reading", f"{read} in a step of {estimate.tokens_per_step:,} tokens{in_waves}"),
        ("no waiting from", f"{estimate.tokens_to_hide_disk_reads:,} tokens a step, read from disk (estimated)"),
    ]
    if estimate.tokens_to_hide_host_reads and estimate.host_bytes_to_pin:
        pinned = format_bytes(estimate.host_bytes_to_pin)
        rows.append(("", f"{estimate.tokens_to_hide_host_reads:,} tokens a step, read from {pinned} of host memory"))
    if estimate.tokens_per_step < estimate.tokens_to_hide_disk_reads:
        rows.append(("", "A step of this size would wait for the disk."))
    return [*rows, ("assuming", estimate.assumptions)]


def _memory_by_part(plan: PlanResult) -> str:
    """Return a row for each part of the memory, and a column of bars for each of mlkit and PEFT."""
    columns = [dict(parts) for parts in plan.parts.values()]
    largest = max(column["total"] for column in columns)
    rows = []
    for part in columns[0]:
        bars = [_bar(column[part], largest) for column in columns]
        rows.append((part, *bars))
    labels = [_TRAINER_LABELS[trainer] for trainer in plan.parts]
    return table(rows, ("estimated", *labels))


def _bar(size: int, largest: int) -> str:
    """Return a size in bytes, followed by a bar that would be BAR_WIDTH long for `largest`."""
    whole_blocks, eighths = divmod(int(8 * BAR_WIDTH * size / largest), 8)
    return f"{format_bytes(size):10} " + "█" * whole_blocks + _PARTIAL_BLOCKS[eighths]


def _measurement(measured: Measurement, baseline: str) -> str:
    ran_every_layer = measured.layers_run == measured.layers
    basis = "measured" if ran_every_layer else f"extrapolated from {measured.layers_run} layers"
    rows = [
        ("peak", format_bytes(measured.peak_bytes), format_bytes(measured.baseline_peak_bytes)),
        ("micro-batch", f"{measured.step_seconds:,.2f} s", f"{measured.baseline_step_seconds:,.2f} s"),
        ("gradient error", f"{measured.gradient_error:.1e}", ""),
    ]
    return table(rows, (f"{basis} on {measured.device}", "mlkit", baseline))
