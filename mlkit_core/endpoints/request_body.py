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
        """Return the JSON to post, without those of the endpoint's refused fields that this request can spare."""
        refused = [name for name in self._spare_fields() if name in refused]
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
        untried = [name for name in self._spare_fields() if name not in already_refused]
        for name in untried:
            if ("max_completion_tokens" if name == "max_tokens" else name) in response_text:
                return name
        # Servers know this field by several names, and the user has not asked for it.
        return "reasoning_effort" if "reasoning_effort" in untried else None

    def _spare_fields(self) -> list[str]:
        """Return the fields that the request can do without, from the least to the most missed."""
        can_be_spared = {
            "max_tokens": True,
            "reasoning_content": any("reasoning_content" in message for message in self.messages),
            "reasoning_effort": self.thinking is False,
            "chat_template_kwargs": self.thinking is False and not self.template_arguments,
            "top_p": self.top_p == 1,
            "temperature": self.temperature == 0,
            "seed": self.seed is not None,
        }
        return [name for name, is_spare in can_be_spared.items() if is_spare]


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
