"""A model behind an OpenAI-compatible API, such as vLLM's, Ollama's or llama.cpp's."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

import requests
from sseclient import SSEClient

from mlkit_core.errors import BadInput, Failed, Misconfigured, MlkitError, NotFound, Unavailable
from mlkit_core.progress import Progress
from mlkit_core.store.registry import Registered
from mlkit_core.text import shortened
from session_ops.backends.interface import OnText, Question, Reply, ReplyText

CONNECT_SECONDS, SILENCE_SECONDS = 5, 300
_OVERFLOW = re.compile(r"context[ _](length|size|window)|maximum (model )?length|too (long|many tokens)", re.IGNORECASE)


class OpenAiBackend:
    def __init__(self, registered: Registered) -> None:
        self._registered = registered
        self._key = os.environ.get(registered.api_key_env or "", "").strip()
        if registered.api_key_env and not re.fullmatch(r"[!-~]+", self._key):
            message = f"{registered.api_key_env}, which should hold the key for {registered.name}, is not set to one."
            raise Misconfigured("missing_key", message, "Set it, and try again.")

    def reply(self, question: Question, on_text: OnText, progress: Progress) -> Reply:
        """An endpoint does not say how long its context is, so more and more turns are dropped until it accepts."""
        dropped, turns = 0, len(question.history)
        while True:
            try:
                return self._ask(question, dropped, on_text)
            except BadInput as refusal:
                if refusal.code != "prompt_too_long" or dropped == turns:
                    raise
            dropped = min(turns, dropped + 1 + dropped // 2)

    def _ask(self, question: Question, dropped: int, on_text: OnText) -> Reply:
        sampling = question.sampling
        body = {"model": self._registered.model, "messages": question.messages(dropped), "stream": True}
        # Stop strings are applied here, because endpoints differ in how many they take and whether they heed them.
        body |= sampling.model_dump(exclude={"stop"}, exclude_none=True) | {"stream_options": {"include_usage": True}}
        text, finish_reason = ReplyText(sampling.stop, on_text), None
        usage: dict[str, Any] = {}
        try:
            for event in self._events(body):
                on_text("")  # lets the caller stop a model that is only reasoning
                usage = event.get("usage") or usage
                for choice in event.get("choices") or ():
                    finish_reason = choice.get("finish_reason") or finish_reason
                    if piece := (choice.get("delta") or choice.get("message") or {}).get("content"):
                        text.grow_to(text.text + piece)
                if text.stopped:
                    break
        except (ValueError, TypeError, AttributeError):
            message = f"{self._registered.url} does not answer as an OpenAI-compatible API does."
            raise Misconfigured("bad_endpoint", message, "Check the registered URL; it usually ends in /v1.") from None
        if not (finish_reason or text.stopped):
            raise Unavailable("endpoint_failed", f"{self._registered.name} broke off its reply.", "Try again.")
        return Reply(
            **text.finish(),
            text=text.text,
            finish_reason="length" if finish_reason == "length" and not text.stopped else "stop",
            prompt_tokens=usage.get("prompt_tokens"),
            cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
            completion_tokens=usage.get("completion_tokens"),
            dropped_turns=list(range(1, dropped + 1)),
            device=str(self._registered.url),
        )

    def _events(self, body: dict[str, Any]) -> Iterator[Any]:
        url, headers = f"{self._registered.url}/chat/completions", {"Authorization": f"Bearer {self._key}"}
        try:
            with requests.post(
                url,
                json=body,
                headers=headers if self._key else None,
                stream=True,
                timeout=(CONNECT_SECONDS, SILENCE_SECONDS),
                allow_redirects=False,
            ) as response:
                if response.status_code != 200:
                    raise self._refusal(response.status_code, response.text)
                streams = "event-stream" in response.headers.get("Content-Type", "")
                events = (event.data for event in SSEClient(response.iter_content(chunk_size=None)).events())
                for data in events if streams else [response.content.decode()]:
                    if data.strip() == "[DONE]":
                        return
                    if "error" in (event := json.loads(data)):
                        raise self._refusal(400, data)
                    yield event
        except requests.RequestException as error:
            message = f"{self._registered.url} does not answer ({type(error).__name__})."
            raise Unavailable("endpoint_unreachable", message, "Check that the server runs, and try again.") from None

    def _refusal(self, status: int, answer: str) -> MlkitError:
        name = self._registered.name
        said = shortened(" ".join((answer.replace(self._key, "***") if self._key else answer).split()), 300)
        message = f"{name} answered {status}: {said}"
        if status in (401, 403):
            return Misconfigured("bad_credentials", f"{name} refuses the key.", "Check the registered --api-key-env.")
        if status == 404 or 300 <= status < 400:
            return NotFound(
                "model_not_found", message, "Check the registered URL, which usually ends in /v1, and model."
            )
        if status in (400, 413, 422) and _OVERFLOW.search(answer):
            return BadInput("prompt_too_long", message, "Shorten the prompt, or lower --max-tokens.")
        if status in (408, 429) or status >= 500:
            return Unavailable("endpoint_failed", message, "Try again.")
        return Failed("endpoint_refused", message, "Check the settings against what the endpoint supports.")
