"""Writes a chat request, and adapts it to an endpoint that refuses one of its optional parts."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """Holds what an endpoint is asked. Stop strings are not among it, since servers differ in how they heed them."""

    messages: Sequence[Message]
    """A tool call has its arguments as an object, and may lack an id."""
    tools: Sequence[Any] | None = None
    max_tokens: int
    temperature: float
    top_p: float
    seed: int | None = None
    thinking: bool | None = None
    template_arguments: Mapping[str, Any] = field(default_factory=dict)

    def body(self, model: str, refused: Collection[str]) -> dict[str, Any]:
        """Return the JSON to post, without the fields that the endpoint has refused."""
        # DeepSeek needs the reasoning back once there are tools. Without them, no server has a use for it.
        keeps_reasoning = bool(self.tools) and "reasoning_content" not in refused
        template_arguments = dict(self.template_arguments)
        if self.thinking is not None:
            template_arguments["enable_thinking"] = self.thinking
        body = {
            "model": model,
            "messages": list(_api_messages(self.messages, keeps_reasoning)),
            # The newer name is tried second, because older servers would silently ignore it.
            "max_completion_tokens" if "max_tokens" in refused else "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "seed": self.seed,
            "tools": self.tools or None,
            "chat_template_kwargs": template_arguments or None,
            # Ollama and OpenAI switch thinking off by this, and vLLM and llama.cpp by the template's argument.
            "reasoning_effort": "none" if self.thinking is False else None,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return {name: value for name, value in body.items() if value is not None and name not in refused}

    def refused_field(self, response_text: str, already_refused: Collection[str]) -> str | None:
        """Return a field that an endpoint's refusal names, if the request can do without it."""
        is_dispensable = {
            "max_tokens": "max_completion_tokens" in response_text,
            "reasoning_content": any("reasoning_content" in message for message in self.messages),
            "reasoning_effort": self.thinking is False,
            "chat_template_kwargs": self.thinking is False and not self.template_arguments,
            "top_p": self.top_p == 1,
            "temperature": self.temperature == 0,
            "seed": self.seed is not None,
        }
        for name, may_go in is_dispensable.items():
            is_named = name == "max_tokens" or name in response_text
            if may_go and is_named and name not in already_refused:
                return name
        return None


def _api_messages(messages: Sequence[Message], keeps_reasoning: bool) -> Iterator[Message]:
    """Yield the messages as the API takes them: each call has an id, and each result names its call."""
    left_out = ("name",) if keeps_reasoning else ("name", "reasoning_content")
    unanswered_ids: list[str] = []
    for position, message in enumerate(messages):
        sent = {key: value for key, value in message.items() if key not in left_out}
        if calls := sent.get("tool_calls"):
            sent["tool_calls"] = [_api_call(call, f"c{position:05}n{index:02}") for index, call in enumerate(calls)]
            unanswered_ids = [call["id"] for call in sent["tool_calls"]]
        elif sent["role"] == "tool" and unanswered_ids:
            sent.setdefault("tool_call_id", unanswered_ids.pop(0))
        yield sent


def _api_call(call: dict[str, Any], default_id: str) -> dict[str, Any]:
    function = call["function"]
    return {"id": default_id} | call | {"function": function | {"arguments": json.dumps(function["arguments"])}}
