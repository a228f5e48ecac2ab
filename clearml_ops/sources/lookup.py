"""Turns what a user typed into a source, a task, a model, or the ids of projects and users.

A *reference* is how a user names a task or a model: by its id, a unique prefix of it, its name, or its page in the
web app.
Modules that load `requests` are imported only when a server is used, which keeps start-up fast.
"""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from clearml_ops.domain.entities import FROZEN, LOCAL_ID_PREFIX, Model, ModelDetails, Task
from clearml_ops.server.settings import find_settings, require_settings
from clearml_ops.sources.interface import Query, Source, TaskRecord
from clearml_ops.sources.names import may_be_name, task_named
from clearml_ops.sources.near_matches import MAX_SUGGESTIONS, near_names, suggestion
from mlkit_core.errors import BadInput, NotFound
from mlkit_core.page import Window
from mlkit_core.spelling import by_front_end, command
from mlkit_core.store.runs import find_run, is_run_id, runs_starting_with

if TYPE_CHECKING:
    from clearml_ops.sources.server import ServerSource

_FAILURE_IN_LOG = re.compile(r"^(Process failed, exit code|Traceback \(most recent)", re.MULTILINE)


def open_source(choice: str, reference: str | None = None) -> Source:
    """Return the source that `choice` names: "clearml", "local" or "auto".

    "auto" is the server if one is configured, unless `reference` is a local id. The local store never stands in for a
    configured server, even if that is down.
    """
    if choice == "clearml":
        return server_source()
    if choice == "auto" and not _is_for_local_store(reference) and find_settings():
        return server_source()
    from clearml_ops.sources.local import LocalSource

    return LocalSource()


def server_source() -> "ServerSource":
    """Return the configured ClearML server, or raise if there is none."""
    from clearml_ops.server.client import Client
    from clearml_ops.sources.server import ServerSource

    return ServerSource(Client(require_settings()))


def find_task(choice: str, reference: str) -> tuple[Source, TaskRecord]:
    """Open the source that `choice` names, and return it with the task that `reference` names there."""
    reference = resolve_name(choice, reference)
    source = open_source(choice, reference)
    return source, read_task(source, reference)


def resolve_name(choice: str, reference: str) -> str:
    """Return the id of the task that has the reference as its name, or else the reference as it is.

    With "auto", a name is looked for both in the local store and on the server, as an id of either would be.
    """
    if not may_be_name(reference):
        return reference
    sources = [open_source("local")] if choice != "clearml" else []
    if choice == "clearml" or (choice == "auto" and find_settings()):
        sources.append(server_source())
    task = task_named(sources, reference)
    return task.id if task else reference


def read_task(source: Source, reference: str) -> TaskRecord:
    """Return the current record of one task, by anything but its name. Raise if that is unknown or ambiguous."""
    return find_tasks(source, [reference])[0]


def find_tasks(source: Source, references: Sequence[str]) -> list[TaskRecord]:
    """Return the task for each reference, in the same order. Raise if one is unknown or ambiguous."""
    prefixes = [_id_prefix(reference, url_sections="experiments|tasks") for reference in references]
    if source.name == "clearml":
        prefixes = [_linked_clearml_id(prefix) or prefix for prefix in prefixes]
    candidates = source.tasks_starting_with(prefixes)
    found = []
    for prefix in prefixes:
        matches = [record for record in candidates if _task_has_prefix(record, prefix)]
        if not matches:
            raise _task_not_found(source, prefix)
        _require_unambiguous(prefix, [record.details for record in matches])
        found.append(matches[0])
    return found


def find_model(source: Source, reference: str) -> ModelDetails | None:
    """Return the model that `reference` names, or None if there is none. Raise if it is ambiguous."""
    prefix = _id_prefix(reference, url_sections="models|experiments|tasks")
    matches = [model for model in source.models_starting_with([prefix]) if _id_has_prefix(model.id, prefix)]
    _require_unambiguous(prefix, matches)
    return matches[0] if matches else None


def model_not_found(source: Source, reference: str) -> NotFound:
    """Return the error for an unknown model, which suggests models with a similar name or id."""
    similar: Sequence[Model] = source.list_models(Query(name=reference, archived="include"), Window(0, MAX_SUGGESTIONS))
    if not similar:
        similar = source.models_starting_with([_first_characters(reference)])
    hint = _not_found_hint(_labels(similar), command("models list"))
    return NotFound("model_not_found", f"There is no model with the id or name {reference} in {_place(source)}.", hint)


def project_ids(source: Source, name: str) -> list[str]:
    """Return the ids of the project with this path or id, and of all projects below it.

    The children are listed here because the server leaves them out when it counts tasks.
    """
    projects = source.projects()
    paths_by_id = {project.id: project.name for project in projects}
    path = paths_by_id.get(name, name.strip("/"))
    ids = [project.id for project in projects if project.name == path or project.name.startswith(f"{path}/")]
    if not ids:
        near = near_names(path, [project.name for project in projects if not project.is_internal])
        hint = _not_found_hint(near, command("tasks projects"))
        raise NotFound("project_not_found", f"There is no project {name} in {_place(source)}.", hint)
    return ids


