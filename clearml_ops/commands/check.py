"""Handles `tasks check`, which tests a task's metrics against conditions."""

from typing import NamedTuple

from clearml_ops.commands.hidden_nans import may_be_nan, series_nan_warnings
from clearml_ops.commands.metrics import NO_CURVE, exact_metrics
from clearml_ops.commands.requests import CheckRequest
from clearml_ops.commands.results import Check, short_id
from clearml_ops.commands.tasks import id_fields
from clearml_ops.commands.unlike_evaluations import unlike_evaluation_warnings
from clearml_ops.commands.unlike_losses import unlike_loss_warnings
from clearml_ops.domain.conditions import Condition, MetricSelector, Verdict
from clearml_ops.sources.interface import Source, TaskRecord
from clearml_ops.sources.lookup import failure_status, find_task
from clearml_ops.sources.near_matches import near_names
from mlkit_core.errors import BadInput
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag


class _Measurement(NamedTuple):
    """Holds a task's value of a metric, and the problem that makes it fail any condition, if there is one."""

    value: float | None
    problem: str | None = None


def check_task(request: CheckRequest, progress: Progress) -> Check:
    """Return a verdict for each condition, with warnings about anything that makes the verdicts doubtful."""
    conditions = [Condition.parse(text) for text in request.conditions]
    needs_baseline = any(condition.needs_baseline for condition in conditions)
    if needs_baseline != bool(request.baseline):
        message = f"{flag('--baseline')} and the word baseline in a condition need each other."
        hint = f'Use them together: "loss/val<=baseline" {flag("--baseline", "ID")}.'
        raise BadInput("bad_condition", message, hint)
    source, task = find_task(request.source, request.task_id)
    baseline_source = source
    baseline = None
    if request.baseline:
        baseline_source, baseline = find_task(request.source, request.baseline)

    verdicts = []
    for condition in conditions:
        measured = _measure(source, task, condition.figure)
        in_baseline = None
        if baseline and condition.needs_baseline:
            in_baseline = _measure(baseline_source, baseline, condition.figure)
        verdicts.append(_verdict(condition, measured, in_baseline))
    return Check(
        **id_fields(source, task),
        passed=all(verdict.passed for verdict in verdicts),
        checks=verdicts,
        objective=task.objective,
        baseline_objective=baseline.objective if baseline else None,
        warnings=progress.warn_all(_warnings(source, task, baseline, conditions)),
    )


def _measure(source: Source, task: TaskRecord, selector: MetricSelector) -> _Measurement:
    """Read the selected value of a task, and find out whether it can be trusted."""
    matches = selector.find(task.metrics)
    # A name such as "loss" finds every variant of that metric, but a condition must name one series.
    if len(matches) != 1 or matches[0].metric == selector.name:
        near = [each.name for each in matches] or near_names(selector.name, [each.name for each in task.metrics])
        problem = f"there is no metric {selector.name}"
        if near:
            problem += f"; did you mean {' or '.join(near)}?"
        return _Measurement(None, problem)

    if selector.aggregate != "last":
        matches = exact_metrics(source, task.details.id, matches, NO_CURVE)
    (series,) = matches
    value = selector.value_in(series)
    if failure_status(source, task) == "failed":
        return _Measurement(value, "the task failed")
    if value is None:
        return _Measurement(None, "the value is not finite")
    # A NaN that was stored as 0 would also slip under any bound on the highest value, so the lowest is looked at.
    suspect = value if selector.aggregate == "last" else series.min_value
    if may_be_nan(source, selector.name, suspect):
        return _Measurement(value, "it has a value of exactly 0, which is how ClearML's SDK stores NaN")
    return _Measurement(value)


def _verdict(condition: Condition, measured: _Measurement, in_baseline: _Measurement | None) -> Verdict:
    """Decide one condition. `in_baseline` is given if the condition's bound comes from the baseline."""
    bound = condition.number
    reason = measured.problem
    if in_baseline is not None:
        if in_baseline.value is not None:
            bound = condition.bound_from(in_baseline.value)
        if in_baseline.problem and not reason:
            reason = f"in the baseline, {in_baseline.problem}"
    passed = not reason and condition.holds(measured.value, bound)
    return Verdict(condition=condition.text, passed=passed, value=measured.value, bound=bound, reason=reason)


def _warnings(source: Source, task: TaskRecord, baseline: TaskRecord | None, conditions: list[Condition]) -> list[str]:
    checked_series = [series for condition in conditions for series in condition.figure.find(task.metrics)]
    warnings = series_nan_warnings(source, task.details.id, checked_series)
    warnings += _unfinished_warnings(task)
    if baseline:
        warnings += _unfinished_warnings(baseline)
    warnings += task.unknown_outcome_warnings()
    if baseline:
        warnings += _baseline_loss_warnings(conditions, task, baseline)
        compared = [condition.figure.name for condition in conditions if condition.needs_baseline]
        warnings += unlike_evaluation_warnings(compared, [task.details.id, baseline.details.id])
    return warnings


def _unfinished_warnings(task: TaskRecord) -> list[str]:
    details = task.details
    if details.status not in ("in_progress", "stopped"):
        return []
    return [f"{short_id(details.id)} is {details.status}, so its metrics are not those of a whole run."]


def _baseline_loss_warnings(conditions: list[Condition], task: TaskRecord, baseline: TaskRecord) -> list[str]:
    """Return a warning if a condition compares a loss or a reward with that of a baseline with another objective."""
    names = [condition.figure.name for condition in conditions if condition.needs_baseline]
    objectives = {task.details.id: task.objective, baseline.details.id: baseline.objective}
    return unlike_loss_warnings(names, objectives, "Choose a baseline that has the same objective.")
