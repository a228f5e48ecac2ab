"""`session generate`: one turn of a conversation."""

from typing import Literal

from lora_ops.loading.pretrained import find_pretrained
from mlkit_core.errors import BadInput, NotFound
from mlkit_core.locks import waiting_for
from mlkit_core.operation import Fragment
from mlkit_core.progress import Progress
from mlkit_core.store import conversations as store
from mlkit_core.store.registry import find_registered
from mlkit_core.units import counted
from session_ops.backends.interface import Backend, LocalModel, Question, Sampling
from session_ops.commands.requests import GenerateRequest
from session_ops.commands.results import Generated


def generate(request: GenerateRequest, progress: Progress) -> Generated:
    session_id = store.find_open(request.session_id).id
    with waiting_for(f"conversation {session_id}", progress):
        conversation, turns = store.find_open(session_id), store.turns_of(session_id)
        # Kept with the turn, so that no crash can leave a turn that a retry would add again.
        if earlier := next(
            (turn for turn in turns if request.request_id and turn.request_id == request.request_id), None
        ):
            if earlier.arguments_digest != request.arguments_digest():
                raise request.id_was_used()
            return Generated.model_validate(earlier.result)
        if request.compare and not conversation.adapter:
            hint = "Leave --compare out, or give --adapter to: mlkit session create"
            raise BadInput("invalid_argument", "The conversation has no adapter to compare with its base model.", hint)

        store.touch(session_id)
        question = Question(
            conversation_id=session_id,
            system=conversation.system,
            history=[(turn.prompt, turn.result["text"]) for turn in turns],
            prompt=request.prompt,
            sampling=Sampling(**request.model_dump(include=set(Sampling.model_fields))),
        )
        ran_in, backend = _backend(conversation, request)

        def on_text(text: str) -> None:
            progress.check_stop()
            progress.emit(Fragment(text="" if request.compare else text))

        with progress.collecting_warnings() as warnings:
            reply = backend.reply(question, on_text, progress)
            without = question.model_copy(update={"with_adapter": False})
            base = backend.reply(without, on_text, progress) if request.compare else None
        if reply.finish_reason == "length" and not reply.text:
            warnings += progress.warn_all(["The reply is empty: --max-tokens ran out first, perhaps on reasoning."])
        if dropped := len(reply.dropped_turns):
            warnings += progress.warn_all([f"The context had no room for the first {counted(dropped, 'turn')}."])
        result = Generated(
            **dict(reply), session_id=session_id, turn=len(turns) + 1, ran_in=ran_in, base=base, warnings=warnings
        )
        store.add_turn(
            session_id,
            store.StoredTurn(
                result.turn, request.prompt, result.model_dump(), request.request_id, request.arguments_digest()
            ),
        )
    return result


def _backend(
    conversation: store.Conversation, request: GenerateRequest
) -> tuple[Literal["worker", "process", "endpoint"], Backend]:
    if conversation.local_options is None:
        from session_ops.backends.openai import OpenAiBackend

        registered = find_registered(conversation.model)
        if not registered or not registered.url:
            message = f"The endpoint {conversation.model} is no longer registered."
            raise NotFound("model_not_found", message, "Register it again, or see: mlkit session models")
        return "endpoint", OpenAiBackend(registered)
    options = dict(conversation.local_options)
    # Found again: the files may have gone, be out of this caller's reach, or have been trained on another base.
    name = None if options.pop("base_from_adapter") else conversation.model
    found = find_pretrained(name, conversation.adapter)
    model = LocalModel(
        name=found.name, adapter=conversation.adapter, trust_remote_code=request.trust_remote_code, **options
    )
    if request.no_worker:
        from session_ops.backends.local import LocalBackend

        return "process", LocalBackend(model)
    from session_ops.worker.client import WorkerBackend

    return "worker", WorkerBackend(model)
