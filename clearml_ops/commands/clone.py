"""Does the work of `tasks clone`: it copies a ClearML task with other parameters and may enqueue the copy."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from clearml_ops.commands.requests import CloneRequest
from clearml_ops.commands.results import TaskInfo
from clearml_ops.commands.tasks import task_info
from clearml_ops.commands.updates import require_runnable
from clearml_ops.domain.entities import LOCAL_ID_PREFIX, PARAMETER_SECTION, SAVE_TAG
from clearml_ops.server.client import Client
from clearml_ops.sources.interface import TaskRecord
from clearml_ops.sources.lookup import not_in_clearml, read_task, resolve_name, server_source
from clearml_ops.sources.near_matches import near_names, suggestion
from clearml_ops.sources.queues import enqueue, find_queue
from clearml_ops.sources.server_values import typed_value
from clearml_ops.tracking.job import normalized
from clearml_ops.tracking.script import ENTRY_POINT
from clearml_ops.tracking.tasks import create_once, hyperparam
from mlkit_core.errors import BadInput
from mlkit_core.idempotency import idempotent
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag
from mlkit_core.store.runs import is_run_id, runs_starting_with


class _ParameterEdit(NamedTuple):
    """Holds a parameter's new value, in the fields that the server's `tasks.edit_hyper_params` takes."""

    section: str
    name: str
    value: str
    type: str

    @property
    def full_name(self) -> str:
        return f"{self.section}/{self.name}"


CheckEdits = Callable[[Mapping[str, Any], Mapping[str, Any], Sequence[str], Progress], Mapping[str, Any]]
"""This is given a run's settings, the edits and the shared folders. It returns the settings that must change too."""


def clone_task(request: CloneRequest, check_edits: CheckEdits, progress: Progress) -> TaskInfo:
    """Check the edits and the queue, and only then make the copy. A retry finishes the copy of an earlier try."""
    return idempotent(TaskInfo)(partial(_clone, check_edits))(request, progress)


def _clone(check_edits: CheckEdits, request: CloneRequest, progress: Progress) -> TaskInfo:
    source = server_source()
    client = source.client
    reference = resolve_name("auto", request.task_id)
    _require_in_clearml(reference)
    original = read_task(source, reference)
    with progress.collecting_warnings() as warnings:
        edits = _last_edits([_parse_edit(original, text) for text in request.set], progress)
        queue = find_queue(client, request.clearml_queue, progress) if request.clearml_queue else None
        if edits and original.entry_point == ENTRY_POINT:
            edits = _checked(original, edits, request, check_edits, progress)
        if queue:
            require_runnable(original, progress, edited=[edit.full_name for edit in edits])
    default_name = f"{original.details.name} ({', '.join(request.set) or 'clone'})"

    def create(system_tags: list[str]) -> str:
        created = client.call_once(
            "tasks.clone",
            task=original.details.id,
            new_task_name=request.name or default_name,
            new_task_parent=original.details.id,
            new_task_system_tags=system_tags,
            **({"new_task_container": _container(client, original, request.docker)} if request.docker else {}),
        )
        return str(created["id"])

    clone_id = create_once(client, request.request_key(), create)
    clone = read_task(source, clone_id).details
    if clone.status == "created":
        # The copy inherits the tags about the original's run, but it is not that run.
        if run_tags := [tag for tag in clone.tags if is_run_id(tag) or tag == SAVE_TAG]:
            client.call("tasks.update_tags", ids=[clone_id], remove_tags=run_tags)
        if edits:
            client.call("tasks.edit_hyper_params", task=clone_id, hyperparams=[edit._asdict() for edit in edits])
        if queue:
            enqueue(client, clone_id, queue, only_a_draft=True)
    info = task_info(source, read_task(source, clone_id))
    return info.model_copy(update={"warnings": warnings})


def _container(client: Client, task: TaskRecord, image: str) -> dict[str, str]:
    """Return the task's Docker settings with another image. Its arguments and its setup script stay."""
    (found,) = client.call("tasks.get_all_ex", id=[task.details.id], only_fields=["container"])["tasks"]
    return dict(found.get("container") or {}, image=image)