def user_ids(source: Source, name: str) -> list[str]:
    """Return the ids of the users who have this id, or this name in any case."""
    users = source.users()
    ids = [user_id for user_id, user in users.items() if name == user_id or name.casefold() == user.casefold()]
    if not ids:
        # The table of tasks has no column for the user, but their JSON has the key.
        listing = command("tasks list") + by_front_end(command_line=" --json", tool="")
        hint = _not_found_hint(near_names(name, list(users.values())), listing)
        raise NotFound("user_not_found", f"There is no user {name} in {_place(source)}.", hint)
    return ids


def failure_status(source: Source, task: TaskRecord) -> str | None:
    """Return "failed" or "stopped" if the task ended in that way, and otherwise None.

    Publishing a task overwrites its status. After that, only mlkit's own mark or the end of the log can tell.
    """
    status = task.details.status
    if status not in FROZEN:
        return status if status in ("failed", "stopped") else None
    if task.run_status == "completed":
        return None
    if task.run_status:
        return "failed" if task.run_status == "failed" else "stopped"
    lines = source.log(task.details.id, at_least=1)
    last_event = "\n".join(line.text for line in lines if line.time == lines[-1].time)
    return "failed" if _FAILURE_IN_LOG.search(last_event) else None


def adapter_reference(task: TaskRecord) -> str | None:
    """Return what names a task's finished adapter: a local run's folder, or else the task's id. It may have none."""
    if not task.output_model_ids:
        return None
    task_id = task.details.id
    return find_run(task_id).output if is_run_id(task_id) else task_id


def not_in_clearml(run_id: str) -> BadInput:
    """Return the error for a local run that has no task on the server."""
    return BadInput("not_in_clearml", "The run is not in ClearML.", f"Send it with: {command('tasks push')} {run_id}")


def _is_for_local_store(reference: str | None) -> bool:
    """Return whether a reference is to be looked up in this machine's store.

    A whole local id that the store lacks belongs to a run on another machine, which the server may know.
    """
    if not reference or not reference.startswith(LOCAL_ID_PREFIX):
        return False
    return not is_run_id(reference) or bool(runs_starting_with(reference))


def _linked_clearml_id(prefix: str) -> str | None:
    """Return the ClearML id that the store has for a local id. Tasks from before mlkit marked them need this."""
    if not prefix.startswith(LOCAL_ID_PREFIX):
        return None
    runs = runs_starting_with(prefix)
    return runs[0].clearml_id if len(runs) == 1 else None


def _id_prefix(reference: str, url_sections: str) -> str:
    """Return the id or the prefix in a reference. In a URL, that is the last id after one of `url_sections`."""
    if "://" not in reference:
        return reference.strip() or reference  # An empty prefix would match everything.
    if ids := re.findall(rf"/(?:{url_sections})/([0-9a-f]{{32}})\b", reference):
        return str(ids[-1])
    hint = "Copy the address of the task's or the model's page."
    raise BadInput("invalid_argument", "That address holds no id.", hint)


def _id_has_prefix(full_id: str, prefix: str) -> bool:
    """Return whether an id begins with `prefix`, which may leave out the "local-" of a local id."""
    return full_id.startswith((prefix, LOCAL_ID_PREFIX + prefix))


def _task_has_prefix(record: TaskRecord, prefix: str) -> bool:
    """Return whether either of a task's ids begins with `prefix`."""
    task = record.details
    if _id_has_prefix(task.id, prefix):
        return True
    return any(other_id.startswith(prefix) for other_id in (task.local_id, task.clearml_id) if other_id)


def _require_unambiguous(prefix: str, matches: Sequence[Task | Model]) -> None:
    if len(matches) > 1:
        message = f"Several ids begin with {prefix}, such as {', '.join(_labels(matches))}."
        raise BadInput("ambiguous_id", message, "Give more of the id.")


def _task_not_found(source: Source, prefix: str) -> NotFound:
    """Return the error for an unknown task, which suggests tasks with a similar name or id."""
    similar: Sequence[Task] = source.list_tasks(Query(name=prefix, archived="include"), Window(0, MAX_SUGGESTIONS))
    if not similar:
        similar = [record.details for record in source.tasks_starting_with([_first_characters(prefix)])]
    hint = _not_found_hint(_labels(similar), command("tasks list"))
    return NotFound("task_not_found", f"There is no task with the id or name {prefix} in {_place(source)}.", hint)


def _first_characters(mistyped_id: str) -> str:
    """Return the first four hexadecimal digits of a mistyped id, which the intended id probably shares."""
    if mistyped_id.startswith(LOCAL_ID_PREFIX):
        return mistyped_id[: len(LOCAL_ID_PREFIX) + 4]
    return mistyped_id[:4]


def _labels(candidates: Sequence[Task | Model]) -> list[str]:
    """Return "id (name)" for the first few candidates."""
    return [f"{each.id} ({each.name})" for each in candidates[:MAX_SUGGESTIONS]]


def _not_found_hint(near: list[str], listing_command: str) -> str:
    return suggestion(near, otherwise=f"See what there is with: {listing_command}")


def _place(source: Source) -> str:
    return "ClearML" if source.name == "clearml" else "the local store"
