"""Lists, registers and finds the models that a conversation can use."""

from dataclasses import asdict
from pathlib import Path

from lora_ops.architectures.presets import DEFAULT_MODEL
from lora_ops.loading.configs import find_config
from lora_ops.loading.pretrained import Pretrained, find_pretrained
from mlkit_core.errors import BadInput, NotFound
from mlkit_core.page import PageRequest
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag
from mlkit_core.store import registry
from mlkit_core.store.registry import Registered
from mlkit_core.store.run_file import ADAPTER_WEIGHTS
from mlkit_core.store.runs import Run, all_runs
from session_ops.commands.requests import RegisterRequest, UnregisterRequest
from session_ops.commands.results import UsableModel, UsableModelPage


def list_usable(request: PageRequest, progress: Progress) -> UsableModelPage:
    """List the default model, then the registered names, then the adapters of finished runs from the newest."""
    adapters = [
        UsableModel(name=run.id, kind="adapter", model=run.parameters["model"], adapter=run.output)
        for run in reversed(all_runs())
        if _still_has_adapter(run)
    ]
    default = UsableModel(name=DEFAULT_MODEL, kind="default", model=DEFAULT_MODEL)
    registered = [_as_usable_model(entry) for entry in registry.all_registered()]
    models = [default, *registered, *adapters]
    return UsableModelPage(**request.page(request.window().of(models), len(models)))


def register(request: RegisterRequest, progress: Progress) -> UsableModel:
    """Store a name for an endpoint or a local model. Registering the same entry again needs no overwriting."""
    if request.url:
        url = request.url.rstrip("/").removesuffix("/chat/completions")
        model = request.model or request.name
        entry = Registered(request.name, model, adapter=None, url=url, api_key_env=request.api_key_env)
    else:
        local = find_local(request.model, request.adapter)
        entry = Registered(request.name, local.name, adapter=local.adapter_folder, url=None, api_key_env=None)

    existing = registry.find_registered(entry.name)
    if existing is not None and existing != entry and not request.overwrite:
        hint = f"Choose another name, or pass {flag('--overwrite')}."
        raise BadInput("name_taken", f"{entry.name} is already registered.", hint)
    registry.save_registered(entry)
    return _as_usable_model(entry)


def unregister(request: UnregisterRequest, progress: Progress) -> UsableModel:
    """Forget a registered name, and return what it stood for."""
    entry = registry.find_registered(request.name)
    if entry is None:
        hint = f"See: {command('session models')}"
        raise NotFound("model_not_found", f"No model is registered as {request.name}.", hint)
    registry.delete_registered(entry.name)
    return _as_usable_model(entry)


def find_local(model: str | None, adapter: str | None) -> Pretrained:
    """Find a local model and check that its config exists, so that a mistake shows now and not at the first prompt."""
    if model and not adapter and _is_run_id(model):
        # `session models` lists an adapter under its run's id, so that id is accepted as a model's name too.
        adapter = model
        model = None
    if not model and not adapter:
        model = DEFAULT_MODEL
    pretrained = find_pretrained(model, adapter)
    find_config(pretrained.name)
    return pretrained


def _is_run_id(name: str) -> bool:
    return name.startswith("local-") and not registry.find_registered(name)


def _still_has_adapter(run: Run) -> bool:
    """Return whether a run has finished, and its adapter has been neither replaced nor deleted since."""
    return run.status == "completed" and not run.overwritten_by() and Path(run.output, ADAPTER_WEIGHTS).is_file()


def _as_usable_model(entry: Registered) -> UsableModel:
    return UsableModel(kind="endpoint" if entry.url else "local", **asdict(entry))
