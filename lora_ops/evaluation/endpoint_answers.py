"""Gets the answers to a set of prompts from a registered endpoint, a few at a time and with retries."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from threading import Event, Thread
from typing import NamedTuple

import numpy as np
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    stop_after_attempt,
    stop_when_event_set,
    wait_exponential_jitter,
)

from lora_ops.chat.call_syntax import Call
from lora_ops.chat.parsing import ParsedReply
from lora_ops.chat.prompts import Prompt
from lora_ops.data.message_images import for_an_endpoint
from lora_ops.evaluation.generation import Answer, Drawing
from mlkit_core.endpoints.client import EndpointClient
from mlkit_core.endpoints.request_body import ChatRequest
from mlkit_core.endpoints.streamed_reply import StreamedReply
from mlkit_core.errors import MlkitError, Unavailable, explain
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag

ATTEMPTS = 6
BACKOFF = wait_exponential_jitter(max=30)
"""The waits double from one second, so the attempts span about half a minute."""
LONGEST_WAIT_SECONDS = 120
"""An endpoint's Retry-After is obeyed up to this."""


class _Outcome(NamedTuple):
    """Holds what a worker thread hands back for one request."""

    position: int
    result: Answer | MlkitError | None
    """This is None if the request is still under way, and only has a warning."""
    warnings: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class EndpointAnswers:
    """Does for an endpoint what `GenerationEvaluator` does for a local model."""

    client: EndpointClient
    prompts: Sequence[Prompt]
    max_tokens: int
    drawing: Drawing
    concurrency: int
    skip_invalid: bool
    """If this is set, a prompt that is too long for the endpoint gets an empty answer."""
    progress: Progress

    @property
    def reply_count(self) -> int:
        return len(self.prompts) * self.drawing.samples

    def answers(self, done: Collection[int] = ()) -> Iterator[tuple[int, Answer]]:
        """Yield each answer that is not `done` as it arrives, with its index: prompt · samples + sample.

        After a failure no further row is sent. The answers that are under way are still yielded, as they are paid for.
        """
        unsent = (index for index in range(self.reply_count) if index not in done)
        outcomes: SimpleQueue[_Outcome] = SimpleQueue()
        abandoned = Event()
        under_way = 0
        first_error: MlkitError | None = None
        warned: set[str] = set()
        try:
            while True:
                for index in islice(unsent, 0 if first_error else self.concurrency - under_way):
                    # A daemon thread that waits for a silent endpoint does not keep the process from ending.
                    work = partial(copy_context().run, self._work, index, outcomes, abandoned)
                    Thread(target=work, daemon=True).start()
                    under_way += 1
                if not under_way:
                    break
                index, result, warnings = self._next_outcome(outcomes)
                self.progress.warn_all([warning for warning in warnings if warning not in warned])
                warned.update(warnings)
                if result is None:
                    continue
                under_way -= 1
                if isinstance(result, MlkitError):
                    first_error = first_error or result
                else:
                    yield index, result
        finally:
            abandoned.set()
        if first_error:
            raise first_error

    def _next_outcome(self, outcomes: SimpleQueue[_Outcome]) -> _Outcome:
        while True:
            self.progress.check_stop()
            try:
                return outcomes.get(timeout=0.2)
            except Empty:
                continue

    def _work(self, index: int, outcomes: SimpleQueue[_Outcome], abandoned: Event) -> None:
        """Get one answer. This runs in a thread of its own."""
        name = self.client.endpoint.name
        retrying = Retrying(
            retry=retry_if_exception_type(Unavailable),
            stop=stop_after_attempt(ATTEMPTS) | stop_when_event_set(abandoned),
            wait=self._seconds_to_wait,
            before_sleep=lambda state: outcomes.put(_Outcome(index, None, [f"{name} failed, and is asked again."])),
            reraise=True,
        )
        try:
            request = self._request(index)
            reply = retrying(self.client.ask, request, lambda reply: abandoned.is_set())
            outcomes.put(_Outcome(index, _answer_of(reply), list(self.client.warnings_about(request, reply))))
        except Exception as raised:  # noqa: BLE001 - The main thread raises it.
            outcomes.put(self._failed(index, explain(raised)))

    def _failed(self, index: int, error: MlkitError) -> _Outcome:
        where = self.prompts[index // self.drawing.samples].row.where
        if error.code == "prompt_too_long" and self.skip_invalid:
            warning = f"{where} is too long for {self.client.endpoint.name}, so its reply is empty."
            return _Outcome(index, Answer(ParsedReply(""), False, None, "", withheld_because="too_long"), [warning])
        if error.code in ("prompt_too_long", "endpoint_refused", "endpoint_failed"):
            error.message = f"For {where}, {error.message}"
        if error.code == "prompt_too_long":
            error.hint += f" {flag('--skip-invalid')} goes on without its reply."
        return _Outcome(index, error)

    def _request(self, index: int) -> ChatRequest:
        prompt_index, sample = divmod(index, self.drawing.samples)
        prompt = self.prompts[prompt_index]
        assert prompt.messages is not None
        seed = None
        if self.drawing.temperature:
            # Each sample needs a seed of its own, and some servers take no more than 31 bits.
            seed = int(np.random.default_rng([self.drawing.seed, prompt_index, sample]).integers(2**31))
        return ChatRequest(
            messages=for_an_endpoint(prompt.messages),
            tools=prompt.tools,
            max_tokens=self.max_tokens,
            temperature=self.drawing.temperature,
            top_p=self.drawing.top_p,
            seed=seed,
            thinking=prompt.arguments.thinking,
            template_arguments=prompt.arguments.values,
        )

    def _seconds_to_wait(self, state: RetryCallState) -> float:
        asked_for = self.client.busy_until - time.monotonic()
        return max(BACKOFF(state), min(asked_for, LONGEST_WAIT_SECONDS))


def _answer_of(reply: StreamedReply) -> Answer:
    """Return a finished reply as an answer."""
    reasoning, text = reply.reasoning_and_text()
    calls = reply.calls()
    if calls is None:
        parsed = ParsedReply(text + reply.calls_as_text(), [], reasoning, has_broken_call=True)
    else:
        parsed = ParsedReply(text, [Call(call.name, call.arguments) for call in calls], reasoning)
    whole_text = f"<think>\n{reasoning}\n</think>\n\n{parsed.text}" if reasoning else parsed.text
    answer = Answer(parsed, is_cut=reply.finish_reason == "length", token_ids=None, text=whole_text)
    if reply.refusal:
        return answer._replace(withheld_because="refusal")
    return answer._replace(withheld_because="content_filter") if reply.finish_reason == "content_filter" else answer
