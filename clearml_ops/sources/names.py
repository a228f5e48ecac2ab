"""Finds the one task or model that has a name. Names repeat, so a name that several have is refused with a list."""

import re
from collections.abc import Sequence
from typing import TypeVar

from clearml_ops.domain.entities import ListedTask, Model, Task, TaskDetails
from clearml_ops.sources.interface import Query, Source
from clearml_ops.sources.server_values import padded_name
from mlkit_core.errors import BadInput, Misconfigured, Unavailable
from mlkit_core.page import Window
from mlkit_core.progress import warn_caller
from mlkit_core.spelling import by_front_end, command
from mlkit_core.store.runs import runs_starting_with

MAX_CANDIDATES = 10
_ONLY_AN_ID = re.compile(r"local-[0-9a-f]*|[0-9a-f]{32}|.*://.*")
_MAY_BEGIN_AN_ID = re.compile(r"[0-9a-f]+")

Named = TypeVar("Named", bound=Task | Model)


def may_be_name(reference: str) -> bool:
    """Return whether a reference is something other than a local id, a whole ClearML id or an address."""
    return not _ONLY_AN_ID.fullmatch(reference.strip())


def is_path(reference: str) -> bool:
    """Return whether a reference is plainly a path, and so is not to be looked for as a name."""
    return reference.startswith((".", "/", "~"))


def task_named(sources: Sequence[Source], name: str) -> Task | None:
    """Return the task with this name, or None. If there are two sources, the first is the local store.

    A name such as 2026 may also begin an id, and that task is then one more candidate.
    """
    query = Query(exact_name=name, archived="include")
    candidates: list[ListedTask | TaskDetails] = []
    for source in sources:
        try:
            candidates += _with_name(source.list_tasks(query, Window()), name)
        except (Unavailable, Misconfigured) as error:
            if not candidates:
                raise
            warn_caller(f"{error.message} So only this machine's runs were searched for {name}.")
            return _only_one(name, _without_replaced_runs(candidates))
    if candidates and _MAY_BEGIN_AN_ID.fullmatch(name):
        candidates += [record.details for source in sources for record in source.tasks_starting_with([name])]
    return _only_one(name, _without_replaced_runs(_without_mirrors(candidates)))


def model_named(source: Source, name: str) -> Model | None:
    """Return the model with this name, or None."""
    candidates = _with_name(source.list_models(Query(exact_name=name, archived="include"), Window()), name)
    if candidates and _MAY_BEGIN_AN_ID.fullmatch(name):
        candidates += source.models_starting_with([name])
    return _only_one(name, list({model.id: model for model in candidates}.values()))


def _with_name(found: Sequence[Named], name: str) -> list[Named]:
    """Keep those that have the very name. A server matches a pattern, which also allows a final line break."""
    return [each for each in found if each.name in (name, padded_name(name))]


def _without_mirrors(tasks: Sequence[ListedTask | TaskDetails]) -> list[ListedTask | TaskDetails]:
    """Return each run once, as its first source has it. A tracked run is both in the local store and in ClearML."""
    run_of_task = {task.clearml_id: task.local_id for task in tasks if task.local_id}
    by_run: dict[str, ListedTask | TaskDetails] = {}
    for task in tasks:
        by_run.setdefault(task.local_id or run_of_task.get(task.id) or task.id, task)
    return list(by_run.values())


def _without_replaced_runs(tasks: Sequence[ListedTask | TaskDetails]) -> list[Task]:
    """Leave out each of this machine's runs whose output folder another of the tasks has used more recently."""
    runs = [run for task in tasks if task.local_id for run in runs_starting_with(task.local_id)]
    latest_in = {run.output: run.id for run in sorted(runs, key=lambda run: (not run.archived, run.updated))}
    replaced = {run.id for run in runs if latest_in[run.output] != run.id}
    return [task for task in tasks if task.local_id not in replaced]


def _only_one(name: str, candidates: Sequence[Named]) -> Named | None:
    """Return the only candidate, or raise if there are several. Archived ones count only if there is no other."""
    current = [each for each in candidates if not each.archived] or list(candidates)
    if len(current) <= 1:
        return current[0] if current else None
    listed = ", ".join(map(_describe, current[:MAX_CANDIDATES]))
    if len(current) > MAX_CANDIDATES:
        listed += f", and {len(current) - MAX_CANDIDATES:,} more"
    hint = "Give one of those ids."
    if isinstance(current[0], Task):
        hint += by_front_end(command_line=f" Or rename or archive the others with: {command('tasks update')}", tool="")
    raise BadInput("ambiguous_id", f"The name {name} could mean {listed}.", hint)


def _describe(candidate: Task | Model) -> str:
    facts = [candidate.status] if isinstance(candidate, Task) else []
    if candidate.project:
        facts.append(f"in {candidate.project}")
    if candidate.created:
        facts.append(f"created {candidate.created.astimezone():%Y-%m-%d %H:%M}")
    return f"{candidate.id} ({', '.join(facts)})"
