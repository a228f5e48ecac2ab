"""Handles `models list`, `models show` and `models artifacts`."""

from dataclasses import replace

from clearml_ops.commands.filters import base_query
from clearml_ops.commands.requests import ListModelsRequest, ModelFilesRequest, ModelRequest
from clearml_ops.commands.results import ModelFile, ModelFiles, ModelInfo, ModelPage
from clearml_ops.domain.entities import ModelDetails
from clearml_ops.sources.interface import Source
from clearml_ops.sources.lookup import find_task, open_source
from clearml_ops.sources.model_lookup import find_models
from mlkit_core.progress import Progress


def list_models(request: ListModelsRequest, progress: Progress) -> ModelPage:
    """Return a page of the models that match, newest first."""
    if request.task_id:
        source, task = find_task(request.source, request.task_id)
        task_id = task.details.id
    else:
        source = open_source(request.source)
        task_id = None
    window = request.window()
    query = replace(base_query(source, request), framework=request.framework, task_id=task_id)
    models = source.list_models(query, window)
    return ModelPage(**request.page(models, source.count_models(query)), source=source.name)


def show_model(request: ModelRequest, progress: Progress) -> ModelInfo:
    """Describe a model, or the models of a task."""
    return model_info(request.source, request.model_id, request.task_id)


def model_info(source_choice: str, model_id: str | None, task_id: str | None = None) -> ModelInfo:
    """Look up a model, or the models of a task, and return the result that describes them."""
    source, found = find_models(source_choice, model_id, task_id)
    return ModelInfo(source=source.name, model=found.model, input=found.input, output=found.output)


def model_artifacts(request: ModelFilesRequest, progress: Progress) -> ModelFiles:
    """Return a page of the files of a model, or of a task's input models and then its output models."""
    source, found = find_models(request.source, request.model_id, request.task_id)
    inputs = _files_of(source, found.input)
    outputs = _files_of(source, [found.model] if found.model else found.output)
    files = [("input", file) for file in inputs] + [("output", file) for file in outputs]
    page = request.window().of(files)
    return ModelFiles(
        source=source.name,
        input_models=[file for role, file in page if role == "input"],
        output_models=[file for role, file in page if role == "output"],
        **request.counts(len(page), len(files)),
    )


def _files_of(source: Source, models: list[ModelDetails]) -> list[ModelFile]:
    return [
        ModelFile(id=model.id, name=model.name, framework=model.framework, url=file.uri, uri=file.uri)
        for model in models
        for file in source.model_files(model)
    ]
