"""A model behind an OpenAI-compatible API, such as vLLM's, Ollama's or llama.cpp's."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import requests
from sseclient import SSEClient

from mlkit_core.errors import BadInput, Failed, Misconfigured, MlkitError, NotFound, Unavailable
from mlkit_core.http import Bearer
from mlkit_core.progress import Progress
from mlkit_core.store.registry import Registered
from mlkit_core.text import shortened
from session_ops.backends.interface import BROKEN_CALL, OnText, Question, Reply, ReplyText, ToolCall

CONNECT_SECONDS, SILENCE_SECONDS = 5, 300
_OVERFLOW = re.compile(r"context[ _](length|size|window)|maximum (model )?length|too (long|many tokens)", re.IGNORECASE)
_FAILURES = ("error", "abort", "insufficient_system_resource")


@dataclass
class _Streamed:
    """What the events have said so far."""

    finish_reason: str | None = None
    content: str = ""
    reasoning: str = ""
    refusal: str = ""
    calls: dict[int, dict[str, str]] = field(default_factory=dict)
    usage: dict[str, Any] = field(default_factory=dict)

    def add(self, event: dict[str, Any]) -> None:
        """A refusal is the model's reply, and so is content too."""
        self.usage = event.get("usage") or self.usage
        for choice in event.get("choices") or ():
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            delta = choice.get("delta") or choice.get("message") or {}
            self.reasoning += delta.get("reasoning_content") or delta.get("reasoning") or ""
            self.refusal += delta.get("refusal") or ""
            self.content += delta.get("content") or delta.get("refusal") or ""
            for place, part in enumerate(delta.get("tool_calls") or ()):
                call = self.calls.setdefault(part.get("index", place), {"id": "", "name": "", "arguments": ""})
                function, call["id"] = part.get("function") or {}, part.get("id") or call["id"]
                arguments, call["name"] = function.get("arguments") or "", function.get("name") or call["name"]
                call["arguments"] += arguments if isinstance(arguments, str) else json.dumps(arguments)

    def parts(self) -> tuple[str, str]:
        """The reasoning and the text. An endpoint without a reasoning parser leaves a <think> block in the content."""
        start = self.content.lstrip()
        if start.startswith("<think>"):
            reasoning, _, text = start.removeprefix("<think>").partition("</think>")
            return self.reasoning + reasoning.strip(), text.lstrip()
        may_become_one = self.finish_reason is None and "<think>".startswith(start)
        return self.reasoning, "" if may_become_one else self.content


