"""Puts an endpoint's reply together from the events of its stream."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_OPENING = "<think>"
_CLOSING = "</think>"


class EndpointCall(NamedTuple):
    id: str
    """This is empty if the endpoint gives its calls no ids."""
    name: str
    arguments: dict[str, Any]


@dataclass
class _StreamedCall:
    """A tool call that arrives in pieces. Its arguments are JSON text, which may be incomplete."""

    id: str = ""
    name: str = ""
    arguments: str = ""

    def add(self, delta: dict[str, Any]) -> None:
        function = delta.get("function") or {}
        self.id = delta.get("id") or self.id
        self.name = function.get("name") or self.name
        arguments = function.get("arguments") or ""
        self.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments)


@dataclass
class StreamedReply:
    """A reply, as far as the endpoint's events have given it."""

    may_reason: bool = True
    """If this is false, thinking was switched off, and a lone closing tag is only text."""
    finish_reason: str | None = None
    content: str = ""
    reasoning: str = ""
    """This is only the reasoning that the endpoint has sent in a field of its own."""
    refusal: str = ""
    usage: dict[str, Any] = field(default_factory=dict)
    _calls: dict[int, _StreamedCall] = field(default_factory=dict)

    def add(self, event: dict[str, Any]) -> None:
        """Add one chunk of a stream, or the whole response of an endpoint that does not stream."""
        self.usage = event.get("usage") or self.usage
        for choice in event.get("choices") or ():
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            delta = choice.get("delta") or choice.get("message") or {}
            self.reasoning += delta.get("reasoning_content") or delta.get("reasoning") or ""
            self.refusal += delta.get("refusal") or ""
            # A refusal is the model's reply, so it counts as content too.
            self.content += delta.get("content") or delta.get("refusal") or ""
            for position, call_delta in enumerate(delta.get("tool_calls") or ()):
                index = call_delta.get("index", position)
                self._calls.setdefault(index, _StreamedCall()).add(call_delta)

    @property
    def lacks_opening_tag(self) -> bool:
        """Return whether the content closes a reasoning block that the chat template must have opened."""
        before, is_closed, _ = self.content.partition(_CLOSING)
        return self.may_reason and bool(is_closed) and _OPENING not in before and not self.reasoning

    def reasoning_and_text(self) -> tuple[str, str]:
        """Separate the two, since an endpoint without a reasoning parser leaves a <think> block in the content."""
        content = self.content.lstrip()
        if content.startswith(_OPENING) or self.lacks_opening_tag:
            reasoning, _, text = content.removeprefix(_OPENING).partition(_CLOSING)
            return self.reasoning + reasoning.strip(), text.lstrip()
        may_become_think_tag = self.finish_reason is None and _OPENING.startswith(content)
        if may_become_think_tag:
            return self.reasoning, ""
        return self.reasoning, self.content

    @property
    def is_past_reasoning(self) -> bool:
        """Return whether what the content gains from now on is sure to be text."""
        return bool(self.reasoning) or _CLOSING in self.content

    @property
    def has_reasoned(self) -> bool:
        """Return whether the model has reasoned, even if the endpoint only counts those tokens and hides them."""
        details = self.usage.get("completion_tokens_details") or {}
        reasoning, _ = self.reasoning_and_text()
        return bool(reasoning or details.get("reasoning_tokens"))

    def calls(self) -> list[EndpointCall] | None:
        """Return the finished tool calls, or None if the arguments of one are not a JSON object."""
        calls = []
        for call in self._calls.values():
            if self.finish_reason == "length" and not call.arguments:
                return None
            try:
                arguments = json.loads(call.arguments or "{}")
            except ValueError:
                return None
            if not isinstance(arguments, dict):
                return None
            calls.append(EndpointCall(call.id, call.name, arguments))
        return calls

    def calls_as_text(self) -> str:
        """Return the tool calls as far as they have come, for a reply in which one cannot be read."""
        return "\n".join(f"{call.name}({call.arguments}" for call in self._calls.values())
