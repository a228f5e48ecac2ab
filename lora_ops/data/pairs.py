"""Preference pairs: one prompt, with a chosen and a rejected reply."""

import re
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from lora_ops.data.messages import Conversation, read_turns
from lora_ops.data.records import InvalidRow

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


class Pair(NamedTuple):
    """Two whole chats. Only the replies from where they part are learned."""

    chosen: Conversation
    rejected: Conversation

    @classmethod
    def of(cls, chosen: Conversation, rejected: Conversation) -> "Pair":
        pairs = zip(chosen.messages, rejected.messages, strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        if any(chat.messages[shared:] and chat.messages[shared]["role"] != "assistant" for chat in (chosen, rejected)):
            raise InvalidRow(f"chosen and rejected differ in message {shared + 1}, which is not a reply")
        shared -= shared == len(chosen.messages) == len(rejected.messages) > 0  # an equal pair keeps its last reply
        return cls(*(replace(each, learned=[False] * shared + each.learned[shared:]) for each in (chosen, rejected)))


def read_transcript(text: str) -> Conversation | None:
    """A chat that is written as "Human: … Assistant: …". A last, empty turn only asks for the reply."""
    before, *parts = _SPEAKER.split(text)
    if before or parts[:1] != ["Human"] or "Assistant" not in parts[::2]:
        return None
    turns = [{"role": role, "content": content.strip()} for role, content in zip(parts[::2], parts[1::2], strict=True)]
    return read_turns(turns if turns[-1]["content"] else turns[:-1], "the transcript")
