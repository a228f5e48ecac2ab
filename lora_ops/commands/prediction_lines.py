"""Gives the lines that `optimize predict` writes, in either of its formats."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic_core import to_jsonable_python

from lora_ops.chat.prompts import Prompt
from lora_ops.data.message_images import for_a_file, images_of
from lora_ops.data.messages import Message
from lora_ops.evaluation.metrics import as_text
from lora_ops.evaluation.predictions import Line
from mlkit_core.errors import BadInput
from mlkit_core.spelling import flag

if TYPE_CHECKING:
    from lora_ops.evaluation.generation import Answer


def prediction_line(prompt: Prompt, sample: int, answer: "Answer", references: Sequence[str]) -> Line:
    """Return a reply together with what its row has. `references` are those of all the rows with this prompt."""
    reply = answer.reply
    line: Line = {"row": prompt.row.place, "prompt": prompt.text, "prediction": reply.text}
    if prompt.row.id is not None:
        line["id"] = prompt.row.id
    if paths := [image.source.path for image in images_of(prompt.messages or ())]:
        line["images"] = paths
    if prompt.tools is not None:
        line["tool_calls"] = [call._asdict() for call in reply.calls]
    if reply.reasoning:
        line["reasoning"] = reply.reasoning
    if prompt.references:
        line["reference"] = as_text(prompt.references[0])
    line["finish_reason"] = answer.finish_reason
    line["sample"] = sample
    line["references"] = list(references)
    if prompt.row.fields:
        line["columns"] = to_jsonable_python(
            dict(prompt.row.fields), inf_nan_mode="null", bytes_mode="base64", fallback=str
        )
    return line


def chat_line(prompt: Prompt, answer: "Answer") -> Line:
    """Return the whole chat as `train` reads it. Only the new reply is trained on, and only if it is whole."""
    assert prompt.messages is not None
    earlier = [_not_trained(each) if each["role"] == "assistant" else each for each in for_a_file(prompt.messages)]
    reply: Message = {"role": "assistant", "content": answer.reply.text}
    if answer.reply.reasoning:
        reply["reasoning_content"] = answer.reply.reasoning
    if answer.reply.calls:
        reply["tool_calls"] = [{"type": "function", "function": call._asdict()} for call in answer.reply.calls]
    line: Line = {"messages": [*earlier, reply if answer.is_fit_to_train_on else _not_trained(reply)]}

    chat = prompt.row.chats[0]
    if prompt.row.id is not None:
        line["id"] = prompt.row.id
    if chat.tools:
        line["tools"] = chat.tools
    if chat.arguments.values:
        line["chat_template_kwargs"] = dict(chat.arguments.values)
    return line


def is_cut(line: Line) -> bool:
    """Return whether the reply in a line reached the token limit, or in a chat is not trained on for any reason."""
    if "messages" in line:
        return "weight" in line["messages"][-1]
    return bool(line["finish_reason"] == "length")


def require_chats(prompts: Sequence[Prompt]) -> None:
    """Refuse to write messages for a prompt that does not go through the chat template."""
    for prompt in prompts:
        if prompt.messages is None:
            message = f"{prompt.row.where} is continued as it stands, so it has no messages to write."
            raise BadInput("unknown_format", message, f"Give chats, or leave {flag('--format')} out.")


def references_by_prompt(prompts: Sequence[Prompt]) -> list[list[str]]:
    """Return for each prompt the distinct references of all the rows that have the same prompt."""
    by_identity: dict[object, dict[str, None]] = {}
    for prompt in prompts:
        by_identity.setdefault(prompt.identity, {}).update(dict.fromkeys(map(as_text, prompt.references)))
    return [list(by_identity[prompt.identity]) for prompt in prompts]


def _not_trained(message: Message) -> Message:
    return message | {"weight": 0}
