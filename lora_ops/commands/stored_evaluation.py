"""Stores the evaluation of an adapter with the run that trained it, and sends it to that run's ClearML task."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from clearml_ops.tracking.evaluations import send_stored_evaluation, send_to_task_of
from lora_ops.commands.eval_data import Subject
from lora_ops.commands.requests import EvalRequest
from lora_ops.data.digests import data_digest
from lora_ops.data.examples import sequences_of
from lora_ops.data.records import list_names
from lora_ops.data.sources import STDIN, as_list
from lora_ops.loading.pretrained import Pretrained
from mlkit_core.confinement import is_same_file
from mlkit_core.errors import MlkitError
from mlkit_core.home import home_folder
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag
from mlkit_core.store.evaluations import Evaluation, replaced_figures, store_evaluation
from mlkit_core.store.run_file import recorded_run
from mlkit_core.store.runs import Run, runs_starting_with
from mlkit_core.text import digest_of

if TYPE_CHECKING:
    from lora_ops.commands.measuring import Measurements

_PROMPT_SETTINGS = {"prompt_column", "system", "thinking", "image_size"}
"""These decide what the model is given, and so affect every figure."""
_REPLY_SETTINGS = {"max_tokens", "samples", "temperature", "top_p"}
_NOT_DESCRIBED = {"adapter", "data", "metrics", "check", "compare", "compare_with", "output", "overwrite"}


class StoredWith(NamedTuple):
    task_id: str
    data_name: str


class Scoring(NamedTuple):
    """Holds what an evaluation has worked out that its figures also depend on."""

    objective: str | None
    beta: float | None
    function_digests: Mapping[str, str]
    """This has the hash of each metric function's file, under the function's name."""


def store_with_run(
    subject: Subject, data: str | list[str], measured: "Measurements", scoring: Scoring, progress: Progress
) -> StoredWith | None:
    """Store the figures if the adapter is the result of a known run. A failure to do so is only a warning."""
    pretrained = subject.model
    if not isinstance(pretrained, Pretrained) or pretrained.adapter is None:
        return None
    folder = pretrained.adapter.folder
    recorded = recorded_run(folder)
    run_id = recorded.task_id
    if run_id is None:
        return None
    if recorded.checkpoint_step is not None:
        progress.note("The evaluation is not stored with the run, because the adapter is one of its checkpoints")
        return None
    try:
        if obstacle := _why_not_comparable(subject.request, pretrained, data):
            progress.note(f"The evaluation is not stored with the run, because {obstacle}")
            return None
        evaluation = _evaluation(subject, data, measured, scoring)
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
    if replaced := replaced_figures(run, evaluation):
        progress.warn(
            f"The run's {list_names(replaced)} under the name {evaluation.data_name} came from other rows or other "
            f"settings, and has been replaced. {flag('--store', False)} leaves a run's figures as they are."
        )
    try:
        send_stored_evaluation(run)
    except MlkitError as error:
        hint = error.hint if error.code == "task_changed" else f"To send it later: {command('tasks push')} {run.id}"
        progress.warn(f"ClearML did not get the evaluation. {error.message} {hint}")
    return run.id


def _is_output_of(run: Run, folder: Path) -> bool:
    """Return whether the folder has the run's final adapter, and not a copy."""
    return run.status == "completed" and is_same_file(folder, Path(run.output))


def _why_not_comparable(request: EvalRequest, pretrained: Pretrained, data: str | list[str]) -> str | None:
    """Return why the figures do not describe the run's own result on named data, as a clause, or None if they do."""
    if STDIN in as_list(data):
        return "data from standard input has no name"
    if request.chat_template:
        return f"{flag('--chat-template')} has replaced the adapter's own"
    if request.quantize != pretrained.recorded.get("quantize", request.quantize):
        return f"the adapter was trained with another {flag('--quantize')}"
    assert pretrained.adapter is not None
    trained_on = pretrained.adapter.config.get("base_model_name_or_path")
    is_other_revision = pretrained.adapter.base_commit not in (None, pretrained.commit)
    if pretrained.name.lower() != str(trained_on).lower() or is_other_revision:
        return "the adapter was trained on another base model"
    return None


def _evaluation(subject: Subject, data: str | list[str], measured: "Measurements", scoring: Scoring) -> Evaluation:
    request = subject.request

    def digest(settings: set[str], *others: object) -> str:
        given = request.model_dump(include=_PROMPT_SETTINGS | settings, exclude_defaults=True)
        return digest_of(json.dumps([files, given, *others], sort_keys=True))

    files = data_digest(data) or data
    if subject.dataset.images:
        files = [*as_list(files), *(image.digest for image in subject.dataset.images.values())]
    supervised = [each.token_ids[each.supervised].tolist() for each in sequences_of(subject.dataset.examples)]
    methods = dict.fromkeys(measured.loss_metrics, digest(set(), scoring.objective, scoring.beta, supervised))
    exchanges = [(prompt.text, prompt.references) for prompt in subject.prompts]
    for name in measured.scores.tallies:
        names = [name, *(f"{name}@{k}" for k in measured.scores.pass_at_k.get(name, ()))]
        methods |= dict.fromkeys(names, digest(_REPLY_SETTINGS, exchanges, scoring.function_digests.get(name)))
    values = {name: value for name in methods if (value := measured.value(name)) is not None}

    data_name = _name_of(request, data)
    figures = ", ".join(f"{name} {value:.4g}" for name, value in values.items())
    settings = request.model_dump(exclude=_NOT_DESCRIBED, exclude_defaults=True)
    description = f"Evaluated on {' + '.join(as_list(data))}: {figures}."
    if settings:
        description += f" The settings were {json.dumps(settings, ensure_ascii=False)}."
    return Evaluation(data_name, values, methods, description)


def _name_of(request: EvalRequest, data: str | list[str]) -> str:
    """Return the data's name: a file's without its folder. A sample of the rows gets their number, as in a.csv@100."""
    sources = zip(as_list(request.data), as_list(data), strict=True)
    name = "+".join(Path(located).name if Path(located).is_absolute() else given for given, located in sources)
    return f"{name}@{request.max_rows}" if request.max_rows else name
