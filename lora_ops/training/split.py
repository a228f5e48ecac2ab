"""Splitting validation rows off the training data."""

from collections import Counter
from collections.abc import Sequence

from lora_ops.data.examples import Example
from lora_ops.training.schedule import VALIDATION, shuffled
from mlkit_core.errors import BadInput

Split = tuple[list[Example], list[Example]]


def split_by_prompt(rows: Sequence[Example], fraction: float, seed: int) -> Split:
    """Rows with the same prompt stay on one side, unless all the rows have the same."""
    sizes = Counter(row.prompt_key for row in rows)
    if len(sizes) == 1:
        return split_by_row(rows, [], fraction, seed)
    room, chosen = _validation_count(len(rows), fraction), set()
    for key in dict.fromkeys(rows[index].prompt_key for index in shuffled(len(rows), seed, VALIDATION, 0)):
        if sizes[key] <= room:
            chosen.add(key)
            room -= sizes[key]
    chosen = chosen or {min(sizes, key=sizes.__getitem__)}
    return [row for row in rows if row.prompt_key not in chosen], [row for row in rows if row.prompt_key in chosen]


def split_by_row(rows: Sequence[Example], gaps: Sequence[int], fraction: float, seed: int) -> Split:
    """The split of runs that began before prompts were kept together. `gaps` are rows that those runs still counted."""
    places: list[Example | None] = list(rows)
    for gap in reversed(gaps):
        places.insert(gap, None)
    count, order = _validation_count(len(places), fraction), shuffled(len(places), seed, VALIDATION, 0)
    train, validation = (
        [row for i in sorted(side) if (row := places[i]) is not None] for side in (order[count:], order[:count])
    )
    return train, validation


def _validation_count(rows: int, fraction: float) -> int:
    count = max(1, round(fraction * rows))
    if count >= rows:
        message = f"--eval-fraction {fraction} leaves none of the {rows} rows to train on."
        raise BadInput("invalid_argument", message, "Lower it, or add rows.")
    return count
