"""Splits a generated reply into its reasoning, its text and its tool calls.

The chat template says how each is written, so their markup is learned by rendering probes with it.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from lora_ops.chat.call_syntax import (
    Call,
    CallSyntax,
    extract_calls,
    learn_call_syntax,
    markup_pattern,
    schemas_by_name,
)
from lora_ops.chat.renderer import REASONED_REPLY, REPLY, TOOLS, USER, Tools, probe_calls
from lora_ops.chat.replies import TAG, RenderedTurn, ReplyRenderer
from lora_ops.chat.reply_stream import ReplyStream, StreamedMarkup
from lora_ops.chat.template import ChatTemplate
from lora_ops.data.messages import Conversation, Message, split_reasoning
from lora_ops.data.records import InvalidRow

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PROMPT_END_TOKENS = 8
"""This many tokens at the end of a prompt are enough to show whether it opens a reasoning block."""


class ParsedReply(NamedTuple):
    """This is a reply without the template's markup."""

    text: str
    calls: Sequence[Call] = ()
    reasoning: str = ""
    has_broken_call: bool = False
    """This is True if the text holds something that begins like a tool call and cannot be read as one."""

    @classmethod
    def from_message(cls, message: Message) -> "ParsedReply":
        reasoning, answer = split_reasoning(message)
        calls = [Call(**call["function"]) for call in answer.get("tool_calls", ())]
        return cls(answer["content"], calls, reasoning)


