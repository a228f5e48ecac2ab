"""Holds what both kinds of request have in common: they ask for choices, each of which grows a token at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lora_ops.inference.generator import Token
from lora_ops.inference.sampling import Sampling
from session_ops.backends.interface import ReplyText
from session_ops.endpoint.batch import Job
from session_ops.endpoint.constraint import JsonConstraint, matcher_for
from session_ops.endpoint.errors import BadParameter
from session_ops.endpoint.parameters import ChatParameters, Parameters
from session_ops.endpoint.served_model import ServedModel

Document = dict[str, Any]

LOWEST_LOG_PROB = -9999.0
"""JSON has no infinity, so OpenAI gives this for a token that is all but impossible."""


class GrowingChoice(ABC):
    """Turns the tokens of one reply into the pieces of a stream, and at the end into one document."""

    def __init__(self, index: int, job: Job, model: ServedModel, stops: list[str]) -> None:
        self.index = index
        self.job = job
        self.token_ids: list[int] = []
        self.cached_tokens = 0
        self.finish_reason: str | None = None
        self._model = model
        self._unsent: list[str] = []
        self._text = ReplyText(stops, self._unsent.append)

    def add(self, token: Token) -> Document | None:
        """Take the next token, and return the piece that a stream sends for it, if there is anything to send."""
        self.token_ids.append(token.token_id)
        self.cached_tokens = token.cached_tokens
        constraint = self.job.sampling.constraint
        if token.finish_reason and isinstance(constraint, JsonConstraint):
            constraint.require_no_error()
        return self._piece_for(token)

    def opening(self) -> Document | None:
        """Return the piece that a stream sends before the first token, if it has one."""
        return None

    @abstractmethod
    def whole(self) -> Document:
        """Return the finished choice, as a response that is not streamed has it."""

    @abstractmethod
    def _piece_for(self, token: Token) -> Document | None:
        """Read a token that is already in `token_ids`, and set `finish_reason` if it ends the reply."""

    def _take_text(self) -> str:
        """Return the text that has become final since the last call."""
        text = "".join(self._unsent)
        self._unsent.clear()
        return text


def jobs_for(parameters: Parameters, model: ServedModel, prompt: list[int], sampling: Sampling) -> Iterator[Job]:
    """Yield a job for each of the replies to one prompt. `sampling` has what the kind of request decides."""
    sampling = _with_common_parameters(sampling, parameters, model)
    schema = parameters.reply_schema
    matcher = None if schema is None else matcher_for(schema, model.vocabulary)
    for sample in range(parameters.n):
        own = sampling
        if parameters.seed is not None:
            own = replace(own, seed=[parameters.seed % 2**64, sample])
        if matcher:
            constraint = JsonConstraint(matcher, model.vocabulary)
            if isinstance(parameters, ChatParameters):  # Only a chat has a place for reasoning beside its JSON.
                constraint.allow_reasoning(*model.parser.reasoning_tags, is_open=model.parser.opens_reasoning(prompt))
            own = replace(own, constraint=constraint, stop_ids=[*own.stop_ids, *model.chat_stop_ids])
        yield Job(model.name, prompt, own)


def require_room_for_reply(prompt: list[int], model: ServedModel, parameter: str) -> None:
    if len(prompt) >= model.context_length:
        message = (
            f"The prompt has {len(prompt):,} tokens, which leaves no room for a reply within the model's context "
            f"length of {model.context_length:,}."
        )
        raise BadParameter(parameter, message, "Shorten it.", code="context_length_exceeded")


def _with_common_parameters(sampling: Sampling, parameters: Parameters, model: ServedModel) -> Sampling:
    """Add the request's settings. One that it leaves out is the generation config's, or else OpenAI's default."""

    def setting(name: str, default: float) -> Any:
        values = (getattr(parameters, name), getattr(model.generation_config, name))
        return next((value for value in values if value is not None), default)

    # A special token never shows in the text, so it can stop a reply only by its id.
    special_stops = [model.special_ids[stop] for stop in parameters.stop if stop in model.special_ids]
    return replace(
        sampling,
        temperature=setting("temperature", 1.0),
        top_p=setting("top_p", 1.0),
        top_k=max(0, setting("top_k", 0)),
        stop_ids=[*sampling.stop_ids, *special_stops],
    )
