"""What can be talked to, and finding it by what a user typed."""

import re
from dataclasses import asdict
from pathlib import Path

from clearml_ops.server.settings import find_settings
from lora_ops.architectures.presets import DEFAULT_MODEL
from lora_ops.loading.adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from lora_ops.loading.configs import find_config
from lora_ops.loading.pretrained import Pretrained, find_pretrained
from mlkit_core.errors import BadInput, NotFound
from mlkit_core.home import home_folder
from mlkit_core.locks import named_lock
from mlkit_core.page import PageRequest
from mlkit_core.progress import Progress
from mlkit_core.store import registry
from mlkit_core.store.registry import Registered
from mlkit_core.store.runs import all_runs
from mlkit_core.text import digest_of
from session_ops.commands.requests import RegisterRequest, UnregisterRequest
from session_ops.commands.results import UsableModel, UsableModelPage


def list_usable(request: PageRequest, progress: Progress) -> UsableModelPage:
    adapters = [
        UsableModel(name=run.id, kind="adapter", model=run.parameters["model"], adapter=run.output)
        for run in reversed(all_runs())
        if run.status == "completed" and not run.replaced_by and Path(run.output, ADAPTER_WEIGHTS).is_file()
    ]
    default = UsableModel(name=DEFAULT_MODEL, kind="default", model=DEFAULT_MODEL)
    models = [default, *map(_usable, registry.all_registered()), *adapters]
    return UsableModelPage(**request.page(request.window().of(models), len(models)))


def register(request: RegisterRequest, progress: Progress) -> UsableModel:
    if request.url:
        url = request.url.rstrip("/").removesuffix("/chat/completions")
        entry = Registered(request.name, request.model or request.name, None, url, request.api_key_env)
    else:
        local = find_local(request.model, request.adapter, progress)
        entry = Registered(request.name, local.name, local.adapter_folder, None, None)
    if registry.find_registered(entry.name) not in (None, entry) and not request.overwrite:
        raise BadInput(
            "name_taken", f"{entry.name} is already registered.", "Choose another name, or pass --overwrite."
        )
    registry.save_registered(entry)
    return _usable(entry)


def unregister(request: UnregisterRequest, progress: Progress) -> UsableModel:
    if not (entry := registry.find_registered(request.name)):
        raise NotFound("model_not_found", f"No model is registered as {request.name}.", "See: mlkit session models")
    registry.delete_registered(entry.name)
    return _usable(entry)


def find_local(model: str | None, adapter: str | None, progress: Progress) -> Pretrained:
    """Checks that the model exists, so that a mistake shows now and not at the first prompt."""
    if model and not adapter and (model.startswith("local-") and not registry.find_registered(model)):
        model, adapter = None, model  # as `session models` lists it
    if adapter and re.fullmatch(r"[0-9a-f]{8,32}|https?://.*", adapter) and not Path(adapter).exists():
        adapter = _from_clearml(adapter, progress) if find_settings() else f"local-{adapter}"
    pretrained = find_pretrained(model or (None if adapter else DEFAULT_MODEL), adapter)
    find_config(pretrained.name)
    return pretrained


def _from_clearml(reference: str, progress: Progress) -> str:
    """The folder of a ClearML model, or of a task's last one. It is downloaded once for each upload."""
    from clearml_ops.commands.downloads import Destination, save_model
    from clearml_ops.commands.models import find_models
    from clearml_ops.commands.requests import ModelRequest

    source, found = find_models(ModelRequest(model_id=reference))
    if not (model := found.model or next(reversed(found.output), None)):
        raise NotFound("adapter_not_found", f"The task {reference} has made no model.", "See: mlkit models list")
    folder = home_folder("fetched", digest_of(model.model_dump_json(include={"id", "url", "created", "metadata"})))
    with named_lock(f"adapter {folder}"):
        if not any(folder.rglob(ADAPTER_WEIGHTS)):
            save_model(source, model, Destination(folder, extract=True, overwrite=True), progress)
    if not (config := min(folder.rglob(ADAPTER_CONFIG), key=lambda path: len(path.parts), default=None)):
        raise BadInput("bad_adapter", f"The model {model.id} has no {ADAPTER_CONFIG}.", "Give a LoRA adapter.")
    return str(config.parent)


def _usable(entry: Registered) -> UsableModel:
    return UsableModel(kind="endpoint" if entry.url else "local", **asdict(entry))
