"""Warns of losses and rewards that are ranked or compared across training objectives."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from clearml_ops.commands.results import short_id
from clearml_ops.domain.objectives import depends_on_objective

MAX_NAMED_TASKS = 3


def unlike_loss_warnings(metric_names: Iterable[str], objectives: Mapping[str, str | None], advice: str) -> list[str]:
    """Return a warning if some of the metrics depend on the objective, and the tasks' objectives differ.

    `objectives` has each task's objective under its id. A task whose objective is unknown is ignored.
    """
    names = [name for name in dict.fromkeys(metric_names) if depends_on_objective(name)]
    tasks_by_objective: dict[str, list[str]] = defaultdict(list)
    for task_id, objective in objectives.items():
        if objective:
            tasks_by_objective[objective].append(task_id)
    if not names or len(tasks_by_objective) < 2:
        return []

    groups = [f"{objective} ({listed_tasks(task_ids)})" for objective, task_ids in sorted(tasks_by_objective.items())]
    return [
        f"These tasks were trained with different objectives: {', '.join(groups)}. "
        f"Each objective defines {', '.join(names)} in its own way, so the values cannot be compared. {advice}"
    ]


def listed_tasks(task_ids: list[str]) -> str:
    """Name the first few tasks, and count the rest."""
    named = ", ".join(map(short_id, task_ids[:MAX_NAMED_TASKS]))
    others = len(task_ids) - MAX_NAMED_TASKS
    return f"{named} and {others:,} more" if others > 0 else named
