"""Generates a model's replies to a set of prompts, either greedily or several at random."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from lora_ops.chat.parsing import ParsedReply, ReplyParser
from lora_ops.chat.prompts import Prompt
from lora_ops.inference.generation_config import stop_token_ids
from lora_ops.inference.sampling import Sampling
from lora_ops.loading.pretrained import Pretrained
from lora_ops.model.interface import Model
from mlkit_core.progress import Progress


class Answer(NamedTuple):
    """Holds the reply to one prompt."""

    reply: ParsedReply
    is_cut: bool
    """This is true if the reply reached the token limit."""
    token_ids: list[int] | None
    """An endpoint's answer has None."""
    text: str
    """This is all of the reply but its special tokens, with any reasoning."""
    withheld_because: Literal["content_filter", "refusal", "too_long"] | None = None
    """An endpoint may not give the reply that was asked for."""

    @property
    def finish_reason(self) -> str:
        return self.withheld_because or ("length" if self.is_cut else "stop")

    @property
    def is_fit_to_train_on(self) -> bool:
        return self.finish_reason == "stop" and not self.reply.has_broken_call


@dataclass(frozen=True, kw_only=True)
class Drawing:
    """Says how many replies each prompt gets, and how they are drawn. Each field is the flag of the same name."""

    samples: int = 1
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class GenerationEvaluator:
    """Puts the same prompts to any number of models. The template and the stop tokens are those of `pretrained`."""

    prompts: Sequence[Prompt]
    max_tokens: int
    pretrained: Pretrained
    progress: Progress
    drawing: Drawing = Drawing()

    @property
    def reply_count(self) -> int:
        return len(self.prompts) * self.drawing.samples

    def answers(self, model: Model, done: Collection[int] = ()) -> Iterator[tuple[int, Answer]]:
        """Yield each answer that is not `done` as it is finished, with its index: prompt · samples + sample."""
        if any(prompt.tools is not None for prompt in self.prompts) and not self._parser.reads_calls:
            self.progress.warn("mlkit cannot read this chat template's tool calls, so they stay in the text.")
        drawing = self.drawing
        stop_ids = reply_stop_ids(model, self.pretrained, has_chats=any(each.row.chats for each in self.prompts))
        sampling = Sampling(
            max_tokens=self.max_tokens, stop_ids=stop_ids, temperature=drawing.temperature, top_p=drawing.top_p
        )
        indices = [index for index in range(self.reply_count) if index not in done]
        # A reply's random numbers follow from its place, so they are the same after an interruption.
        places = (divmod(index, drawing.samples) for index in indices)
        requests = (
            (self.prompts[prompt_index].token_ids, replace(sampling, seed=[drawing.seed, prompt_index, sample]))
            for prompt_index, sample in places
        )
        for position, completion in model.generate(requests, self.progress.check_stop):
            prompt = self.prompts[indices[position] // drawing.samples]
            is_cut = completion.finish_reason == "length"
            without_stop_token = completion.token_ids if is_cut else completion.token_ids[:-1]
            reply = self._parser.parse(prompt.token_ids, without_stop_token, prompt.tools)
            text = str(self.pretrained.tokenizer.decode(without_stop_token, skip_special_tokens=True))
            yield indices[position], Answer(reply, is_cut, completion.token_ids, text)

    def all_answers(self, model: Model, shows_progress: bool = True) -> list[Answer]:
        """Return the answers in the order of the prompts."""
        found: dict[int, Answer] = {}
        for index, answer in self.answers(model):
            found[index] = answer
            if shows_progress:
                self.progress.advance(len(found), self.reply_count, unit="reply")
        return [found[index] for index in range(len(found))]

    @cached_property
    def _parser(self) -> ReplyParser:
        return ReplyParser(self.pretrained.tokenizer)


def reply_stop_ids(model: Model, pretrained: Pretrained, has_chats: bool) -> list[int]:
    """Return the tokens that end a reply: the generation config's, and for chats the chat template's."""
    config = pretrained.generation_config(model.replica.engine.model.generation_config)
    stop_ids = stop_token_ids(config, pretrained.tokenizer)
    if has_chats:
        stop_ids += ReplyParser(pretrained.tokenizer).stop_ids
    return stop_ids