class OpenAiBackend:
    def __init__(self, registered: Registered) -> None:
        self._registered, self._limit_name = registered, "max_tokens"
        self._key = os.environ.get(registered.api_key_env or "", "").strip()
        if registered.api_key_env and not re.fullmatch(r"[!-~]+", self._key):
            message = f"{registered.api_key_env}, which should hold the key for {registered.name}, is not set to one."
            raise Misconfigured("missing_key", message, "Set it, and try again.")

    def reply(self, question: Question, on_text: OnText, progress: Progress) -> Reply:
        """An endpoint does not say how long its context is, so more and more turns are dropped until it accepts."""
        *earlier, last = question.ways_to_drop()
        for dropped in earlier:
            try:
                return self._ask(question, dropped, on_text, progress)
            except BadInput as refusal:
                if refusal.code != "prompt_too_long":
                    raise
        return self._ask(question, last, on_text, progress)

    def _ask(self, question: Question, dropped: int, on_text: OnText, progress: Progress) -> Reply:
        text, streamed, name = ReplyText(question.sampling.stop, on_text), _Streamed(), self._registered.name
        try:
            for event in self._events(question, dropped):
                on_text("")  # lets the caller stop a model that is only reasoning
                streamed.add(event)
                if streamed.content:
                    text.grow_to(streamed.parts()[1])
                if text.stopped:
                    break
        except (ValueError, TypeError, AttributeError):
            message = f"{self._registered.url} does not answer as an OpenAI-compatible API does."
            raise Misconfigured("bad_endpoint", message, "Check the registered URL; it usually ends in /v1.") from None
        if (reason := "stop" if text.stopped else streamed.finish_reason) is None or reason in _FAILURES:
            raise Unavailable("endpoint_failed", f"{name} broke off its reply.", "Try again.")
        try:
            calls = [
                ToolCall(
                    id=call["id"] or question.call_id(number),
                    name=call["name"],
                    arguments=json.loads(call["arguments"] or ("" if reason == "length" else "{}")),
                )
                for number, call in enumerate(streamed.calls.values())
            ]
        except ValueError:
            progress.warn(BROKEN_CALL)
            calls = []
            text.grow_to(
                text.text + "\n".join(f"{each['name']}({each['arguments']}" for each in streamed.calls.values())
            )
        if reason == "content_filter" or streamed.refusal:
            progress.warn(f"{name} refused to answer." if streamed.refusal else f"{name} filtered the reply.")
        return Reply(
            **text.finish(),
            text=text.text,
            tool_calls=calls,
            reasoning=streamed.parts()[0] or None,
            refusal=streamed.refusal or None,
            finish_reason=reason if reason in ("length", "content_filter") else "tool_calls" if calls else "stop",
            prompt_tokens=streamed.usage.get("prompt_tokens"),
            cached_tokens=(streamed.usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
            completion_tokens=streamed.usage.get("completion_tokens"),
            dropped_turns=list(range(1, dropped + 1)),
            device=str(self._registered.url),
        )

    def _body(self, question: Question, dropped: int) -> dict[str, Any]:
        sampling, messages = question.sampling, list(map(_on_the_wire, question.messages(dropped)))
        body = {"model": self._registered.model, "messages": messages, self._limit_name: sampling.max_tokens}
        # Stop strings are applied here, because endpoints differ in how many they take and whether they heed them.
        body |= sampling.model_dump(exclude={"stop", "max_tokens"}, exclude_none=True)
        body |= {"tools": question.tools} if question.tools else {}
        body |= {} if question.thinking is None else {"chat_template_kwargs": {"enable_thinking": question.thinking}}
        return body | {"stream": True, "stream_options": {"include_usage": True}}

    def _events(self, question: Question, dropped: int) -> Iterator[Any]:
        try:
            with requests.post(
                f"{self._registered.url}/chat/completions",
                json=self._body(question, dropped),
                auth=Bearer(self._key),
                stream=True,
                timeout=(CONNECT_SECONDS, SILENCE_SECONDS),
                allow_redirects=False,
            ) as response:
                if response.status_code == 200:
                    yield from self._read(response)
                elif self._limit_name == "max_tokens" and "max_completion_tokens" in response.text:
                    self._limit_name = "max_completion_tokens"  # older servers would ignore it, so it is tried second
                    yield from self._events(question, dropped)
                else:
                    raise self._refusal(response.status_code, response.text, f"answered {response.status_code}")
        except requests.RequestException as error:
            message = f"{self._registered.url} does not answer ({type(error).__name__})."
            raise Unavailable("endpoint_unreachable", message, "Check that the server runs, and try again.") from None

    def _read(self, response: requests.Response) -> Iterator[Any]:
        streams = "event-stream" in response.headers.get("Content-Type", "")
        events = (event.data for event in SSEClient(response.iter_content(chunk_size=None)).events())
        for data in events if streams else [response.content.decode()]:
            if data.strip() == "[DONE]":
                return
            if error := (event := json.loads(data)).get("error"):
                code = error.get("code") if isinstance(error, dict) else None
                status = code if isinstance(code, int) else 400 if _OVERFLOW.search(data) else 500
                raise self._refusal(status, data, "failed in the middle of its reply")
            yield event

    def _refusal(self, status: int, answer: str, what: str) -> MlkitError:
        name = self._registered.name
        said = shortened(" ".join((answer.replace(self._key, "***") if self._key else answer).split()), 300)
        message = f"{name} {what}: {said}"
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


def _on_the_wire(message: dict[str, Any]) -> dict[str, Any]:
    """The API takes arguments as text, and some endpoints refuse earlier reasoning."""
    sent = {key: value for key, value in message.items() if key not in ("reasoning_content", "name")}
    if calls := sent.get("tool_calls"):
        as_text = (each["function"] | {"arguments": json.dumps(each["function"]["arguments"])} for each in calls)
        sent["tool_calls"] = [call | {"function": function} for call, function in zip(calls, as_text, strict=True)]
    return sent
