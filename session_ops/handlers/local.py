"""A transformers model in this process. Decoding is transformers' own `generate`, so greedy output equals its."""

import inspect
import secrets
from bisect import bisect_left
from typing import Any

import torch

from lora_ops.data.messages import Conversation
from lora_ops.data.records import InvalidRow
from lora_ops.data.template import ChatTemplate
from lora_ops.loading.hardware import explaining_exhaustion
from mlkit_core.errors import BadInput
from mlkit_core.progress import Progress
from session_ops.handlers.interface import LocalModel, OnText, Question, ReplyText
from session_ops.handlers.loaded import Loaded, load
from session_ops.results import Reply

COLDEST = 1e-4
"""Any lower temperature is greedy; dividing by it would overflow."""


class LocalHandler:
    def __init__(self, model: LocalModel) -> None:
        self._model = model

    def reply(self, question: Question, on_text: OnText, progress: Progress) -> Reply:
        with explaining_exhaustion():
            loaded = load(self._model, question.with_adapter, progress)
            return _reply(loaded, question, ReplyText(question.sampling.stop, on_text), progress)


def _reply(loaded: Loaded, question: Question, text: ReplyText, progress: Progress) -> Reply:
    sampling, model, tokenizer = question.sampling, loaded.model, loaded.tokenizer
    prompt, dropped = _fitted_prompt(loaded, question, progress)
    most = min(sampling.max_tokens, (loaded.context or 2**31) - len(prompt))
    cache, cached = loaded.caches.take(question.conversation_id, prompt)

    def on_token(ids: torch.Tensor, scores: Any) -> torch.Tensor:
        new = ids[0, len(prompt) :].tolist()
        text.grow_to(tokenizer.decode(new[:-1] if new[-1] in loaded.stop_ids else new, skip_special_tokens=True))
        return torch.tensor([text.stopped], device=ids.device)

    drawing = {"do_sample": True, "temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0}
    torch.manual_seed(secrets.randbits(53) if sampling.seed is None else sampling.seed)
    ids = torch.tensor([prompt], device=model.device)
    with torch.inference_mode():
        tokens = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            **{_cache_argument(model): cache},
            max_new_tokens=most,
            eos_token_id=loaded.stop_ids,
            pad_token_id=0,
            stopping_criteria=[on_token],
            **drawing if sampling.temperature >= COLDEST else {"do_sample": False},
        )[0].tolist()
    loaded.caches.put(question.conversation_id, tokens[:-1], cache)
    return Reply(
        **text.finish(),
        text=text.text,
        finish_reason="stop" if text.stopped or tokens[-1] in loaded.stop_ids else "length",
        prompt_tokens=len(prompt),
        cached_tokens=cached,
        completion_tokens=len(tokens) - len(prompt),
        dropped_turns=list(range(1, dropped + 1)),
        device=f"{model.device}, {str(model.dtype).removeprefix('torch.')}",
    )


def _cache_argument(model: Any) -> str:
    """transformers is renaming it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _fitted_prompt(loaded: Loaded, question: Question, progress: Progress) -> tuple[list[int], int]:
    """The prompt's tokens, and how many turns had to go to leave room for the reply."""
    template = ChatTemplate(loaded.tokenizer, progress.warn)

    def tokens(dropped: int) -> list[int]:
        messages = question.messages(dropped)
        try:
            fitted = template.fit(Conversation(messages, [False] * len(messages)))
            rendered = template.render(fitted.messages, prompt_reply=True)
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
