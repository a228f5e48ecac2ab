"""Finds the rows whose text a chat template has already written out, so that they get no second template."""

from collections.abc import Callable

from lora_ops.chat.markup import ChatMarkup
from lora_ops.data.messages import Conversation
from lora_ops.data.pairs import Continuation
from lora_ops.data.records import InvalidRow
from lora_ops.data.rows import Row
from mlkit_core.spelling import flag

Remark = Callable[[str], None]
"""A function of this type records a remark about one row, as `Notes.remark` does."""


def as_continuation(row: Row, markup: ChatMarkup, given_system: str | None, remark: Remark) -> Continuation | None:
    """Return the row as text to use as written, or None if it is plain text or needs the chat template.

    `given_system` is the text of --system, which was put before every chat without a system prompt of its own.
    """
    if isinstance(row.content, str):
        if opener := markup.foreign_opener(row.content):
            remark(f"of plain text that is rendered with {opener}, which this model's chat template does not use")
        return None
    if row.images:
        return None
    if isinstance(row.content, Continuation):
        return _from_whole_texts(row.content, markup, remark)
    return _from_chats(row.chats, markup, given_system, remark)


def _from_chats(
    chats: list[Conversation], markup: ChatMarkup, given_system: str | None, remark: Remark
) -> Continuation | None:
    """Return a chat or a pair as text if its user message holds a rendered prompt, and otherwise None."""
    chat = chats[0]
    questions = [message["content"] for message in chat.messages if message["role"] == "user"]
    if not questions:
        return None
    prompt = questions[-1]
    if len(questions) > 1 and not markup.opens_a_chat(prompt):
        return None
    if not markup.is_rendered(prompt):
        replies = (message for side in chats for message in side.messages if message["role"] == "assistant")
        if any(markup.opens_a_chat(reply["content"]) for reply in replies):
            raise InvalidRow("its reply is already rendered by the chat template, and its prompt is not")
        return None

    _check_nothing_is_lost(chat, prompt, given_system, remark)
    texts_or_none = [_reply_text(side, prompt) for side in chats]
    texts = [text for text in texts_or_none if text is not None]
    # Some tools end the prompt with the user's turn. The assistant's header then belongs to the prompt all the same.
    header = markup.rest_of_header(prompt, texts[0]) if texts else ""
    return Continuation(prompt + header, tuple(text.removeprefix(header) for text in texts), is_rendered=True)


def _from_whole_texts(pair: Continuation, markup: ChatMarkup, remark: Remark) -> Continuation:
    """Check a pair that was split at its common start. If it is rendered, split it where its last reply begins."""
    if not markup.is_rendered(pair.prompt):
        remark(
            f"without a prompt column (see {flag('--prompt-column')}), so that the common start of chosen and "
            "rejected is their prompt, with no chat template"
        )
        return pair
    start = markup.last_reply_start(pair.prompt)
    replies = tuple(pair.prompt[start:] + reply for reply in pair.replies)
    return Continuation(pair.prompt[:start], replies, is_rendered=True)


def _reply_text(chat: Conversation, prompt: str) -> str | None:
    """Return the reply that follows a rendered prompt: None if there is none, and "" if it is not to be learned."""
    roles = [message["role"] for message in chat.messages if message["role"] != "system"]
    if roles == ["user"]:
        return None
    reply = chat.messages[-1]
    if roles != ["user", "assistant"] or "tool_calls" in reply or "reasoning_content" in reply:
        raise InvalidRow("its prompt is already rendered, and its other turns, reasoning or tool calls are not")
    text: str = reply["content"]
    return text.removeprefix(prompt) if chat.learned[-1] else ""


def _check_nothing_is_lost(chat: Conversation, prompt: str, given_system: str | None, remark: Remark) -> None:
    """Raise InvalidRow if a rendered prompt lacks the row's system prompt or tools, which cannot be added to it."""
    for system in (message["content"] for message in chat.messages if message["role"] == "system"):
        if system.strip() in prompt:
            continue
        if system != given_system:
            raise InvalidRow("its prompt is already rendered, without the row's system prompt")
        remark(f"with a prompt that is already rendered, to which {flag('--system')} cannot be added")
    for tool in chat.tools or ():
        function = tool.get("function")
        if isinstance(function, dict) and str(function.get("name", "")) not in prompt:
            raise InvalidRow(f"its prompt is already rendered, without the row's tool {function['name']}")
    if chat.arguments.values or chat.arguments.thinking is not None:
        remark("with a prompt that is already rendered, to which template arguments are not applied again")
