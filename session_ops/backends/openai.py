"""Generates a conversation's replies through a registered endpoint."""

from mlkit_core.endpoints.client import EndpointClient
from mlkit_core.endpoints.request_body import ChatRequest
from mlkit_core.endpoints.streamed_reply import StreamedReply
from mlkit_core.errors import BadInput
from mlkit_core.progress import Progress
from mlkit_core.store.registry import Registered
from session_ops.backends.interface import BROKEN_CALL, FinishReason, OnText, Question, Reply, ReplyText, ToolCall


class OpenAiBackend:
    """The back end for a registered endpoint."""

    def __init__(self, endpoint: Registered) -> None:
        self._endpoint = endpoint
        self._client = EndpointClient(endpoint)

    def reply(self, question: Question, on_text: OnText, progress: Progress) -> Reply:
        """Ask the endpoint. It does not say how long its context is, so more turns are dropped until it accepts."""
        *smaller_counts, largest_count = question.drop_counts()
        for dropped in smaller_counts:
            try:
                return self._ask(question, dropped, on_text, progress)
            except BadInput as error:
                if error.code != "prompt_too_long":
                    raise
        return self._ask(question, largest_count, on_text, progress)

    def _ask(self, question: Question, dropped: int, on_text: OnText, progress: Progress) -> Reply:
        """Send the conversation without its first `dropped` turns, and return the reply."""
        request = question.sampling.pick(
            ChatRequest, messages=question.messages(dropped), tools=question.tools, thinking=question.thinking
        )
        follower = _TextFollower(question, on_text)
        streamed = self._client.ask(request, follower.follow)
        text = follower.text
        progress.warn_all(list(self._client.warnings_about(request, streamed)))

        calls = streamed.calls()
        if calls is None:
            progress.warn(BROKEN_CALL)
            text.grow_to(text.text + streamed.calls_as_text())
        tool_calls = [
            ToolCall(id=call.id or question.call_id(number), name=call.name, arguments=call.arguments)
            for number, call in enumerate(calls or ())
        ]

        reasoning, _ = streamed.reasoning_and_text()
        prompt_details = streamed.usage.get("prompt_tokens_details") or {}
        return Reply(
            **text.finish(),
            text=text.text,
            tool_calls=tool_calls,
            reasoning=reasoning or None,
            refusal=streamed.refusal or None,
            finish_reason=_finish_reason(streamed, has_calls=bool(tool_calls)),
            prompt_tokens=streamed.usage.get("prompt_tokens"),
            cached_tokens=prompt_details.get("cached_tokens"),
            completion_tokens=streamed.usage.get("completion_tokens"),
            dropped_turns=list(range(1, dropped + 1)),
            device=str(self._endpoint.url),
        )


class _TextFollower:
    """Streams a reply's text as it grows.

    Where the chat template opens the reasoning, only </think> shows that the content so far was not the text. So the
    content is held back until then if the model is expected to reason, and otherwise the text starts again there.
    """

    def __init__(self, question: Question, on_text: OnText) -> None:
        self.text = ReplyText(question.sampling.stop, on_text)
        self._on_text = on_text
        has_reasoned_before = any("reasoning_content" in message for message in question.messages(dropped=0))
        self._expects_reasoning = question.thinking or has_reasoned_before
        self._is_past_reasoning = False

    def follow(self, reply: StreamedReply) -> bool:
        """Stream what is new, and return whether the text has reached a stop string."""
        self._on_text("")  # This lets the caller stop a model that is only reasoning.
        if reply.lacks_opening_tag and not self._is_past_reasoning and self.text.text:
            self.text.start_again()
        _, text_so_far = reply.reasoning_and_text()
        self._is_past_reasoning = reply.is_past_reasoning
        may_be_reasoning = self._expects_reasoning and not self._is_past_reasoning and not reply.finish_reason
        if reply.content and not may_be_reasoning:
            self.text.grow_to(text_so_far)
        return self.text.stopped


def _finish_reason(reply: StreamedReply, has_calls: bool) -> FinishReason:
    """Reduce the finish reason that an endpoint reported to one of those that mlkit returns."""
    if reply.finish_reason == "length":
        return "length"
    if reply.finish_reason == "content_filter":
        return "content_filter"
    return "tool_calls" if has_calls else "stop"
