"""Creates, lists, shows and closes conversations. Nothing here imports torch."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

from mlkit_core.errors import BadInput
from mlkit_core.idempotency import idempotent
from mlkit_core.locks import waiting_for
from mlkit_core.operation import Request
from mlkit_core.page import PageRequest
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag
from mlkit_core.store import conversations as store
from mlkit_core.store.registry import find_registered
from session_ops.commands.requests import ChatRequest, CreateRequest, SessionRequest, ShowRequest
from session_ops.commands.results import Closed, NewSession, Session, SessionPage, Transcript, Unloaded
from session_ops.commands.turns import turn_of


class _ChosenModel(NamedTuple):
    """What a new conversation stores about its model."""

    name: str
    system: str | None
    adapter: str | None = None
    local_options: dict[str, Any] | None = None
    """These say how to load a local model. An endpoint has None."""


@idempotent(NewSession)
def create(request: CreateRequest, progress: Progress) -> NewSession:
    """Check the model and the tools, and store a new conversation. No weights are loaded until its first prompt."""
    from session_ops.commands.tools import load_tools

    tools = load_tools(request.tools) if request.tools else None
    model = _choose_model(request, progress)
    conversation = store.create(
        model=model.name,
        adapter=model.adapter,
        local_options=model.local_options,
        system=model.system,
        idle_seconds=request.idle_seconds,
        tools=tools,
        thinking=None if request.thinking == "auto" else request.thinking == "on",
    )
    return NewSession(**dict(_as_session(conversation)))


def _choose_model(request: CreateRequest, progress: Progress) -> _ChosenModel:
    from lora_ops.launch.recorded import quantization_for, system_for
    from session_ops.commands.catalog import find_local

    registered = find_registered(request.model) if request.model else None
    if registered and registered.url:
        if request.adapter:
            message = f"{registered.name} is an endpoint, which cannot be given an adapter."
            hint = f"Leave {flag('--model')} out, or serve the adapter at that endpoint."
            raise BadInput("invalid_argument", message, hint)
        if request.image_size:
            progress.warn(f"{flag('--image-size')} was not used, because an endpoint is sent each image as it is.")
        return _ChosenModel(registered.name, request.system)

    local = find_local(request.model, request.adapter)
    options = {
        "device": request.device,
        "dtype": request.dtype,
        "quantize": quantization_for(request, local.adapter, progress),
        "image_size": request.image_size,
        "base_from_adapter": local.adapter is not None and request.model is None,
    }
    system = system_for(request.system, local.adapter, progress)
    return _ChosenModel(local.name, system, local.adapter_folder, options)


def open_chat(request: ChatRequest, progress: Progress) -> Session:
    """Return the conversation that `session chat` continues, or create one for it."""
    if request.session_id:
        return _as_session(store.find_open(request.session_id))
    options = request.model_dump(include=set(CreateRequest.model_fields), exclude_unset=True)
    return create(CreateRequest.parse(options), progress)


def clear(session_id: str, progress: Progress) -> None:
    """Make a conversation begin again, once any reply that is being written has been stored."""
    with waiting_for(f"conversation {session_id}", progress):
        store.clear_turns(session_id)


def list_open(request: PageRequest, progress: Progress) -> SessionPage:
    """Return a page of the conversations that are neither closed nor expired."""
    conversations = store.all_open()
    shown = [_as_session(conversation) for conversation in request.window().of(conversations)]
    return SessionPage(**request.page(shown, len(conversations)))


def show(request: ShowRequest, progress: Progress) -> Transcript:
    """Return a conversation with a page of its turns."""
    conversation = store.find_open(request.session_id)
    turns = [turn_of(stored) for stored in store.turns_of(conversation.id)]
    page = request.page(request.window().of(turns), len(turns))
    return Transcript(**dict(_as_session(conversation)), system=conversation.system, tools=conversation.tools, **page)


def close(request: SessionRequest, progress: Progress) -> Closed:
    """End a conversation and delete its text."""
    return Closed(session_id=store.close(request.session_id))


def unload(request: Request, progress: Progress) -> Unloaded:
    """Make the worker exit, which frees the memory of its models."""
    from session_ops.worker.client import retire_worker

    return Unloaded(unloaded=retire_worker(progress))


def _as_session(conversation: store.StoredSession) -> Session:
    return Session(
        session_id=conversation.id,
        model=conversation.model,
        adapter=conversation.adapter,
        turns=conversation.turns,
        created=datetime.fromtimestamp(conversation.created, UTC),
        expires=datetime.fromtimestamp(conversation.updated + conversation.idle_seconds, UTC),
    )
