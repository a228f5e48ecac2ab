"""Decides each step's examples, dropout seed and learning rate. All follow from the settings and the step alone."""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


class RandomStream(IntEnum):
    """Each use of the run's seed has a stream of its own. Resumed runs depend on these numbers."""

    ORDER = 0
    DROPOUT = 1
    VALIDATION = 2
    ROLLOUTS = 3
    VALIDATION_ROLLOUTS = 4


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    """Each field is the flag of the same name."""

    batch_size: int
    epochs: float
    max_steps: int | None
    lr: float
    warmup: float
    schedule: str
    seed: int


class Schedule:
    """The plan of a run over a number of examples. Steps count from zero here."""

    def __init__(self, example_count: int, config: ScheduleConfig) -> None:
        self._example_count = example_count
        self._config = config
        self.steps_per_epoch = math.ceil(example_count / config.batch_size)
        self.total_steps = config.max_steps or max(1, _ceiling(config.epochs * self.steps_per_epoch))

    def indices(self, step: int) -> list[int]:
        """Return the indices of the examples in a step."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        order = shuffled(self._example_count, self._config.seed, RandomStream.ORDER, epoch)
        start = step_in_epoch * self._config.batch_size
        return list(order[start : start + self._config.batch_size].tolist())

    def used_indices(self) -> list[int]:
        """Return the sorted indices of the examples that any step sees."""
        first_epoch = range(min(self.total_steps, self.steps_per_epoch))
        return sorted(index for step in first_epoch for index in self.indices(step))

    def dropout_seed(self, step: int) -> int:
        entropy = [self._config.seed, int(RandomStream.DROPOUT), step]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0])

    def learning_rate(self, step: int) -> float:
        """Return the learning rate, which rises linearly through the warmup and then decays."""
        config = self._config
        warmup_steps = _ceiling(config.warmup * self.total_steps)
        if step < warmup_steps:
            return config.lr * (step + 1) / (warmup_steps + 1)
        fraction_done = (step - warmup_steps) / (self.total_steps - warmup_steps)
        decay = {
            "cosine": (1 + math.cos(math.pi * fraction_done)) / 2,
            "linear": 1 - fraction_done,
            "constant": 1.0,
        }
        return config.lr * decay[config.schedule]


@lru_cache(maxsize=1)
def shuffled(count: int, seed: int, stream: RandomStream, epoch: int = 0) -> NDArray[np.int64]:
    """Return a permutation of `range(count)`."""
    state = np.random.SeedSequence([seed, int(stream), epoch]).generate_state(4)
    # NumPy has frozen RandomState's stream, so a run that is resumed under a newer NumPy keeps its order.
    return np.random.RandomState(state).permutation(count)


def _ceiling(value: float) -> int:
    """Round up, but not for a floating-point error, such as in 0.07 * 100 = 7.000000000000001."""
    return math.ceil(round(value, 6))
