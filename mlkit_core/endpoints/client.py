"""Posts chat requests to one registered endpoint, and turns its failures into mlkit's errors."""

import json
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import requests
from sseclient import SSEClient

from mlkit_core.endpoints.request_body import ChatRequest
from mlkit_core.endpoints.streamed_reply import StreamedReply
from mlkit_core.errors import BadInput, Failed, Misconfigured, MlkitError, NotFound, Unavailable
from mlkit_core.http import Bearer
from mlkit_core.spelling import flag
from mlkit_core.store.registry import Registered
from mlkit_core.text import shortened

CONNECT_SECONDS = 5
SILENCE_SECONDS = 300
"""An endpoint that sends nothing for this long counts as unreachable."""

_CONTEXT_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|maximum (model )?length|too (long|many tokens)", re.IGNORECASE
)
"""This matches the ways in which servers say that a prompt is too long."""
_FAILED_FINISH_REASONS = ("error", "abort", "insufficient_system_resource")


class EndpointClient:
    """Asks one endpoint. Several threads may use it at once."""

    def __init__(self, endpoint: Registered) -> None:
        self.endpoint = endpoint
        self.busy_until = 0.0
        """The endpoint has asked, with Retry-After, to be left alone until this time of the monotonic clock."""
        self._refused: frozenset[str] = frozenset()
        """The endpoint has answered only once these fields were left out."""
        self._key = os.environ.get(endpoint.api_key_env or "", "").strip()
        is_printable_ascii = re.fullmatch(r"[!-~]+", self._key)
        if endpoint.api_key_env and not is_printable_ascii:
            message = f"{endpoint.api_key_env} should hold the key for {endpoint.name}, but it is unset or not a key."
            raise Misconfigured("missing_key", message, "Set it, and try again.")

    def ask(self, request: ChatRequest, is_enough: Callable[[StreamedReply], bool]) -> StreamedReply:
        """Return the reply. `is_enough` sees it after each event, and may end it there or raise."""
        reply = StreamedReply(may_reason=request.thinking is not False)
        try:
            for event in self._events(request, self._refused):
                reply.add(event)
                if is_enough(reply):
                    reply.finish_reason = "stop"
                    break
        except (ValueError, TypeError, AttributeError):
            message = f"{self.endpoint.url} does not answer as an OpenAI-compatible API does."
            raise Misconfigured("bad_endpoint", message, "Check the registered URL; it usually ends in /v1.") from None
        if reply.finish_reason is None or reply.finish_reason in _FAILED_FINISH_REASONS:
            raise Unavailable("endpoint_failed", f"{self.endpoint.name} broke off its reply.", "Try again.")
        return reply

    def warnings_about(self, request: ChatRequest, reply: StreamedReply) -> Iterator[str]:
        """Yield a warning for each way in which a reply is not what was asked for."""
        name = self.endpoint.name
        if "temperature" in self._refused and request.temperature == 0:
            yield f"{name} refuses a temperature of 0, so it replies at its own default, which is random."
        if "seed" in self._refused and request.seed is not None:
            yield f"{name} refuses a seed, so its replies cannot be repeated."
        if request.thinking is False and reply.has_reasoned:
            yield f"{name} reasons in spite of {flag('--thinking', 'off')}."
        if request.thinking is None and reply.lacks_opening_tag:
            yield (
                f"{name} wrote </think> without <think>, so all before it was taken for reasoning. "
                f"{flag('--thinking', 'on')} expects that, and {flag('--thinking', 'off')} keeps it as text."
            )
        if request.thinking and not reply.has_reasoned and reply.finish_reason == "length":
            yield f"A reply of {name} was cut before any </think>, so its text may be only reasoning."
        elif request.thinking and not reply.has_reasoned:
            yield f"{name} shows no reasoning, so {flag('--thinking', 'on')} may have no effect there."
        if reply.refusal:
            yield f"{name} refused to answer."
        elif reply.finish_reason == "content_filter":
            yield f"{name} filtered the reply."

    def _events(self, request: ChatRequest, refused: frozenset[str]) -> Iterator[Any]:
        """Post the request without the refused fields, and yield the JSON events of the response."""
        try:
            with requests.post(
                f"{self.endpoint.url}/chat/completions",
                json=request.body(self.endpoint.model, refused),
                auth=Bearer(self._key),
                stream=True,
                timeout=(CONNECT_SECONDS, SILENCE_SECONDS),
                allow_redirects=False,
            ) as response:
                if response.status_code == 200:
                    self._refused |= refused
                    yield from self._parse_events(response)
                    return
                error = self._error_for(response.status_code, response.text, f"answered {response.status_code}")
                if error.code == "endpoint_refused" and (name := request.refused_field(response.text, refused)):
                    yield from self._events(request, refused | {name})
                    return
                if (seconds := response.headers.get("Retry-After", "")).isdecimal():
                    self.busy_until = time.monotonic() + int(seconds)
                raise error
        except requests.RequestException as problem:
            message = f"{self.endpoint.url} does not answer ({type(problem).__name__})."
            raise Unavailable("endpoint_unreachable", message, "Check that the server runs, and try again.") from None

    def _parse_events(self, response: requests.Response) -> Iterator[Any]:
        for payload in _payloads(response):
            if payload.strip() == "[DONE]":
                return
            event = json.loads(payload)
            if error := event.get("error"):
                raise self._error_for(_status_of(error, payload), payload, "failed in the middle of its reply")
            yield event

    def _error_for(self, status: int, body: str, what_happened: str) -> MlkitError:
        """Return the error for an HTTP status. The response's `body` is quoted without the key, which it may echo."""
        name = self.endpoint.name
        without_key = body.replace(self._key, "***") if self._key else body
        quoted = shortened(" ".join(without_key.split()), 300)
        message = f"{name} {what_happened}: {quoted}"
        if status in (401, 403):
            hint = f"Check the registered {flag('--api-key-env')}."
            return Misconfigured("bad_credentials", f"{name} refuses the key.", hint)
        if status == 402 or "insufficient_quota" in body:
            return Misconfigured("quota_used_up", message, "Add credit to the account, or raise its quota.")
        if status == 404 or 300 <= status < 400:
            hint = "Check the registered model and URL. The URL usually ends in /v1."
            return NotFound("model_not_found", message, hint)
        if status in (400, 413, 422) and _CONTEXT_OVERFLOW.search(body):
            return BadInput("prompt_too_long", message, f"Shorten the prompt, or lower {flag('--max-tokens')}.")
        if status in (408, 429) or status >= 500:
            return Unavailable("endpoint_failed", message, "Try again.")
        return Failed("endpoint_refused", message, "Check the settings against what the endpoint supports.")


def _payloads(response: requests.Response) -> Iterator[str]:
    """Yield the data of each server-sent event, or the whole body if the endpoint does not stream."""
    if "event-stream" in response.headers.get("Content-Type", ""):
        for event in SSEClient(response.iter_content(chunk_size=None)).events():
            yield event.data
    else:
        yield response.content.decode()


def _status_of(error: Any, payload: str) -> int:
    """Return the HTTP status that an error inside a stream stands for."""
    if isinstance(error, dict) and isinstance(error.get("code"), int):
        return int(error["code"])
    is_requests_fault = _CONTEXT_OVERFLOW.search(payload) or "invalid_request_error" in payload
    return 400 if is_requests_fault else 500
