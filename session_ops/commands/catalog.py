"""What can be talked to, and finding it by what a user typed."""

from dataclasses import asdict
from pathlib import Path

from lora_ops.architectures.presets import DEFAULT_MODEL
from lora_ops.loading.adapter_files import ADAPTER_WEIGHTS
from lora_ops.loading.configs import find_config
from lora_ops.loading.pretrained import Pretrained, find_pretrained
from mlkit_core.errors import BadInput, NotFound
from mlkit_core.page import PageRequest
from mlkit_core.progress import Progress
from mlkit_core.store import registry
from mlkit_core.store.registry import Registered
from mlkit_core.store.runs import all_runs
from session_ops.commands.requests import RegisterRequest, UnregisterRequest
from session_ops.commands.results import UsableModel, UsableModelPage


def list_usable(request: PageRequest, progress: Progress) -> UsableModelPage:
    adapters = [
        UsableModel(name=run.id, kind="adapter", model=run.parameters["model"], adapter=run.output)
        for run in reversed(all_runs())
        if run.status == "completed" and not run.overwritten_by() and Path(run.output, ADAPTER_WEIGHTS).is_file()
    ]
    default = UsableModel(name=DEFAULT_MODEL, kind="default", model=DEFAULT_MODEL)
    models = [default, *map(_usable, registry.all_registered()), *adapters]
    return UsableModelPage(**request.page(request.window().of(models), len(models)))


def register(request: RegisterRequest, progress: Progress) -> UsableModel:
    if request.url:
        url = request.url.rstrip("/").removesuffix("/chat/completions")
        entry = Registered(request.name, request.model or request.name, None, url, request.api_key_env)
    else:
        local = find_local(request.model, request.adapter)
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


def find_local(model: str | None, adapter: str | None) -> Pretrained:
    """Checks that the model exists, so that a mistake shows now and not at the first prompt."""
    if model and not adapter and (model.startswith("local-") and not registry.find_registered(model)):
        model, adapter = None, model  # as `session models` lists it
    pretrained = find_pretrained(model or (None if adapter else DEFAULT_MODEL), adapter)
    find_config(pretrained.name)
    return pretrained


def _usable(entry: Registered) -> UsableModel:
    return UsableModel(kind="endpoint" if entry.url else "local", **asdict(entry))
