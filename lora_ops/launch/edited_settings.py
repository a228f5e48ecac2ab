"""Checks the changes that `tasks clone` makes to a run's settings, so that a mistake shows here and not on a worker."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from clearml_ops.sources.lookup import server_source
from lora_ops.architectures.lora import LoraSpec
from lora_ops.chat.template_files import locate_template
from lora_ops.data.images import ImageSource
from lora_ops.data.sources import STDIN, as_list, locate
from lora_ops.launch.objective import check_rollout_settings, objective_for
from lora_ops.launch.precedence import SHAPE_SETTINGS, merge_settings, overridden
from lora_ops.launch.settings import DataOptions, TrainSettings
from lora_ops.launch.training_data import load_training_data
from lora_ops.launch.worker_inputs import DATA_SETTINGS, WorkerInputs, require_no_standard_input
from lora_ops.loading.pretrained import find_pretrained
from lora_ops.training.state import TrainingState
from mlkit_core.progress import Progress

_CHECKED_AGAINST_THE_DATA = {
    *DataOptions.model_fields,
    "eval_data",
    "eval_fraction",
    "eval_metric",
    "targets",
    "teacher",
}
"""An edit to one of these is checked by loading the model's config and the data. Any other needs only its own value."""
_SETTINGS_WITH_PATHS = ("model", "adapter", "teacher", *DATA_SETTINGS)


def check_edits(
    current: Mapping[str, Any], edits: Mapping[str, Any], shared_folders: Sequence[str], progress: Progress
) -> dict[str, Any]:
    """Raise if the edited settings cannot run. Return those that need other values for a worker, such as local data.

    A value of None in `edits` empties its setting.
    """
    inherited = {name: value for name, value in current.items() if value is not None and name not in edits}
    given = {name: value for name, value in edits.items() if value is not None}
    merged = {name: value for name, value in overridden(inherited, given).items() if name in TrainSettings.model_fields}
    settings = TrainSettings.parse(merged, label=str)
    check_rollout_settings(settings, Progress())  # Its warnings were given when the original was made.
    changes_parents_shape = bool(settings.adapter and edits.keys() & SHAPE_SETTINGS)
    if not edits.keys() & _CHECKED_AGAINST_THE_DATA and not changes_parents_shape:
        return {}

    # The run may come from a machine whose folders this one does not have, and that the workers do.
    paths = [Path(each) for name in _SETTINGS_WITH_PATHS for each in as_list(getattr(settings, name))]
    missing = [path for path in paths if (path.is_absolute() and not path.exists()) or str(path) == STDIN]
    edited_data = [name for name in DATA_SETTINGS if name in given and _is_all_here(as_list(given[name]), missing)]
    require_no_standard_input([each for name in DATA_SETTINGS for each in as_list(given.get(name))])
    located = {name: _located(name, getattr(settings, name)) for name in edited_data}
    settings = settings.model_copy(update=located)

    # A model's folder that a clone names has always been passed on as it is.
    typed_folders = [given[name] for name in ("model", "teacher") if Path(given.get(name, "")).is_absolute()]
    progress.warn_all([f"The job fails on a worker that does not have {folder}." for folder in typed_folders])
    inputs = WorkerInputs(server_source(), [*shared_folders, *typed_folders], progress)
    changes: dict[str, Any] = {}
    images: frozenset[ImageSource] = frozenset()
    if missing:
        progress.warn(f"This machine does not have {missing[0]}, so the model and the data were not checked.")
    else:
        changes, images = _check_with_model_and_data(settings, given, inputs, progress)
    return changes | inputs.data(settings, images, edited_data)


def _is_all_here(locations: Sequence[str], missing: Sequence[Path]) -> bool:
    return not any(Path(each) in missing for each in locations)


def _located(name: str, value: Any) -> str | list[str]:
    return locate_template(value) if name == "chat_template" else locate(value)


def _check_with_model_and_data(
    settings: TrainSettings, given: Mapping[str, Any], inputs: WorkerInputs, progress: Progress
) -> tuple[dict[str, Any], frozenset[ImageSource]]:
    """Load the data as the job would. Return the changes to the edited models' names, and the data's images."""
    pretrained = find_pretrained(settings.model, settings.adapter, revision=settings.revision)
    if pretrained.adapter:
        merge_settings(settings.model_dump(exclude_unset=True), parent=pretrained.adapter)  # This checks its shape.
    changes: dict[str, Any] = {}
    if given.keys() & {"model", "revision"}:
        changes |= inputs.model(pretrained)
    if "adapter" in given:
        changes |= inputs.adapter(pretrained, given["adapter"])
    if "teacher" in given:
        changes |= inputs.teacher(given["teacher"], pretrained)
    if pretrained.spec.exact and not pretrained.adapter:
        settings.pick(LoraSpec).check_targets(pretrained.spec)
    located = settings.model_copy(update={"data": locate(settings.data)})
    data = load_training_data(located, pretrained, TrainingState.new(""), progress)
    objective_for(settings.objective, data.dataset)
    return changes, frozenset(data.image_sources)
