"""Keeps the answers that an endpoint has given to an evaluation, so that one that fails need not pay for them again."""

import json
from contextlib import suppress

from lora_ops.chat.call_syntax import Call
from lora_ops.chat.parsing import ParsedReply
from lora_ops.evaluation.generation import Answer
from mlkit_core.home import home_folder
from mlkit_core.text import digest_of


class AnswerJournal:
    """Holds one answer on each line of a file in MLKIT_HOME, which is named after the work that they belong to."""

    def __init__(self, work: str) -> None:
        self._path = home_folder("answers") / f"{digest_of(work)}.jsonl"

    def read(self) -> dict[int, Answer]:
        """Return the answers of earlier tries, by their indices."""
        answers = {}
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with suppress(ValueError):  # A line may have been cut short.
                index, ((text, calls, reasoning, has_broken_call), *others) = json.loads(line)
                reply = ParsedReply(text, [Call(*call) for call in calls], reasoning, has_broken_call)
                answers[index] = Answer(reply, *others)
        return answers

    def add(self, index: int, answer: Answer) -> None:
        with self._path.open("a", encoding="ascii") as file:
            file.write("\n" + json.dumps([index, answer]))

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)