def _checked(
    task: TaskRecord, edits: list[_ParameterEdit], request: CloneRequest, check_edits: CheckEdits, progress: Progress
) -> list[_ParameterEdit]:
    """Return the edits to one of mlkit's own tasks, with the values that a worker needs."""
    current = {name: normalized(value) for name, value in task.parameters.get(PARAMETER_SECTION, {}).items()}
    to_settings = [edit for edit in edits if edit.section == PARAMETER_SECTION]
    edited = {edit.name: normalized(typed_value(edit.value, edit.type)) for edit in to_settings}
    changes = check_edits(current, edited, request.shared_folder, progress)
    replacements = [
        _ParameterEdit(**hyperparam(PARAMETER_SECTION, name, value))
        for name, value in changes.items()
        if name in current  # A task from an earlier release would refuse a setting that it does not have.
    ]
    return list({edit.full_name: edit for edit in [*edits, *replacements]}.values())


def _require_in_clearml(reference: str) -> None:
    """Raise if the reference names a local run that was never sent to the server."""
    if reference.startswith(LOCAL_ID_PREFIX):
        runs = runs_starting_with(reference)
        if len(runs) == 1 and not runs[0].clearml_id:
            raise not_in_clearml(runs[0].id)


def _last_edits(edits: list[_ParameterEdit], progress: Progress) -> list[_ParameterEdit]:
    """Return the last edit of each parameter, and warn of the earlier ones that had another value."""
    last = {(edit.section, edit.name): edit for edit in edits}
    for edit in edits:
        used = last[edit.section, edit.name]
        if edit.value != used.value:
            progress.warn(
                f'{edit.full_name} was set more than once, so "{edit.value}" was ignored. '
                f'The last value, "{used.value}", is used.'
            )
    return list(last.values())


def _parse_edit(task: TaskRecord, text: str) -> _ParameterEdit:
    """Read NAME=VALUE as an edit of one of the task's parameters.

    The parameter must exist and keep its type, because a mistyped one would be ignored, or fail only on the worker.
    """
    typed_name, equals_sign, value = text.partition("=")
    if not equals_sign:
        raise BadInput("invalid_argument", f"{flag('--set', text)} has no value.", _usage_hint(task))
    typed_name = typed_name.strip().removeprefix("--")
    section, name = _find_parameter(task, typed_name)

    old_value = task.parameters[section][name]
    type_name = "" if old_value is None else type(old_value).__name__
    must_parse = bool(value) and type_name in ("int", "float", "bool")
    if must_parse and isinstance(typed_value(value, type_name), str):
        message = f"{typed_name} cannot be {value!r}: it is of type {type_name}."
        raise BadInput("invalid_argument", message, f"Give a value like {old_value}.")
    return _ParameterEdit(section, name, value, type_name)


def _find_parameter(task: TaskRecord, typed_name: str) -> tuple[str, str]:
    """Return the section and the name of the parameter that a user means.

    The text is tried as SECTION/NAME, then as one of mlkit's settings in Args, and then as a name in any one section.
    """
    known = {f"{section}/{name}": (section, name) for section, values in task.parameters.items() for name in values}
    as_setting = f"{PARAMETER_SECTION}/{typed_name.replace('-', '_')}"
    for full_name in (typed_name, as_setting):
        if full_name in known:
            return known[full_name]

    matches = [full_name for full_name, (_, name) in known.items() if name == typed_name]
    if len(matches) == 1:
        return known[matches[0]]
    if matches:
        message = f"The task has several parameters named {typed_name}."
    else:
        message = f"The task has no parameter {typed_name}."
    hint = suggestion(matches or near_names(as_setting, list(known)), otherwise=_usage_hint(task))
    raise BadInput("invalid_argument", message, hint)


def _usage_hint(task: TaskRecord) -> str:
    return f"Write NAME=VALUE, with a name from: {command('tasks params')} {task.details.id}"
