"""The one interface of everything that writes a reply."""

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
"""Called for each token with the text that it settles, which may be none. Raises to stop the reply."""


def _encodable(text: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise ValueError("It is not valid UTF-8")
    return text


Prose = Annotated[str, Field(min_length=1, max_length=MAX_CHARACTERS), AfterValidator(_encodable)]


class Sampling(Request):
    max_tokens: Annotated[int, Field(ge=1, le=100_000)] = 256
    """The most tokens in a reply."""
    temperature: Annotated[float, Field(ge=0, le=5)] = 0.0
    """0 always takes the likeliest token; higher is more random."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Draw only from the likeliest tokens that together have this probability."""
    stop: Annotated[list[Annotated[Prose, Field(max_length=200)]], OneOrMany, Field(max_length=16)] = []
    """End the reply before this text; may be repeated."""
    seed: Annotated[int, Field(ge=0, lt=2**53)] | None = None
    """Makes a random reply repeatable."""


class ToolCall(Result):
    id: str
    """The call's id."""
    name: str
    """The function."""
    arguments: dict[str, Any]
    """Its arguments."""


class Reply(Result):
    text: str
    """The reply, without its reasoning and its tool calls."""
    tool_calls: list[ToolCall] = []
    """The calls that the model makes. The next turn gives their results."""
    reasoning: str | None = None
    """What the model thought first."""
    refusal: str | None = None
    """An endpoint's refusal, which is then also the text."""
    finish_reason: FinishReason
    """stop: the model or a stop string ended it. length: max_tokens or the context did. tool_calls: it waits for
    their results. content_filter: an endpoint cut it."""
    prompt_tokens: int | None
    """The tokens that the model was given, earlier turns included; null if an endpoint does not say."""
    cached_tokens: int | None
    """Those of them that were not computed again."""
    completion_tokens: int | None
    """The tokens of the reply."""
    dropped_turns: list[int]
    """The earliest turns, which the context had no room for. They stay in the conversation."""
    first_token_seconds: float
    """From when the model was ready to its first token."""
    seconds: float
    """From then to its last."""
    device: str
    """The device and the type, or the endpoint's address."""


class Question(BaseModel):
    conversation_id: str
    system: str | None
    turns: list[list[dict[str, Any]]]
    """The messages of each turn. The last has no reply yet."""
    dropped: int = 0
    """The turns that the reply before was written without."""
    tools: list[Any] | None = None
    thinking: bool | None = None
    sampling: Sampling
    with_adapter: bool = True

    def messages(self, dropped: int) -> list[dict[str, Any]]:
        """The conversation without its first `dropped` turns."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        return system + [message for turn in self.turns[dropped:] for message in turn]

    def ways_to_drop(self) -> Iterator[int]:
        """Ever more turns to leave out. Half of the rest go at once, so that the next turns can reuse the KV cache."""
        starts = [index for index, turn in enumerate(self.turns) if turn[0]["role"] == "user" and index >= self.dropped]
        yield starts[0]
        while len(starts) > 1:
            starts = starts[len(starts) // 2 :]
            yield starts[0]

    def call_id(self, number: int) -> str:
        """Nine letters and digits, as Mistral's templates require."""
        return f"c{len(self.turns):05}n{number:02}"


class LocalModel(BaseModel, frozen=True):
    name: str
    adapter: str | None
    trust_remote_code: bool
    device: str
    dtype: DType
    quantize: Quantization


class Backend(Protocol):
    def reply(self, question: Question, on_text: OnText, progress: Progress) -> Reply: ...


class ReplyText:
    """A growing reply. It is cut at the first stop string, and what might still become one is held back."""

    def __init__(self, stops: Sequence[str], on_text: OnText) -> None:
        self.text = ""
        self.stopped = False
        self._stops = stops
        self._on_text = on_text
        self._given = 0
        self._started = time.perf_counter()
        self._first_token: float | None = None

    def grow_to(self, text: str) -> None:
        self._first_token = self._first_token or time.perf_counter()
        ends = [place for stop in self._stops if (place := text.find(stop)) >= 0]
        self.text, self.stopped = text[: min(ends, default=None)], bool(ends)
        settled = self.text.rstrip("\ufffd")  # a character's bytes may span tokens
        starts = (size for stop in self._stops for size in range(len(stop)) if settled.endswith(stop[:size]))
        self._give(len(settled) - max(starts, default=0))

    def finish(self) -> dict[str, float]:
        """Hand over what was held back, and return the reply's times."""
        self._give(len(self.text))
        now = time.perf_counter()
        first = self._first_token or now
        return {"first_token_seconds": round(first - self._started, 4), "seconds": round(now - first, 4)}

    def _give(self, end: int) -> None:
        piece, self._given = self.text[self._given : end], max(self._given, end)
        self._on_text(piece)
