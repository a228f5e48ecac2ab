"""Warns of stored evaluations that are ranked or compared although they come from other rows or settings."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from clearml_ops.commands.unlike_losses import listed_tasks
from clearml_ops.domain.conditions import MetricSelector
from mlkit_core.store.evaluations import methods_of


def unlike_evaluation_warnings(metric_names: Iterable[str], task_ids: Collection[str]) -> list[str]:
    """Return a warning for each data name under which the tasks' figures differ in how they were measured."""
    series = [MetricSelector(name).series for name in dict.fromkeys(metric_names)]
    methods_by_task = methods_of(task_ids) if series and len(task_ids) > 1 else {}
    warnings: dict[str, str] = {}
    for data_name, figure in series:
        tasks_by_method = defaultdict(list)
        for task_id, methods in methods_by_task.items():
            if method := methods.get(data_name, {}).get(figure):
                tasks_by_method[method].append(task_id)
        if len(tasks_by_method) > 1:
            groups = " than for ".join(map(listed_tasks, list(tasks_by_method.values())[:2]))
            warning = (
                f"{data_name}/{figure} was measured on other rows or with other settings for {groups}, so the values "
                "cannot be compared. Each run's log says how it was evaluated."
            )
            warnings.setdefault(data_name, warning)
    return list(warnings.values())
