"""Holds what the server knows of one model that clients can name: how to write its prompts and read its replies."""

from collections.abc import Callable
from datetime import date
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import llguidance.hf

from lora_ops.chat.markup import ChatMarkup
from lora_ops.chat.parsing import ReplyParser
from lora_ops.chat.plain_text import TextEncoder
from lora_ops.chat.row_template import RESERVED_ARGUMENTS
from lora_ops.chat.template import ChatTemplate, features_of
from lora_ops.data.messages import Conversation, one_turn
from lora_ops.data.records import InvalidRow
from lora_ops.inference.generation_config import stop_token_ids
from lora_ops.loading.pretrained import Pretrained
from mlkit_core.errors import Failed, first_line
from session_ops.backends.images import ChatImages
from session_ops.endpoint.errors import BadParameter, unsupported

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_UNLIMITED_CONTEXT = 2**31


class ServedModel:
    """Stands for the base model or one adapter, under the name that requests use. Only the event loop calls it."""

    def __init__(
        self,
        name: str,
        pretrained: Pretrained,
        model: "PreTrainedModel",
        images: ChatImages,
        image_size: int | None,
        warn: Callable[[str], None],
    ) -> None:
        self.name = name
        self.images = images
        self.image_size = image_size
        self.tokenizer = pretrained.tokenizer
        self.parser = ReplyParser(self.tokenizer)
        self.generation_config = model.generation_config
        self.vocabulary_size: int = model.config.get_text_config().vocab_size
        self.max_positions = pretrained.spec.max_positions
        self.context_length = self.max_positions or _UNLIMITED_CONTEXT
        self.text_stop_ids = stop_token_ids(model.generation_config, self.tokenizer)
        self.chat_stop_ids = sorted({*self.text_stop_ids, *self.parser.stop_ids})
        added_tokens = self.tokenizer.added_tokens_decoder
        self.special_ids = {token.content: token_id for token_id, token in added_tokens.items() if token.special}
        """This has the id of each special token, by its text."""
        self._system: str | None = pretrained.recorded.get("system")
        self._text_encoder = TextEncoder(self.tokenizer, ChatMarkup.from_tokenizer(self.tokenizer))
        self._warn = warn
        self._template = lru_cache(maxsize=32)(self._make_template)

    @cached_property
    def vocabulary(self) -> llguidance.LLTokenizer:
        """Return each token's bytes, as llguidance holds them. That takes a second, so it waits until it is needed."""
        size = max(self.vocabulary_size, len(self.tokenizer))
        try:
            return llguidance.hf.from_tokenizer(self.tokenizer, n_vocab=size, eos_token=self.chat_stop_ids)
        except ValueError as error:
            message = f"The bytes of {self.name}'s tokens cannot be read: {first_line(error)}."
            raise Failed("unknown_tokenizer", message, "Leave logprobs and response_format out.") from error

    def text_prompt(self, text: str) -> list[int]:
        """Return the tokens of a text that is continued as it stands, after BOS if the model has one."""
        return self._text_encoder.prompt_ids(text, is_rendered=False)

    def chat_prompt(self, chat: Conversation) -> list[int]:
        """Return the tokens that ask for a chat's next reply. Without a system prompt, it gets the adapter's."""
        if self._system and "system" not in features_of(chat):
            chat = one_turn("system", self._system) + chat
        # A template that has no place for earlier reasoning may leave it out, so it is not rewritten to show it.
        features = frozenset(features_of(chat) - {"reasoning"})
        template = self._template(features, chat.arguments.thinking, date.today())
        _require_known_arguments(chat, template)
        try:
            return template.prompt_ids(chat)
        except InvalidRow as problem:
            raise BadParameter("messages", f"Cannot write the prompt: {problem}.", "Change the messages.") from None

    def _make_template(self, features: frozenset[str], thinking: bool | None, today: date) -> ChatTemplate:
        """Return the template for such chats. `today` only keys the cache, since some templates write the date."""
        return ChatTemplate(self.tokenizer, features, self._warn, thinking)


def _require_known_arguments(chat: Conversation, template: ChatTemplate) -> None:
    """Refuse an argument that the template would ignore. One without a thinking mode may be asked not to think."""
    why = "by this model's chat template"
    if chat.arguments.thinking and not template.heeds_thinking:
        raise unsupported("chat_template_kwargs.enable_thinking", why)
    for name in chat.arguments.values:
        if name in RESERVED_ARGUMENTS or name not in template.variables:
            raise unsupported(name if name == "reasoning_effort" else f"chat_template_kwargs.{name}", why)
