"""Defines what every back end has in common: it takes a `Question`, streams text, and returns a `Reply`."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal, Protocol

from pydantic import AfterValidator, BaseModel, Field

from lora_ops.choices import DType, Quantization
from mlkit_core.operation import OneOrMany, Request, Result
from mlkit_core.progress import Progress

MAX_CHARACTERS = 1_000_000

FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]
BROKEN_CALL = "A tool call could not be read, so it was left in the text."
OnText = Callable[[str], None]
"""This is called for each token with the newly final text, which may be empty. It raises to stop the reply."""


def _require_utf8(text: str) -> str:
    """Refuse lone surrogates, which is how Python holds the bytes of an argument that is not valid UTF-8."""
    if re.search("[\ud800-\udfff]", text):
        raise ValueError("It is not valid UTF-8")
    return text


Prose = Annotated[str, Field(min_length=1, max_length=MAX_CHARACTERS), AfterValidator(_require_utf8)]
"""This is the type of the text that a user gives to a model."""


class SamplingOptions(Request):
    """The options that say how a reply's tokens are chosen, and when it ends."""

    max_tokens: Annotated[int, Field(ge=1, le=100_000)] = 256
    """The most tokens in a reply."""
    temperature: Annotated[float, Field(ge=0, le=5)] = 0.0
    """0 always takes the likeliest token; higher is more random."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Draw only from the likeliest tokens that together have this probability."""
    stop: Annotated[list[Annotated[Prose, Field(max_length=200)]], OneOrMany, Field(max_length=16)] = []
    """End the reply before this text."""
    seed: Annotated[int, Field(ge=0, lt=2**53)] | None = None
    """Makes a random reply repeatable."""


class ToolCall(Result):
    """A model's call of a function."""

    id: str
    """The call's id."""
    name: str
    """The function's name."""
    arguments: dict[str, Any]
    """The function's arguments."""


class Reply(Result):
    """A model's reply, with its token counts and its times."""

    text: str
    """The reply, without its reasoning and its tool calls."""
    tool_calls: list[ToolCall] = []
    """The calls that the model makes. The next turn gives their results."""
    reasoning: str | None = None
    """The model's reasoning before its reply."""
    refusal: str | None = None
    """An endpoint's refusal, which is then also the text."""
    finish_reason: FinishReason
    """Why the reply ended. stop: the model or a stop string ended it. length: it reached {--max-tokens} or filled the
    context. tool_calls: the model waits for their results. content_filter: an endpoint cut it."""
    prompt_tokens: int | None
    """The tokens that the model was given, earlier turns included; null if an endpoint does not say."""
    cached_tokens: int | None
    """The prompt tokens that came from the KV cache."""
    completion_tokens: int | None
    """The tokens of the reply."""
    dropped_turns: list[int]
    """The earliest turns, which the context had no room for. They stay in the conversation."""
    first_token_seconds: float
    """The time from when the model was ready to its first token."""
    seconds: float
    """The time from the first token to the last."""
    device: str
    """The device and the dtype, or the endpoint's address."""


class Question(BaseModel):
    """A conversation that awaits its next reply, with all that a back end needs to generate it."""

    system: str | None
    turns: list[list[dict[str, Any]]]
    """These are the messages of each turn. The last turn has no reply yet."""
    dropped: int = 0
    """This many of the earliest turns were left out of the prompt for the previous reply."""
    tools: list[Any] | None = None
    thinking: bool | None = None
    """This turns the chat template's thinking mode on or off. None leaves it at the template's default."""
    sampling: SamplingOptions
    with_adapter: bool = True

    def messages(self, dropped: int) -> list[dict[str, Any]]:
        """Return the system prompt and the messages of all but the first `dropped` turns."""
        messages = [{"role": "system", "content": self.system}] if self.system else []
        for turn in self.turns[dropped:]:
            messages.extend(turn)
        return messages

    def drop_counts(self) -> Iterator[int]:
        """Yield growing numbers of turns to leave out, for a back end to try until the prompt fits its context.

        Each try drops half of the remaining turns. That leaves room for the next few turns, whose prompts then keep
        the same start and reuse the KV cache. What remains always begins with a user's message, not a tool's result.
        """
        user_turns = [index for index in range(self.dropped, len(self.turns)) if self.turns[index][0]["role"] == "user"]
        yield user_turns[0]
        while len(user_turns) > 1:
            user_turns = user_turns[len(user_turns) // 2 :]
            yield user_turns[0]

    def call_id(self, number: int) -> str:
        """Return an id for a tool call of this turn. It has nine letters and digits, as Mistral's templates require."""
        return f"c{len(self.turns):05}n{number:02}"


class LocalModelConfig(BaseModel, frozen=True):
    """A model and an adapter on this machine, and the options to load them with."""

    name: str
    adapter: str | None
    trust_remote_code: bool
    device: str
    dtype: DType
    quantize: Quantization
    image_size: int | None = None


class Backend(Protocol):
    """Something that can generate a conversation's next reply."""

    def reply(self, question: Question, on_text: OnText, progress: Progress) -> Reply:
        """Generate the reply to `question`, and pass its text to `on_text` as it grows."""


class ReplyText:
    """Streams the text of a growing reply, and cuts it at the first stop string.

    Text that may still turn out to be the start of a stop string is held back, so nothing streamed is ever retracted.
    """

    def __init__(self, stops: Sequence[str], on_text: OnText) -> None:
        self.stopped = False
        self._stops = stops
        self._on_text = on_text
        self._streamed: list[str] = []
        self._streamed_length = 0
        self._held_back = ""
        self._start_time = time.perf_counter()
        self._first_token_time: float | None = None

    @property
    def text(self) -> str:
        return "".join(self._streamed) + self._held_back

    def add(self, piece: str) -> None:
        """Take the next piece of the text, which may be empty, and stream what has become final."""
        if self._first_token_time is None:
            self._first_token_time = time.perf_counter()
        if self.stopped:
            return
        text = self._held_back + piece
        stop_positions = [text.index(stop) for stop in self._stops if stop in text]
        self.stopped = bool(stop_positions)
        self._held_back = text[: min(stop_positions)] if self.stopped else text
        self._stream(len(self._held_back) - self._partial_stop_length(self._held_back))

    def grow_to(self, text: str) -> None:
        """Take the whole text so far, in place of the pieces that have been added."""
        self._streamed = [text[: self._streamed_length]]
        self._held_back = ""
        self.stopped = False
        self.add(text[self._streamed_length :])

    def start_again(self) -> None:
        """Forget the text so far, which has turned out to be no part of the reply. The stream gets a blank line."""
        self._streamed = []
        self._streamed_length = 0
        self._held_back = ""
        self._on_text("\n\n")

    def finish(self) -> dict[str, float]:
        """Stream what was held back, and return the fields of `Reply` that hold its times."""
        self._stream(len(self._held_back))
        now = time.perf_counter()
        first_token_time = self._first_token_time or now
        return {
            "first_token_seconds": round(first_token_time - self._start_time, 4),
            "seconds": round(now - first_token_time, 4),
        }

    def _partial_stop_length(self, text: str) -> int:
        """Return the length of the longest end of `text` that is the start of a stop string."""
        longest = 0
        for stop in self._stops:
            for length in range(longest + 1, len(stop)):
                if text.endswith(stop[:length]):
                    longest = length
        return longest

    def _stream(self, length: int) -> None:
        """Stream this many of the characters that are held back."""
        piece = self._held_back[:length]
        self._held_back = self._held_back[length:]
        self._streamed.append(piece)
        self._streamed_length += len(piece)
        self._on_text(piece)
