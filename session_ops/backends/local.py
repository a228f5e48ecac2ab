"""Generates replies with a model in this process."""

from typing import NamedTuple

from lora_ops.chat.template import ChatTemplate, features_of
from lora_ops.data.message_reader import read_messages
from lora_ops.data.messages import Conversation, Message
from lora_ops.data.records import InvalidRow
from lora_ops.engine.images import ImageFeatures
from lora_ops.failures import translating_oom_errors
from lora_ops.inference.generator import Failure
from lora_ops.inference.sampling import Sampling
from mlkit_core.errors import BadInput, MlkitError
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag
from session_ops.backends.interface import (
    BROKEN_CALL,
    FinishReason,
    LocalModelConfig,
    OnText,
    Question,
    Reply,
    ReplyText,
    ToolCall,
)
from session_ops.backends.model_cache import ChatModel, load

_UNLIMITED_CONTEXT = 2**31


class _Prompt(NamedTuple):
    token_ids: list[int]
    dropped: int
    """This many of the earliest turns were left out, to leave room for the reply."""
    features: list[ImageFeatures]
    """The generator finds the features of the prompt's images for as long as they are held here."""


class LocalBackend:
    """The back end for a model in this process. The worker uses it too, for the questions that it is sent."""

    def __init__(self, model: LocalModelConfig) -> None:
        self._model = model

    def reply(self, question: Question, on_text: OnText, progress: Progress) -> Reply:
        """Load the model unless this process already holds it, and generate the reply to `question`."""
        with translating_oom_errors():
            has_images = any(_has_parts(message) for message in question.messages(question.dropped))
            loaded = load(self._model, question.with_adapter, has_images, progress)
            text = ReplyText(question.sampling.stop, on_text)
            prompt = _prompt_that_fits(loaded, question, self._model.image_size, progress)
            return _reply(loaded, question, prompt, text, progress)


def _reply(loaded: ChatModel, question: Question, fitting: _Prompt, text: ReplyText, progress: Progress) -> Reply:
    prompt = fitting.token_ids
    if question.tools and not loaded.parser.reads_calls:
        progress.warn("mlkit cannot read this chat template's tool calls, so they stay in the text.")
    tokens, cached_tokens = _generate_tokens(loaded, question, prompt, text)

    parsed = loaded.parser.parse(prompt, _without_stop_token(tokens, loaded.stop_ids), question.tools)
    text.grow_to(parsed.text)
    if parsed.has_broken_call:
        progress.warn(BROKEN_CALL)
    tool_calls = [ToolCall(id=question.call_id(number), **call._asdict()) for number, call in enumerate(parsed.calls)]

    finish_reason: FinishReason
    if tokens[-1] not in loaded.stop_ids and not text.stopped:
        finish_reason = "length"
    elif tool_calls:
        finish_reason = "tool_calls"
    else:
        finish_reason = "stop"

    return Reply(
        **text.finish(),
        text=text.text,
        tool_calls=tool_calls,
        reasoning=parsed.reasoning or None,
        finish_reason=finish_reason,
        prompt_tokens=len(prompt),
        cached_tokens=cached_tokens,
        completion_tokens=len(tokens),
        dropped_turns=list(range(1, fitting.dropped + 1)),
        device="{device}, {dtype}".format(**loaded.hardware.described()),
    )


def _generate_tokens(
    loaded: ChatModel, question: Question, prompt: list[int], text: ReplyText
) -> tuple[list[int], int]:
    """Return the reply's tokens, and how many of the prompt's came from the KV cache. `text` grows meanwhile."""
    stream = loaded.parser.stream(prompt, question.tools)
    loaded.generator.renew_budget()  # Other models may have been loaded or freed since the last turn.
    request = loaded.generator.add(prompt, question.sampling.pick(Sampling, stop_ids=loaded.stop_ids))
    token_ids = []
    try:
        while True:
            for token in loaded.generator.step():
                if isinstance(token, Failure):
                    raise _with_session_hint(token.error)
                token_ids.append(token.token_id)
                text.add("" if token.finish_reason == "stop" else stream.add(token.token_id))
                if token.finish_reason or text.stopped:
                    return token_ids, token.cached_tokens
    finally:
        loaded.generator.cancel(request)


def _with_session_hint(error: MlkitError) -> MlkitError:
    if flag("--dtype") in error.hint:
        error.hint += f" A conversation keeps its dtype, so start another with: {command('session create')}"
    return error


def _prompt_that_fits(loaded: ChatModel, question: Question, image_size: int | None, progress: Progress) -> _Prompt:
    # A template that has no place for earlier reasoning may leave it out, so it is not rewritten to show it.
    features = features_of(_conversation(question, dropped=0)) - {"reasoning"}
    template = ChatTemplate(loaded.tokenizer, features, progress.warn, question.thinking)
    if question.thinking is not None and not template.heeds_thinking:
        progress.warn(f"The chat template has no thinking mode, so {flag('--thinking')} does nothing.")

    context_length = _context_length(loaded)
    room_for_reply = min(question.sampling.max_tokens, context_length // 2)
    for dropped in question.drop_counts():
        try:
            chat = loaded.images.read(_conversation(question, dropped), image_size)
            prompt = template.prompt_ids(chat)
        except InvalidRow as problem:
            message = f"Cannot write the prompt: {problem}."
            raise BadInput("bad_prompt", message, "Check the prompt, the model and its chat template.") from problem
        if len(prompt) + room_for_reply <= context_length:
            break

    if len(prompt) >= context_length:
        message = (
            f"The prompt has {len(prompt):,} tokens with its chat template, which leaves no room for a reply in the "
            f"model's context of {context_length:,}."
        )
        raise BadInput("prompt_too_long", message, "Shorten it.")
    return _Prompt(prompt, dropped, loaded.images.features_for(chat))


def _conversation(question: Question, dropped: int) -> Conversation:
    messages = [
        read_messages([message], "the prompt").messages[0] if _has_parts(message) else message
        for message in question.messages(dropped)
    ]
    is_supervised = [False] * len(messages)
    return Conversation(messages, is_supervised, question.tools)


def _has_parts(message: Message) -> bool:
    """Return whether a message's content is a list of parts, which it is only if it has an image."""
    return isinstance(message["content"], list)


def _context_length(loaded: ChatModel) -> int:
    return loaded.max_positions or _UNLIMITED_CONTEXT


def _without_stop_token(tokens: list[int], stop_ids: list[int]) -> list[int]:
    return tokens[:-1] if tokens[-1] in stop_ids else tokens
