"""Which rows each step sees, and at what learning rate. Both follow from the settings and the step alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from lora_ops.data.examples import Example

_ORDER, _DROPOUT, VALIDATION = range(3)


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    batch_size: int
    epochs: float
    max_steps: int | None
    lr: float
    warmup: float
    schedule: str
    seed: int


class Schedule:
    """Steps count from zero here."""

    def __init__(self, examples: Sequence[Example], config: ScheduleConfig) -> None:
        self._examples = examples
        self._config = config
        self.steps_per_epoch = math.ceil(len(examples) / config.batch_size)
        self.total_steps = config.max_steps or _ceiling(config.epochs * self.steps_per_epoch) or 1

    def rows(self, step: int) -> list[Example]:
        return [self._examples[index] for index in self._indices(step)]

    def used_rows(self) -> list[int]:
        """The places of the rows that any step sees."""
        steps = range(min(self.total_steps, self.steps_per_epoch))
        return sorted(index for step in steps for index in self._indices(step))

    def _indices(self, step: int) -> list[int]:
        epoch, offset = divmod(step, self.steps_per_epoch)
        size, order = self._config.batch_size, shuffled(len(self._examples), self._config.seed, _ORDER, epoch)
        return list(order[offset * size : (offset + 1) * size].tolist())

    def dropout_seed(self, step: int) -> int:
        return int(np.random.SeedSequence([self._config.seed, _DROPOUT, step]).generate_state(1)[0])

    def learning_rate(self, step: int) -> float:
        config = self._config
        warmup = _ceiling(config.warmup * self.total_steps)
        if step < warmup:
            return config.lr * (step + 1) / (warmup + 1)
        done = (step - warmup) / (self.total_steps - warmup)
        decay = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}
        return config.lr * decay[config.schedule]


@lru_cache(maxsize=1)
def shuffled(count: int, *seed: int) -> NDArray[np.int64]:
    # RandomState's stream is frozen, so a run resumed under a newer NumPy keeps its order.
    return np.random.RandomState(np.random.SeedSequence(seed).generate_state(4)).permutation(count)


def _ceiling(value: float) -> int:
    """Without the extra step that 0.07 * 100 = 7.000000000000001 would give."""
    return math.ceil(round(value, 6))
