"""Answers /v1/chat/completions."""

import json
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lora_ops.chat.call_syntax import Call
from lora_ops.chat.renderer import Tools
from lora_ops.data.message_reader import read_messages
from lora_ops.data.messages import Conversation, read_tools
from lora_ops.data.records import InvalidRow
from lora_ops.data.template_arguments import TemplateArguments, read_template_arguments
from lora_ops.inference.generator import Token
from lora_ops.inference.sampling import Sampling
from lora_ops.inference.token_scores import TokenScore
from session_ops.endpoint.batch import Job
from session_ops.endpoint.choice import LOWEST_LOG_PROB, Document, GrowingChoice, jobs_for, require_room_for_reply
from session_ops.endpoint.errors import BadParameter, unsupported
from session_ops.endpoint.parameters import ChatParameters
from session_ops.endpoint.served_model import ServedModel

_KEYS_WITHOUT_EFFECT = {"annotations", "cache_control", "parsed", "provider_specific_fields", "weight"}
"""Clients leave these keys in the messages that they send back. None of them is meant for the model."""


def chat_choices(parameters: ChatParameters, model: ServedModel) -> list[GrowingChoice]:
    """Check a request, and return its choices, which have no tokens yet."""
    if parameters.top_logprobs and not parameters.logprobs:
        raise BadParameter("top_logprobs", "The parameter top_logprobs needs logprobs.", "Set logprobs to true.")
    chat = _read_chat(parameters, model)
    prompt = model.chat_prompt(chat)
    require_room_for_reply(prompt, model, "messages")
    token_limits = (parameters.max_tokens, parameters.max_completion_tokens, model.context_length)
    sampling = Sampling(
        max_tokens=min(limit for limit in token_limits if limit),
        stop_ids=model.chat_stop_ids,
        top_log_probs=parameters.top_logprobs if parameters.logprobs else None,
    )
    compute_features = partial(model.images.features_for, chat)
    jobs = [replace(job, compute_features=compute_features) for job in jobs_for(parameters, model, prompt, sampling)]
    return [_ChatChoice(index, job, model, parameters, chat.tools) for index, job in enumerate(jobs)]


def _read_chat(parameters: ChatParameters, model: ServedModel) -> Conversation:
    try:
        chat = model.images.read(read_messages(parameters.messages, "messages"), model.image_size)
    except InvalidRow as problem:
        raise BadParameter("messages", f"Cannot read the messages: {problem}.", "Change them.") from None
    if unread_keys := chat.unread_keys - _KEYS_WITHOUT_EFFECT:
        raise unsupported(f"messages.{min(unread_keys)}")
    return replace(chat, tools=_offered_tools(parameters, model), arguments=_template_arguments(parameters))


def _offered_tools(parameters: ChatParameters, model: ServedModel) -> Tools:
    """Return the tools that the model is shown, or None if it may call none."""
    if parameters.tool_choice not in ("auto", "none"):
        raise unsupported("tool_choice", "with that value", 'Use "auto", or force a form with response_format.')
    tools = read_tools(parameters.tools)
    if not tools or parameters.tool_choice == "none":
        return None
    for index, tool in enumerate(tools):
        function = tool.get("function")
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadParameter("tools", f"tools.{index} is not a function with a name.", "Give only functions.")
        if function.get("strict"):
            raise unsupported(f"tools.{index}.function.strict", "because a call's arguments are not constrained")
    if not model.parser.reads_calls:
        raise unsupported("tools", "because mlkit cannot read the calls that this model's chat template writes")
    if parameters.reply_schema is not None:
        raise unsupported("response_format", "together with tools", 'Leave it out, or set tool_choice to "none".')
    return tools


def _template_arguments(parameters: ChatParameters) -> TemplateArguments:
    values = dict(parameters.chat_template_kwargs)
    if parameters.reasoning_effort == "none":
        values["enable_thinking"] = False
    elif parameters.reasoning_effort:
        values["reasoning_effort"] = parameters.reasoning_effort
    try:
        return read_template_arguments({"chattemplatekwargs": values})
    except InvalidRow as problem:
        message = f"Cannot read chat_template_kwargs: {problem}."
        raise BadParameter("chat_template_kwargs", message, "Change them.") from None


