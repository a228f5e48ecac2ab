"""Formats the results of the `optimize` commands."""

import math

import click

from lora_ops.commands.results import (
    CacheResult,
    EvalResult,
    ExportResult,
    InspectResult,
    OtherAdapterScores,
    PlanResult,
    Sample,
    WorstRow,
)
from lora_ops.launch.results import SampleReply, TrainResult
from lora_ops.objectives import samples_replies
from mlkit_core.text import printable, shortened
from mlkit_core.units import format_bytes, format_duration

from ..output import uses_colour
from .plan import plan_report
from .tables import cell, field_table, join_sections, render, table, verdicts

BAR_WIDTH = 40
NOTES_SHOWN = 10
CONTEXT_SHOWN = 600
"""This many characters are shown of a long stretch that is not supervised."""
_IN_THE_SCORE_TABLE = (
    "loss",
    "metrics",
    "intervals",
    "replies",
    "cut_replies",
    "pass_at_k",
    "compared_with",
    "differences",
)
_SHOWN_BEFORE_THE_DETAILS = (
    *("adapter", "task_id", "steps", "train_seconds", "best_step", "first_loss", "final_loss", "peak_bytes"),
    *("eval_loss", "base_eval_loss", "reward", "base_reward", "kl", "base_kl", "reward_accuracy", "reward_margin"),
    *("metrics", "base_metrics", "rollout_metrics", "function_files"),
)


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
    for image in sample.images:
        name = printable(image.path or "image")
        parts.append(f"{name}: {image.width:,} x {image.height:,} pixels, {image.tokens:,} tokens\n")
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
    worst = _worst_rows(result.worst_rows)
    has_scores = bool(result.metrics) or result.base_metrics is not None or result.compared_with is not None
    if not has_scores:
        return join_sections(field_table(result), worst, verdicts(result.checks))
    in_score_table = {name: None for name, _ in result if name.removeprefix("base_") in _IN_THE_SCORE_TABLE}
    other_fields = field_table(result.model_copy(update=in_score_table))
    base_label = _label_of(result.compared_with) if result.compared_with else "base model"
    samples = [_sample_reply(sample, base_label) for sample in result.samples]
    return join_sections(_score_table(result), *samples, worst, f"Details\n{other_fields}", verdicts(result.checks))


def _label_of(other: OtherAdapterScores) -> str:
    return "other adapter" if other.adapter else f"endpoint {other.model}"


def _score_table(result: EvalResult) -> str:
    """Return the loss and the metrics, with columns for a model that was compared and for the difference."""

    def with_interval(value: float, interval: list[float]) -> str:
        low, high = interval
        return f"{value:.4g} ({low:.3g} to {high:.3g})"

    def column(figures: EvalResult | OtherAdapterScores, prefix: str = "") -> dict[str, str]:
        """Return one model's cells by their labels, from the fields that have this prefix."""
        fields = {name.removeprefix(prefix): value for name, value in figures if name.startswith(prefix)}
        cells = {"loss": cell(fields["loss"])}
        for name, value in fields["metrics"].items():
            cells[f"{name} (95% interval)"] = with_interval(value, fields["intervals"][name])
            cells |= {f"  {name}@{k}": f"{chance:.4g}" for k, chance in fields["pass_at_k"].get(name, {}).items()}
        if fields["metrics"]:
            cells["cut at the token limit"] = f"{fields['cut_replies']:,} of {result.replies:,}"
        return cells

    columns = {}
    if result.base_metrics is not None:
        columns["base model"] = column(result, "base_")
    if result.compared_with:
        columns[_label_of(result.compared_with)] = column(result.compared_with)
    own = columns["adapter" if result.adapter else "model"] = column(result)
    if result.differences:
        columns["difference"] = {
            name if name == "loss" else f"{name} (95% interval)": with_interval(each.value, each.interval)
            for name, each in result.differences.items()
        }
    return table(([label, *(cells.get(label, "") for cells in columns.values())] for label in own), ("", *columns))


def _worst_rows(rows: list[WorstRow]) -> str:
    """Return a line for each of the worst rows, with the start of its texts."""
    if not rows:
        return ""
    text_names = [name for name in ("prompt", "reference", "reply") if any(getattr(row, name) for row in rows)]
    lines = []
    for row in rows:
        texts = [shortened(" ".join((getattr(row, name) or "").split()), 40) for name in text_names]
        place = " ".join([row.row, *filter(None, row.images[:1])])
        lines.append((place, row.loss, *(row.scores.get(name) for name in rows[0].scores), *texts))
    return table(lines, ("worst rows", "loss", *rows[0].scores, *text_names))


@render.register
def _training(result: TrainResult) -> str:
    """Return what a run made and how good that is, and then how it ran."""
    is_finished = result.steps is not None
    if not is_finished:
        return field_table(result)
    scores = _training_scores(result)
    sections = [_training_summary(result), table(scores, ("validation", "before", "after")) if scores else ""]
    if result.samples:
        sample = result.samples[0]
        label = "after" if sample.reward is None else f"reward {sample.reward:g}"
        sections.append(_sample_reply(sample, base_label="before", reply_label=label))
    if result.rollout_metrics:
        heading = "the last step's replies" if result.best_step is None else "the validation replies"
        sections.append(table(result.rollout_metrics.items(), (heading, "")))
    details = field_table(result.model_copy(update=dict.fromkeys(_SHOWN_BEFORE_THE_DETAILS)))
    return join_sections(*sections, f"Details\n{details}")


def _training_summary(result: TrainResult) -> str:
    steps = f"{result.steps:,} in {format_duration(result.train_seconds or 0)}"
    if result.best_step is not None:
        steps += f"; the adapter is from step {result.best_step:,}"
    rows = [("adapter", result.adapter), ("task id", result.task_id), ("steps", steps)]
    if not samples_replies(result.objective or "sft"):  # The loss of sampled replies says nothing about progress.
        rows.append(("training loss", f"{cell(result.first_loss)} at first, {cell(result.final_loss)} at last"))
    if result.best_step is None:
        last_step = {"reward": result.reward, "kl": result.kl}
        rows += [(name, f"{cell(value)} at last") for name, value in last_step.items() if value is not None]
    rows.append(("peak memory", format_bytes(result.peak_bytes or 0)))
    return table(rows)


def _training_scores(result: TrainResult) -> list[tuple[str, float | None, float]]:
    """Return each validation figure's name, its value before training, and the saved adapter's value."""
    if result.best_step is None:
        return []
    scores = [
        ("loss", result.base_eval_loss, result.eval_loss),
        ("reward", result.base_reward, result.reward),
        ("kl", result.base_kl, result.kl),
        ("reward accuracy", None, result.reward_accuracy),
        ("reward margin", None, result.reward_margin),
        *((name, result.base_metrics.get(name), value) for name, value in result.metrics.items()),
    ]
    return [(name, before, after) for name, before, after in scores if after is not None]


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
