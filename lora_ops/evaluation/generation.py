"""Generates a model's greedy replies to a set of prompts, and scores them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lora_ops.chat.parsing import ParsedReply, ReplyParser
from lora_ops.chat.prompts import Prompt
from lora_ops.choices import MetricName
from lora_ops.evaluation.metrics import Score, score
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


@dataclass(frozen=True)
class GenerationEvaluator:
    """Puts the same prompts to any number of models. The template and the stop tokens are those of `pretrained`."""

    prompts: Sequence[Prompt]
    max_tokens: int
    pretrained: Pretrained
    progress: Progress

    def answers(self, model: Model) -> Iterator[tuple[int, Answer]]:
        """Yield each prompt's index and its answer, in the order in which they are finished."""
        if any(prompt.tools is not None for prompt in self.prompts) and not self._parser.reads_calls:
            self.progress.warn("mlkit cannot read this chat template's tool calls, so they stay in the text.")
        has_chats = any(prompt.row.chats for prompt in self.prompts)
        sampling = Sampling(max_tokens=self.max_tokens, stop_ids=reply_stop_ids(model, self.pretrained, has_chats))
        requests = ((prompt.token_ids, sampling) for prompt in self.prompts)
        for index, completion in model.generate(requests, self.progress.check_stop):
            prompt = self.prompts[index]
            is_cut = completion.finish_reason == "length"
            without_stop_token = completion.token_ids if is_cut else completion.token_ids[:-1]
            yield index, Answer(self._parser.parse(prompt.token_ids, without_stop_token, prompt.tools), is_cut)

    def all_answers(self, model: Model, shows_progress: bool = True) -> list[Answer]:
        """Return the answers in the order of the prompts."""
        found: dict[int, Answer] = {}
        for index, answer in self.answers(model):
            found[index] = answer
            if shows_progress:
                self.progress.advance(len(found), len(self.prompts), unit="reply")
        return [found[index] for index in range(len(found))]

    def scores(self, names: Sequence[MetricName], answers: Sequence[Answer]) -> dict[str, Score]:
        """Return each metric's score of the answers, against the prompts' references."""
        replies = [answer.reply for answer in answers]
        references = [prompt.references for prompt in self.prompts]
        return {name: score(name, replies, references) for name in names}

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
