"""Answers /v1/completions, which continues a text as it stands, and with `echo` also scores that text."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from lora_ops.chat.reply_stream import IncrementalDecoder
from lora_ops.inference.generator import Token
from lora_ops.inference.sampling import Sampling
from lora_ops.inference.token_scores import TokenScore
from session_ops.endpoint.batch import Job
from session_ops.endpoint.choice import LOWEST_LOG_PROB, Document, GrowingChoice, jobs_for, require_room_for_reply
from session_ops.endpoint.errors import BadParameter
from session_ops.endpoint.parameters import CompletionParameters
from session_ops.endpoint.served_model import ServedModel


class _Position(NamedTuple):
    """Holds one token of a choice's log-probabilities."""

    token_id: int
    score: TokenScore | None
    """This is None for the prompt's first token, which nothing predicts."""
    offset: int
    """The token begins at this character of the choice's text."""


def given_prompts(parameters: CompletionParameters) -> list[Any]:
    """Return the request's prompts as a list, even if it gives only one text or one list of token ids."""
    prompt = parameters.prompt
    is_single = isinstance(prompt, str) or isinstance(prompt[0], int)
    return [prompt] if is_single else list(prompt)


def completion_choices(parameters: CompletionParameters, model: ServedModel) -> list[GrowingChoice]:
    """Check a request, and return its choices, which have no tokens yet. Those of one prompt are adjacent."""
    if not (parameters.max_tokens or parameters.echo):
        raise BadParameter(
            "max_tokens", "With a max_tokens of 0, there is nothing to return.", "Raise it, or set echo."
        )
    sampling = Sampling(
        # The generator always gives a token, which is dropped if only the prompt is wanted.
        max_tokens=max(1, parameters.max_tokens),
        stop_ids=model.text_stop_ids,
        top_log_probs=parameters.logprobs,
        scores_prompt=parameters.echo and parameters.logprobs is not None,
    )
    choices: list[GrowingChoice] = []
    for given in given_prompts(parameters):
        prompt = _token_ids(given, model)
        require_room_for_reply(prompt, model, "prompt")
        for job in jobs_for(parameters, model, prompt, sampling):
            choices.append(_TextChoice(len(choices), job, model, parameters, given if isinstance(given, str) else None))
    return choices


def _token_ids(given: Any, model: ServedModel) -> list[int]:
    token_ids = model.text_prompt(given) if isinstance(given, str) else given
    size = model.vocabulary_size
    if not isinstance(token_ids, list) or not all(type(each) is int and 0 <= each < size for each in token_ids):
        message = f"A prompt is neither a text nor a list of token ids from 0 to {size - 1:,}."
        raise BadParameter("prompt", message, "Tokenize it with this model's tokenizer, or send it as text.")
    if not token_ids:
        raise BadParameter("prompt", "A prompt is empty.", "Give a text for the model to continue.")
    return token_ids


class _TextChoice(GrowingChoice):
    """Streams the text that continues a prompt. Its special tokens are scored, but are not part of the text."""

    def __init__(
        self, index: int, job: Job, model: ServedModel, parameters: CompletionParameters, prompt_text: str | None
    ) -> None:
        super().__init__(index, job, model, parameters.stop)
        self._parameters = parameters
        self._prompt_text = prompt_text
        self._decoder = IncrementalDecoder(model.tokenizer, after=job.prompt)
        self._special_ids = set(model.special_ids.values())
        self._echo = ""
        self._text_length = 0
        self._positions: list[_Position] = []

    def whole(self) -> Document:
        return self._document(self._echo + self._text.text, self._positions)

    def _piece_for(self, token: Token) -> Document | None:
        positions_sent = len(self._positions)
        if self._parameters.echo and len(self.token_ids) == 1:
            self._echo_prompt(token.prompt_scores)
        if self._parameters.max_tokens:
            self._continue_text(token)
        else:
            self.token_ids.clear()
            self.finish_reason = "length"

        text = self._take_text()
        if not (text or self.finish_reason or self._parameters.logprobs is not None):
            return None
        return self._document(text, self._positions[positions_sent:])

    def _echo_prompt(self, scores: Sequence[TokenScore]) -> None:
        prompt = self.job.prompt
        decoder = IncrementalDecoder(self._model.tokenizer)
        pieces = [decoder.add(token_id) for token_id in prompt]
        if self._prompt_text is None:
            self._echo = "".join(pieces) + decoder.finish()
        else:
            self._echo = self._prompt_text
            has_added_bos = prompt[0] in self._special_ids and not self._echo.startswith(pieces[0])
            if has_added_bos:
                pieces[0] = ""
        self._unsent.append(self._echo)
        self._text_length = len(self._echo)
        if self.job.sampling.scores_prompt:
            offsets = accumulate(map(len, pieces[:-1]), initial=0)
            self._positions += map(_Position, prompt, [None, *scores], offsets)

    def _continue_text(self, token: Token) -> None:
        if token.score:
            self._positions.append(_Position(token.token_id, token.score, self._text_length))
        is_hidden = token.finish_reason == "stop" or token.token_id in self._special_ids
        piece = "" if is_hidden else self._decoder.add(token.token_id)
        if token.finish_reason:
            piece += self._decoder.finish()
        self._text_length += len(piece)
        self._text.add(piece)
        self.finish_reason = "stop" if self._text.stopped else token.finish_reason
        if self.finish_reason:
            self._text.finish()

    def _document(self, text: str, positions: Sequence[_Position]) -> Document:
        log_probs = None if self._parameters.logprobs is None else self._log_probs(positions)
        return {"index": self.index, "text": text, "logprobs": log_probs, "finish_reason": self.finish_reason}

    def _log_probs(self, positions: Sequence[_Position]) -> Document:
        scores = [position.score for position in positions]
        return {
            "tokens": [self._spelling(position.token_id) for position in positions],
            "token_logprobs": [max(score.log_prob, LOWEST_LOG_PROB) if score else None for score in scores],
            "top_logprobs": [self._likeliest(score) if score else None for score in scores],
            "text_offset": [position.offset for position in positions],
        }

    def _likeliest(self, score: TokenScore) -> dict[str, float]:
        """Return the likeliest tokens and the actual one by their texts. Of two with one text, the likelier counts."""
        by_text: dict[str, float] = {}
        for token_id, log_prob in (*score.likeliest, (score.token_id, score.log_prob)):
            by_text.setdefault(self._spelling(token_id), max(log_prob, LOWEST_LOG_PROB))
        return by_text

    def _spelling(self, token_id: int) -> str:
        """Return a token's text. One that is only part of a character is spelled as OpenAI does it, by its bytes."""
        content = self._model.vocabulary.decode_bytes([token_id])
        try:
            return content.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)
