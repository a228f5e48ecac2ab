"""Finds the models that an id or a name refers to. It may be a model's own, or that of a task which has models."""

from typing import NamedTuple

from clearml_ops.domain.entities import ModelDetails
from clearml_ops.sources.interface import Source
from clearml_ops.sources.lookup import find_model, model_not_found, open_source, read_task, resolve_name
from clearml_ops.sources.names import may_be_name, model_named
from mlkit_core.errors import BadInput, NotFound


class FoundModels(NamedTuple):
    """Holds what an id turned out to name: either one model, or the models that a task used and made."""

    model: ModelDetails | None
    input: list[ModelDetails]
    output: list[ModelDetails]

    def main_model(self) -> ModelDetails | None:
        """Return the model itself or, for a task, the last model that it made."""
        if self.model:
            return self.model
        return self.output[-1] if self.output else None


def find_models(choice: str, model_id: str | None, task_id: str | None = None) -> tuple[Source, FoundModels]:
    """Open the source that `choice` names, and return it with the models that one of the two ids refers to.

    A `model_id` that matches no model is tried as a task's id.
    """
    reference = resolve_model_name(choice, model_id) if model_id else resolve_name(choice, task_id or "")
    source = open_source(choice, reference)
    model = find_model(source, reference) if model_id else None
    if model:
        is_only_a_prefix = not reference.endswith(model.id) and "://" not in reference
        if is_only_a_prefix:
            _require_no_task_with_prefix(source, reference, model.id)
        return source, FoundModels(model=model, input=[], output=[])

    try:
        task = read_task(source, reference)
    except NotFound:
        if task_id:
            raise
        raise model_not_found(source, reference) from None
    models = {each.id: each for each in source.models_starting_with(task.input_model_ids + task.output_model_ids)}
    input_models = [models[each] for each in task.input_model_ids if each in models]
    output_models = [models[each] for each in task.output_model_ids if each in models]
    return source, FoundModels(model=None, input=input_models, output=output_models)


def resolve_model_name(choice: str, reference: str) -> str:
    """Return the id of the model, or else of the task, that has this name. Any other reference is returned as it is."""
    model = model_named(open_source(choice), reference) if may_be_name(reference) else None
    return model.id if model else resolve_name(choice, reference)


def _require_no_task_with_prefix(source: Source, prefix: str, model_id: str) -> None:
    """Raise if a model's prefix also fits a task. A local model has its run's id, so that run does not count."""
    task_ids = [task.details.id for task in source.tasks_starting_with([prefix]) if task.details.id != model_id]
    if task_ids:
        message = f"Both the model {model_id} and the task {task_ids[0]} begin with {prefix}."
        raise BadInput("ambiguous_id", message, "Give more of the id.")
