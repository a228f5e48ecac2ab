"""A transformers model in this process."""

from bisect import bisect_left

from lora_ops.data.messages import Conversation
from lora_ops.data.records import InvalidRow
from lora_ops.data.template import ChatTemplate
from lora_ops.failures import translating_oom_errors
from lora_ops.inference.generation import Decoding, generate
from mlkit_core.errors import BadInput
from mlkit_core.progress import Progress
from session_ops.backends.interface import LocalModel, OnText, Question, Reply, ReplyText
from session_ops.backends.model_cache import Loaded, load


class LocalBackend:
    def __init__(self, model: LocalModel) -> None:
        self._model = model

    def reply(self, question: Question, on_text: OnText, progress: Progress) -> Reply:
        with translating_oom_errors():
            loaded = load(self._model, question.with_adapter, progress)
            return _reply(loaded, question, ReplyText(question.sampling.stop, on_text), progress)


def _reply(loaded: Loaded, question: Question, text: ReplyText, progress: Progress) -> Reply:
    model, stop_ids = loaded.model, loaded.stop_ids
    prompt, dropped = _fitted_prompt(loaded, question, progress)
    room = (loaded.context or 2**31) - len(prompt)
    decoding = question.sampling.pick(Decoding, max_tokens=min(question.sampling.max_tokens, room))
    cache, cached = loaded.kv_caches.take(question.conversation_id, prompt)

    def on_token(new: list[int]) -> bool:
        text.grow_to(loaded.tokenizer.decode(new[:-1] if new[-1] in stop_ids else new, skip_special_tokens=True))
        return text.stopped

    tokens = generate(model, prompt, decoding, stop_ids, cache, on_token)
    loaded.kv_caches.put(question.conversation_id, prompt + tokens[:-1], cache)
    return Reply(
        **text.finish(),
        text=text.text,
        finish_reason="stop" if text.stopped or tokens[-1] in stop_ids else "length",
        prompt_tokens=len(prompt),
        cached_tokens=cached,
        completion_tokens=len(tokens),
        dropped_turns=list(range(1, dropped + 1)),
        device=f"{model.device}, {str(model.dtype).removeprefix('torch.')}",
    )


def _fitted_prompt(loaded: Loaded, question: Question, progress: Progress) -> tuple[list[int], int]:
    """The prompt's tokens, and how many turns had to go to leave room for the reply."""
    template = ChatTemplate(loaded.tokenizer, ["system"] if question.system else [], progress.warn)

    def tokens(dropped: int) -> list[int]:
        messages = question.messages(dropped)
        try:
            fitted = template.fit(Conversation(messages, [False] * len(messages)))
            rendered = template.renderer.render(fitted.messages, prompt_reply=True)
        except InvalidRow as problem:
            raise BadInput(
                "bad_prompt", f"Cannot write the prompt: {problem}.", "Check the chat template."
            ) from problem
        return list(loaded.tokenizer(rendered, add_special_tokens=False, verbose=False)["input_ids"])

    prompt, context = tokens(0), loaded.context
    if context is None or len(prompt) <= (room := context - min(question.sampling.max_tokens, context // 2)):
        return prompt, 0
    dropped = bisect_left(range(len(question.history)), True, key=lambda count: len(tokens(count)) <= room)
    if len(prompt := tokens(dropped)) >= context:
        message = f"With the system prompt, the prompt has {len(prompt):,} tokens, and the model takes {context:,}."
        raise BadInput("prompt_too_long", message, "Shorten it.")
    return prompt, dropped