class ReplyParser:
    """Parses the replies of one model, by the markup of its tokenizer's chat template."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer, ("reasoning", "tool_calls"), lambda warning: None, thinking=True)
        self._reply_renderer = ReplyRenderer(self._template, tokenizer, lambda warning: None)

    def parse(self, prompt: list[int], tokens: list[int], tools: Tools) -> ParsedReply:
        """Parse the tokens that were generated after `prompt`, given without their stop token.

        Calls are looked for unless `tools` is None.
        """
        decoded = self._tokenizer.decode(tokens)
        reasoning, text = self._split_reasoning(self._end_of(prompt), decoded)

        calls: list[Call] = []
        if tools is not None and self._call_syntax:
            text, calls, has_broken_call = extract_calls(text, self._call_syntax, tools)
            if has_broken_call:
                return ParsedReply(text, [], reasoning, has_broken_call=True)

        is_only_text = text == decoded and not any(markup in decoded for markup in self._reply_markup)
        if is_only_text:
            return ParsedReply(self._tokenizer.decode(tokens, skip_special_tokens=True))
        text = self._without_markup(text)
        return ParsedReply(text.strip() if calls else text, calls, reasoning)

    def stream(self, prompt: list[int], tools: Tools) -> ReplyStream:
        """Return a stream that takes the tokens after `prompt` one by one, and gives the start of `parse`'s text."""
        opening, closing = self.reasoning_tags
        held_back = [opening, *self._reply_markup]
        call_opening = None
        if tools is not None and (syntax := self._call_syntax):
            call_opening = markup_pattern(syntax.opening)
            # Some templates name the tool within the opening too.
            held_back += [
                syntax.opening.strip().replace("probe_call_1", name) for name in schemas_by_name(tools) or [""]
            ]
        markup = StreamedMarkup(opening, closing, call_opening, held_back, self._without_markup)
        return ReplyStream(self._tokenizer, markup, is_reasoning=self.opens_reasoning(prompt))

    def opens_reasoning(self, prompt: list[int]) -> bool:
        """Return whether a prompt ends within a reasoning block, which the reply then has to close."""
        opening, _ = self.reasoning_tags
        return self._end_of(prompt).rstrip().endswith(opening)

    def reference(self, message: Message, tools: Tools) -> ParsedReply:
        """Parse a reply in the data. Some data has its calls in the text, written as the template would write them."""
        reply = ParsedReply.from_message(message)
        syntax = self._call_syntax
        if reply.calls or not syntax:
            return reply
        if not tools and not syntax.tag:  # Nothing would tell a call from ordinary JSON.
            return reply
        extracted = extract_calls(reply.text, syntax, tools or [])
        if not extracted.calls:
            return reply
        return reply._replace(text=extracted.text.strip(), calls=extracted.calls)

    @property
    def reads_calls(self) -> bool:
        """Return whether the template writes tool calls in a syntax that can be parsed."""
        return self._call_syntax is not None

    @property
    def stop_token(self) -> str:
        """Return the token that ends a plain reply."""
        return self._render_probe(REPLY).stop

    @property
    def stop_ids(self) -> list[int]:
        """Return a list with the id of `stop_token`, which a base model's generation config may not name.

        The list is empty if the tokenizer has no single token for it.
        """
        ids = self._tokenizer.encode(self.stop_token, add_special_tokens=False)
        return list(ids) if len(ids) == 1 else []

    def _split_reasoning(self, prompt: str, reply: str) -> tuple[str, str]:
        """Return a reply's reasoning and the rest of it. Either the prompt or the reply may open the reasoning."""
        opening, closing = self.reasoning_tags
        if not prompt.rstrip().endswith(opening) and not reply.lstrip().startswith(opening):
            return "", reply
        reasoning, _, rest = reply.lstrip().removeprefix(opening).partition(closing)
        return reasoning.strip(), rest.lstrip()

    def _end_of(self, prompt: list[int]) -> str:
        # A negative id is an image's, and has no text.
        text_ids = [token_id for token_id in prompt[-_PROMPT_END_TOKENS:] if token_id >= 0]
        return str(self._tokenizer.decode(text_ids))

    def _without_markup(self, text: str) -> str:
        for markup in self._reply_markup:
            text = text.replace(markup, "")
        return self._reply_renderer.special_token_pattern.sub("", text)

    @cached_property
    def reasoning_tags(self) -> tuple[str, str]:
        """Return the markup that opens the reasoning and the tag that closes it."""
        turn = self._render_probe(REASONED_REPLY)
        before, _, after = turn.reply.partition("probe_thought")
        opening = before.strip()
        if not opening:
            last_tag_of_prompt = re.search(rf"{TAG}(?=\s*\Z)", turn.prompt)
            opening = last_tag_of_prompt[0] if last_tag_of_prompt else ""
        closing = re.search(TAG, after)
        if opening and closing:
            return opening, closing[0]
        return "<think>", "</think>"

    @cached_property
    def _reply_markup(self) -> list[str]:
        """Return the markup that the template writes around a reply's text, such as <|channel|>final, longest first."""
        markup = set()
        for probe in (REPLY, REASONED_REPLY):
            answer = self._render_answer(probe)
            markup.update(re.findall(rf"{TAG}\w*", answer.replace(REPLY["content"], " ")))
            before_text = answer.partition(REPLY["content"])[0]
            if re.search(TAG, before_text):
                markup.add(before_text)
        return sorted(markup, key=len, reverse=True)

    @cached_property
    def _call_syntax(self) -> CallSyntax | None:
        one_call = self._render_answer(probe_calls(1))
        two_calls = self._render_answer(probe_calls(2))
        return learn_call_syntax(one_call, two_calls, self._reply_markup)

    def _render_answer(self, reply: Message) -> str:
        """Return a reply as the template writes it, without its reasoning and its stop token."""
        turn = self._render_probe(reply)
        _, answer = self._split_reasoning(turn.prompt, turn.reply.removesuffix(turn.stop))
        return answer

    def _render_probe(self, reply: Message) -> RenderedTurn:
        """Render a chat of one question and this reply. The turn's texts are empty if the template refuses it."""
        chat = Conversation([USER, reply], [False, True], TOOLS if "tool_calls" in reply else None)
        try:
            _, turn = next(self._reply_renderer.learned_turns(self._template.fit(chat)))
        except InvalidRow:
            return RenderedTurn("", "", "", "")
        return turn
