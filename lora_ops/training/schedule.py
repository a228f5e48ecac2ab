"""Which rows each step sees, and at what learning rate. Both follow from the settings and the step alone."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from lora_ops.data.examples import Example
from lora_ops.requests import TrainSettings
from mlkit_core.errors import BadInput

_ORDER, _DROPOUT, _HOLD_OUT = range(3)


class Schedule:
    """Steps count from zero here."""

    def __init__(self, examples: Sequence[Example], settings: TrainSettings) -> None:
        self._examples = examples
        self._settings = settings
        self.steps_per_epoch = math.ceil(len(examples) / settings.batch_size)
        self.total_steps = settings.max_steps or _ceiling(settings.epochs * self.steps_per_epoch) or 1

    def rows(self, step: int) -> list[Example]:
        epoch, place = divmod(step, self.steps_per_epoch)
        size, order = self._settings.batch_size, _shuffled(len(self._examples), self._settings.seed, _ORDER, epoch)
        return [self._examples[index] for index in order[place * size : (place + 1) * size]]

    def dropout_seed(self, step: int) -> int:
        return int(np.random.SeedSequence([self._settings.seed, _DROPOUT, step]).generate_state(1)[0])

    def learning_rate(self, step: int) -> float:
        settings = self._settings
        warmup = _ceiling(settings.warmup * self.total_steps)
        if step < warmup:
            return settings.lr * (step + 1) / (warmup + 1)
        done = (step - warmup) / (self.total_steps - warmup)
        decay = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}
        return settings.lr * decay[settings.schedule]


def hold_out(examples: Sequence[Example], fraction: float, seed: int) -> tuple[list[Example], list[Example]]:
    """Split into rows to train on and at least one to evaluate on."""
    count = max(1, round(fraction * len(examples)))
    if count >= len(examples):
        message = f"--eval-fraction {fraction} leaves none of the {len(examples)} rows to train on."
        raise BadInput("invalid_argument", message, "Lower it, or add rows.")
    order = _shuffled(len(examples), seed, _HOLD_OUT, 0)
    return [examples[index] for index in sorted(order[count:])], [examples[index] for index in sorted(order[:count])]


@lru_cache(maxsize=1)
def _shuffled(count: int, *seed: int) -> NDArray[np.int64]:
    # RandomState's stream is frozen, so a run resumed under a newer NumPy keeps its order.
    return np.random.RandomState(np.random.SeedSequence(seed).generate_state(4)).permutation(count)


def _ceiling(value: float) -> int:
    """Without the extra step that 0.07 * 100 = 7.000000000000001 would give."""
    return math.ceil(round(value, 6))
