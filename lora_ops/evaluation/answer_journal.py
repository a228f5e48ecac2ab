"""Keeps the answers that an endpoint has given to an evaluation, so that one that fails need not pay for them again."""

import json
import time
from contextlib import suppress

from pydantic import TypeAdapter

from lora_ops.evaluation.generation import Answer
from mlkit_core.home import home_folder
from mlkit_core.text import digest_of

KEPT_SECONDS = 24 * 3600
_ENTRY = TypeAdapter(tuple[int, Answer])


class AnswerJournal:
    """Holds one answer on each line of a file in MLKIT_HOME, which is named after the work that they belong to."""

    def __init__(self, work: str) -> None:
        folder = home_folder("answers")
        self.path = folder / f"{digest_of(work)}.jsonl"
        for path in folder.iterdir():
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > KEPT_SECONDS:
                    path.unlink()

    def read(self) -> dict[int, Answer]:
        """Return the answers of earlier tries, by their indices."""
        answers = {}
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with suppress(ValueError):  # A line may have been cut short.
                index, answer = _ENTRY.validate_python(json.loads(line))
                answers[index] = answer
        return answers

    def add(self, index: int, answer: Answer) -> None:
        with self.path.open("a", encoding="ascii") as file:
            file.write("\n" + json.dumps([index, answer]))