class _ChatChoice(GrowingChoice):
    """Streams a reply's reasoning and its text as they come, and its tool calls whole at the end."""

    def __init__(self, index: int, job: Job, model: ServedModel, parameters: ChatParameters, tools: Tools) -> None:
        super().__init__(index, job, model, parameters.stop)
        self._tools = tools
        self._max_calls = None if parameters.parallel_tool_calls else 1
        self._stream = model.parser.stream(job.prompt, tools)
        self._reasoning = ""
        self._calls: list[Document] = []
        self._log_probs: list[Document] | None = [] if parameters.logprobs else None

    def opening(self) -> Document:
        # This has no token, since OpenAI's client counts the log-probabilities of a choice's first piece twice.
        delta = {"role": "assistant", "content": ""}
        return {"index": self.index, "delta": delta, "logprobs": None, "finish_reason": None}

    def whole(self) -> Document:
        message: Document = {"role": "assistant", "content": self._text.text}
        if self._reasoning:
            message["reasoning_content"] = self._reasoning
        if self._calls:
            message |= {"content": self._text.text or None, "tool_calls": self._calls}
        log_probs = None if self._log_probs is None else {"content": self._log_probs}
        return {"index": self.index, "message": message, "logprobs": log_probs, "finish_reason": self.finish_reason}

    def _piece_for(self, token: Token) -> Document | None:
        is_stop_token = token.finish_reason == "stop"
        reasoning_sent = len(self._reasoning)
        if not is_stop_token:
            self._text.add(self._stream.add(token.token_id))
            self._reasoning += self._stream.take_reasoning()
        if token.finish_reason or self._text.stopped:
            self._finish(is_stop_token)

        fields = {
            "reasoning_content": self._reasoning[reasoning_sent:],
            "content": self._take_text(),
            "tool_calls": [{"index": index} | call for index, call in enumerate(self._calls)],
        }
        delta = {name: value for name, value in fields.items() if value}
        log_probs = None
        if self._log_probs is not None and token.score and not is_stop_token:
            self._log_probs.append(_scored_token(token.score, self._model.vocabulary.decode_bytes))
            log_probs = {"content": self._log_probs[-1:]}
        if not (delta or log_probs or self.finish_reason):
            return None
        return {"index": self.index, "delta": delta, "logprobs": log_probs, "finish_reason": self.finish_reason}

    def _finish(self, has_stop_token: bool) -> None:
        """Parse the whole reply, which settles all that the stream has held back."""
        token_ids = self.token_ids[:-1] if has_stop_token else self.token_ids
        parsed = self._model.parser.parse(self.job.prompt, token_ids, self._tools)
        self._text.grow_to(parsed.text)
        self._text.finish()
        self._reasoning = parsed.reasoning
        self._calls = [_tool_call(call) for call in parsed.calls[: self._max_calls]]
        if not (has_stop_token or self._text.stopped):
            self.finish_reason = "length"
        else:
            self.finish_reason = "tool_calls" if self._calls else "stop"


def _tool_call(call: Call) -> Document:
    """Return a call in OpenAI's form. Its id has nine letters and digits, as Mistral's templates require."""
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": f"c{secrets.token_hex(4)}", "type": "function", "function": function}


def _scored_token(score: TokenScore, bytes_of: Callable[[list[int]], bytes]) -> Document:
    def entry(token_id: int, log_prob: float) -> Document:
        content = bytes_of([token_id])
        text = content.decode(errors="replace")
        return {"token": text, "logprob": max(log_prob, LOWEST_LOG_PROB), "bytes": list(content)}

    return entry(score.token_id, score.log_prob) | {"top_logprobs": [entry(*each) for each in score.likeliest]}
