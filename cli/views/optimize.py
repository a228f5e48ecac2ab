"""Formats the results of the `optimize` commands."""

import math

import click

from lora_ops.commands.results import (
    CacheResult,
    EvalResult,
    ExportResult,
    InspectResult,
    PlanResult,
    Sample,
)
from lora_ops.launch.results import SampleReply, TrainResult
from mlkit_core.text import printable, shortened
from mlkit_core.units import format_bytes

from ..output import uses_colour
from .plan import plan_report
from .tables import cell, field_table, join_sections, render, table, verdicts

BAR_WIDTH = 40
NOTES_SHOWN = 10
CONTEXT_SHOWN = 600
"""This many characters are shown of a long stretch that is not supervised."""
_IN_THE_SCORE_TABLE = ("loss", "metrics", "intervals", "replies", "cut_replies")


@render.register
def _inspection(result: InspectResult) -> str:
    sections = [field_table(result), _length_histogram(result)]
    if result.row_notes:
        rows = [(note.row, note.kind.replace("_", " "), note.reason) for note in result.row_notes[:NOTES_SHOWN]]
        notes = table(rows, ("row", "what", "why"))
        if len(result.row_notes) > NOTES_SHOWN:
            notes += "\n--json lists more of them."
        sections.append(notes)
    return join_sections(*sections, *map(_sample, result.samples))


def _length_histogram(result: InspectResult) -> str:
    most_rows = max(bucket.rows for bucket in result.lengths)
    rows = []
    for bucket in result.lengths:
        bar = "█" * math.ceil(BAR_WIDTH * bucket.rows / most_rows)
        rows.append((f"{bucket.min_tokens:,}-{bucket.max_tokens:,}", f"{bucket.rows:,}", bar))
    return table(rows, ("tokens", "rows", ""))


def _sample(sample: Sample) -> str:
    """Return an example's text, with the part that is supervised marked."""
    legend = "in green" if uses_colour() else "in ⟦ ⟧"
    title = f"{sample.row}, {sample.reply}" if sample.reply else sample.row
    parts = [click.style(f"{title}: {sample.tokens:,} tokens, supervised text {legend}\n", bold=True)]
    for segment in sample.segments:
        text = printable(segment.text)
        if segment.supervised:
            parts.append(click.style(text, fg="green") if uses_colour() else f"⟦{text}⟧")
        elif len(text) > CONTEXT_SHOWN:
            half = CONTEXT_SHOWN // 2
            parts.append(f"{text[:half]} [… {len(text) - CONTEXT_SHOWN:,} characters …] {text[-half:]}")
        else:
            parts.append(text)
    return "".join(parts).rstrip("\n")


@render.register
def _evaluation(result: EvalResult) -> str:
    has_scores = bool(result.metrics) or result.base_metrics is not None
    if not has_scores:
        return join_sections(field_table(result), verdicts(result.checks))
    in_score_table = {name: None for name, _ in result if name.removeprefix("base_") in _IN_THE_SCORE_TABLE}
    other_fields = field_table(result.model_copy(update=in_score_table))
    samples = [_sample_reply(sample) for sample in result.samples]
    return join_sections(other_fields, _score_table(result), *samples, verdicts(result.checks))


def _score_table(result: EvalResult) -> str:
    """Return the loss and the metrics, with a column for the base model if it was evaluated too."""

    def column(
        loss: float | None, metrics: dict[str, float], intervals: dict[str, list[float]], cut_replies: int | None
    ) -> list[str]:
        cells = [cell(loss)]
        for name, value in metrics.items():
            low, high = intervals[name]
            cells.append(f"{value:.4g} ({low:.3g} to {high:.3g})")
        if metrics:
            cells.append(f"{cut_replies:,} of {result.replies:,}")
        return cells

    columns = {}
    if result.base_metrics is not None:
        base_intervals = result.base_intervals or {}
        columns["base model"] = column(result.base_loss, result.base_metrics, base_intervals, result.base_cut_replies)
    heading = "adapter" if result.adapter else "model"
    columns[heading] = column(result.loss, result.metrics, result.intervals, result.cut_replies)

    labels = ["loss"]
    if result.metrics:
        labels += [f"{name} (95% interval)" for name in result.metrics]
        labels.append("cut at the token limit")
    return table(zip(labels, *columns.values(), strict=False), ("", *columns))


@render.register
def _training(result: TrainResult) -> str:
    in_other_tables = dict.fromkeys(["metrics", "base_metrics", "rollout_metrics", "reward_files"])
    sections = [field_table(result.model_copy(update=in_other_tables))]
    if result.rollout_metrics:
        heading = "the last step's replies" if result.best_step is None else "the validation replies"
        sections.append(table(result.rollout_metrics.items(), (heading, "")))
    if result.metrics:
        rows = [(name, result.base_metrics.get(name), value) for name, value in result.metrics.items()]
        sections.append(table(rows, ("validation", "before", "after")))
    if result.samples:
        sample = result.samples[0]
        label = "after" if sample.reward is None else f"reward {sample.reward:g}"
        sections.append(_sample_reply(sample, base_label="before", reply_label=label))
    return join_sections(*sections)


def _sample_reply(sample: SampleReply, base_label: str = "base model", reply_label: str = "reply") -> str:
    """Return a prompt, its reference and the replies to it, each shortened to one line."""
    texts = [
        (sample.row, sample.prompt),
        ("reference", sample.reference),
        (base_label, sample.base_reply),
        (reply_label, sample.reply),
    ]
    return table((label, shortened(" ".join(text.split()), 200)) for label, text in texts if text is not None)


@render.register
def _export(result: ExportResult) -> str:
    gguf, *others = map(printable, result.files)
    return "\n".join([f"{gguf} ({result.gguf_type}, {format_bytes(result.size_bytes)})", *others])


@render.register
def _cache(result: CacheResult) -> str:
    rows = [
        (each.model, each.form, format_bytes(each.size_bytes), each.last_used, each.in_use, each.complete)
        for each in result.items
    ]
    headings = ("model", "form", "size", "last used", "in use", "complete")
    lines = [table(rows, headings, shrink=[0]), ""] if rows else []
    if result.removed:
        freed = format_bytes(sum(each.size_bytes for each in result.removed))
        lines.append(f"Removed {freed} of converted weights.")
    held = format_bytes(sum(each.size_bytes for each in result.items)) if rows else "nothing"
    return "\n".join([*lines, f"{printable(result.folder)} holds {held}."])


@render.register
def _plan(plan: PlanResult) -> str:
    return plan_report(plan)
