"""Stores the evaluation of an adapter with the run that trained it, and sends it to that run's ClearML task."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from clearml_ops.tracking.evaluations import send_stored_evaluation, send_to_task_of
from lora_ops.commands.eval_data import Subject
from lora_ops.commands.requests import EvalRequest
from lora_ops.data.digests import data_digest
from lora_ops.data.records import list_names
from lora_ops.data.sources import STDIN, as_list
from lora_ops.loading.pretrained import Pretrained
from mlkit_core.confinement import is_same_file
from mlkit_core.errors import MlkitError
from mlkit_core.home import home_folder
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag
from mlkit_core.store.evaluations import Evaluation, runs_measured_otherwise, store_evaluation
from mlkit_core.store.run_file import recorded_run
from mlkit_core.store.runs import Run, runs_starting_with
from mlkit_core.text import digest_of

if TYPE_CHECKING:
    from lora_ops.commands.measuring import Measurements

_ROW_SETTINGS = {"prompt_column", "response_column", "max_rows", "max_length", "split_text", "system", "thinking"}
"""These decide what the model is given, and so affect every figure."""
_LOSS_SETTINGS = {"objective", "beta"}
_REPLY_SETTINGS = {"max_tokens", "samples", "temperature", "top_p"}


class StoredWith(NamedTuple):
    task_id: str
    data_name: str


def store_with_run(
    subject: Subject, data: str | list[str], measured: "Measurements", digests: Mapping[str, str], progress: Progress
) -> StoredWith | None:
    """Store the figures if the adapter is the result of a known run. `digests` has each function's file's hash.

    A failure is only a warning, since the evaluation itself has been done.
    """
    pretrained = subject.model
    if not isinstance(pretrained, Pretrained) or pretrained.adapter is None:
        return None
    folder = pretrained.adapter.folder
    run_id = recorded_run(folder).task_id
    if run_id is None:
        return None
    try:
        if obstacle := _why_not_comparable(subject.request, pretrained, data):
            progress.note(f"The evaluation is not stored with the run, because {obstacle}")
            return None
        evaluation = _evaluation(subject.request, data, measured, digests)
        task_id = _store(run_id, folder, evaluation, progress)
    except MlkitError as error:
        progress.warn(f"The evaluation was not stored with its run. {error}")
        return None
    return StoredWith(task_id, evaluation.data_name) if task_id else None


def _store(run_id: str, folder: Path, evaluation: Evaluation, progress: Progress) -> str | None:
    """Store the evaluation wherever the run is, and return the id of its task there."""
    run = next(iter(runs_starting_with(run_id, limit=1)), None)
    is_downloaded = folder.is_relative_to(home_folder().resolve() / "fetched")
    if run is None and is_downloaded:
        return send_to_task_of(run_id, evaluation)
    if run is None or not (is_downloaded or _is_output_of(run, folder)):
        progress.note("The evaluation is not stored, because this folder is not the output of a run in the local store")
        return None

    store_evaluation(run, evaluation)
    if unlike := runs_measured_otherwise(run, evaluation):
        progress.warn(
            f"Under the name {evaluation.data_name}, {list_names(unlike)} had other rows or other settings, so those "
            "figures cannot be compared with these. Evaluate the runs alike before you rank them."
        )
    try:
        send_stored_evaluation(run)
    except MlkitError as error:
        hint = error.hint if error.code == "task_changed" else f"To send it later: {command('tasks push')} {run.id}"
        progress.warn(f"ClearML did not get the evaluation. {error.message} {hint}")
    return run.id


def _is_output_of(run: Run, folder: Path) -> bool:
    """Return whether the folder has the run's final adapter, and not one of its checkpoints or a copy."""
    return run.status == "completed" and is_same_file(folder, Path(run.output))


def _why_not_comparable(request: EvalRequest, pretrained: Pretrained, data: str | list[str]) -> str | None:
    """Return why the figures do not describe the run's own result on named data, as a clause, or None if they do."""
    if STDIN in as_list(data):
        return "data from standard input has no name"
    if request.quantize != pretrained.recorded.get("quantize", request.quantize):
        return f"the adapter was trained with another {flag('--quantize')}"
    assert pretrained.adapter is not None
    trained_on = pretrained.adapter.config.get("base_model_name_or_path")
    is_other_revision = pretrained.adapter.base_commit not in (None, pretrained.commit)
    if pretrained.name.lower() != str(trained_on).lower() or is_other_revision:
        return "the adapter was trained on another base model"
    return None


def _evaluation(
    request: EvalRequest, data: str | list[str], measured: "Measurements", digests: Mapping[str, str]
) -> Evaluation:
    rows = [data_digest(data) or data, request.seed if request.max_rows else None]

    def method(settings: set[str], function_digest: str | None = None) -> str:
        given = request.model_dump(include=_ROW_SETTINGS | settings, exclude_defaults=True)
        return digest_of(json.dumps([rows, given, function_digest], sort_keys=True))

    methods = dict.fromkeys(measured.loss_metrics, method(_LOSS_SETTINGS))
    for name in measured.scores.tallies:
        names = [name, *(f"{name}@{k}" for k in measured.scores.pass_at_k.get(name, ()))]
        methods |= dict.fromkeys(names, method(_REPLY_SETTINGS, digests.get(name)))
    values = {name: value for name in methods if (value := measured.value(name)) is not None}

    data_name = _name_of(request, data)
    figures = ", ".join(f"{name} {value:.4g}" for name, value in values.items())
    settings = request.model_dump(include=_ROW_SETTINGS | _LOSS_SETTINGS | _REPLY_SETTINGS, exclude_defaults=True)
    description = f"Evaluated on {' + '.join(as_list(data))}: {figures}."
    if settings:
        description += f" The settings were {json.dumps(settings, ensure_ascii=False)}."
    return Evaluation(data_name, values, methods, description)


def _name_of(request: EvalRequest, data: str | list[str]) -> str:
    """Return the data's name: a file's without its folder. A sample of the rows gets their number, as in a.csv@100."""
    sources = zip(as_list(request.data), as_list(data), strict=True)
    name = "+".join(Path(located).name if Path(located).is_absolute() else given for given, located in sources)
    return f"{name}@{request.max_rows}" if request.max_rows else name
