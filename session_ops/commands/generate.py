"""Handles `session generate`: it asks a conversation's back end for one reply, and stores the turn."""

from typing import Literal

from lora_ops.data.images import MARK, Image, ImageSource
from lora_ops.data.records import InvalidRow
from lora_ops.loading.pretrained import find_pretrained
from mlkit_core.errors import BadInput, NotFound
from mlkit_core.locks import waiting_for
from mlkit_core.operation import Fragment
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag
from mlkit_core.store import conversations as store
from mlkit_core.store.registry import find_registered
from mlkit_core.units import counted
from session_ops.backends.interface import Backend, LocalModelConfig, Question, Reply, SamplingOptions
from session_ops.commands.requests import GenerateRequest
from session_ops.commands.results import Generated
from session_ops.commands.turns import input_messages, messages_of, turn_of


def generate(request: GenerateRequest, progress: Progress) -> Generated:
    """Add one turn to a conversation, and return its reply. Calls on the same conversation wait for each other."""
    session_id = store.find_open(request.session_id).id
    with waiting_for(f"conversation {session_id}", progress):
        conversation = store.find_open(session_id)  # It may have been closed during the wait.
        turns = store.turns_of(session_id)
        if earlier_result := _result_of_earlier_try(request, turns):
            return earlier_result
        if request.compare and not conversation.adapter:
            hint = f"Leave {flag('--compare')} out, or give {flag('--adapter')} to: {command('session create')}"
            raise BadInput("invalid_argument", "The conversation has no adapter to compare with its base model.", hint)

        store.touch(session_id)
        if request.retry:
            last = _pop_last_turn(turns)
            request = request.model_copy(update={"prompt": last.prompt, "tool_result": last.tool_results})
            images = last.images
        else:
            images = _read_images(request)
        result = _answer(request, images, conversation, turns, progress)
        turn = store.StoredTurn(
            number=result.turn,
            prompt=request.prompt or "",
            result=result.model_dump(),
            request_id=request.request_id,
            arguments_digest=request.arguments_digest(),
            tool_results=request.tool_result,
            images=images,
        )
        store.add_turn(session_id, turn)
    return result


def _result_of_earlier_try(request: GenerateRequest, turns: list[store.StoredTurn]) -> Generated | None:
    """Return the stored result if a turn already has this request's id.

    The id is stored with the turn, and not by `idempotent`, so that no crash can leave a turn that a retry adds again.
    """
    if not request.request_id:
        return None
    for turn in turns:
        if turn.request_id == request.request_id:
            if turn.arguments_digest != request.arguments_digest():
                raise request.id_was_used()
            return Generated.model_validate(turn.result)
    return None


def _pop_last_turn(turns: list[store.StoredTurn]) -> store.StoredTurn:
    """Take the last turn off the list. In the store it stays until its new reply is complete."""
    if not turns:
        raise BadInput("invalid_argument", "There is no reply to retry.", "Send a message first.")
    return turns.pop()


def _read_images(request: GenerateRequest) -> list[str]:
    """Return the request's images as data URIs."""
    marks = (request.prompt or "").count(MARK)
    if request.image and marks not in (0, len(request.image)):
        message = f"The prompt has {MARK} {counted(marks, 'time')}, for {counted(len(request.image), 'image')}."
        raise BadInput("invalid_argument", message, "Write it once for each image, or not at all.")
    try:
        return [Image.read(ImageSource.of(given), max_side=None).source.data_uri() for given in request.image]
    except InvalidRow as problem:
        raise BadInput("bad_image", f"Cannot use the prompt: {problem}.", f"Check {flag('--image')}.") from None


def _answer(
    request: GenerateRequest,
    images: list[str],
    conversation: store.StoredSession,
    turns: list[store.StoredTurn],
    progress: Progress,
) -> Generated:
    """Generate the next reply, and also the base model's if the request compares the two."""
    question = _question(conversation, turns, request, images)
    ran_in, backend = _backend(conversation, request)

    def on_text(text: str) -> None:
        progress.check_stop()
        # Replies that are compared are shown together at the end, so their text is not streamed.
        progress.emit(Fragment(text="" if request.compare else text))

    base_reply = None
    with progress.collecting_warnings() as warnings:
        reply = backend.reply(question, on_text, progress)
        if request.compare:
            base_question = question.model_copy(update={"with_adapter": False})
            base_reply = backend.reply(base_question, on_text, progress)
    warnings += progress.warn_all(_warnings_about(reply, request.max_tokens))
    return Generated(
        **dict(reply),
        session_id=conversation.id,
        turn=len(turns) + 1,
        ran_in=ran_in,
        base=base_reply,
        warnings=warnings,
    )


def _question(
    conversation: store.StoredSession, stored: list[store.StoredTurn], request: GenerateRequest, images: list[str]
) -> Question:
    """Build what the back end is asked: the earlier turns, followed by the request's prompt or tool results."""
    turns = [turn_of(turn) for turn in stored]
    open_calls = turns[-1].tool_calls if turns else []
    if request.tool_result and len(request.tool_result) != len(open_calls):
        message = f"The last reply made {counted(len(open_calls), 'tool call')}, not {len(request.tool_result)}."
        hint = f"Give {flag('--tool-result')} once for each call, or else a prompt."
        raise BadInput("invalid_argument", message, hint)
    new_messages = input_messages(request.prompt or "", images, request.tool_result, open_calls)
    return Question(
        system=conversation.system,
        turns=[*messages_of(turns), new_messages],
        dropped=len(stored[-1].result["dropped_turns"]) if stored else 0,
        tools=conversation.tools,
        thinking=conversation.thinking,
        sampling=SamplingOptions(**request.model_dump(include=set(SamplingOptions.model_fields))),
    )


def _warnings_about(reply: Reply, max_tokens: int) -> list[str]:
    warnings = []
    if reply.dropped_turns:
        warnings.append(f"The context had no room for the first {counted(len(reply.dropped_turns), 'turn')}.")
    if reply.finish_reason == "length":
        if reply.completion_tokens is not None and reply.completion_tokens < max_tokens:
            warnings.append("The reply was cut off because the model's context is full. Shorten the prompt.")
        elif reply.text:
            warnings.append(f"The reply was cut off at the token limit. {flag('--max-tokens')} raises it.")
        else:
            warnings.append(f"The reply is empty: {flag('--max-tokens')} ran out first, perhaps on reasoning.")
    return warnings


def _backend(
    conversation: store.StoredSession, request: GenerateRequest
) -> tuple[Literal["worker", "process", "endpoint"], Backend]:
    """Return where the conversation's model runs, and the back end that reaches it. Only that one is imported."""
    if conversation.local_options is None:
        from session_ops.backends.openai import OpenAiBackend

        registered = find_registered(conversation.model)
        if not registered or not registered.url:
            message = f"The endpoint {conversation.model} is no longer registered."
            raise NotFound("model_not_found", message, f"Register it again, or see: {command('session models')}")
        return "endpoint", OpenAiBackend(registered)

    # The model is looked up at every turn: its files may have gone or be out of this caller's reach, and the adapter
    # may have been trained again on another base model.
    options = dict(conversation.local_options)
    base_from_adapter = options.pop("base_from_adapter")
    pretrained = find_pretrained(None if base_from_adapter else conversation.model, conversation.adapter)
    model = LocalModelConfig(
        name=pretrained.name, adapter=conversation.adapter, trust_remote_code=request.trust_remote_code, **options
    )
    if request.no_worker:
        from session_ops.backends.local import LocalBackend

        return "process", LocalBackend(model)

    from session_ops.worker.client import WorkerBackend

    return "worker", WorkerBackend(model)
