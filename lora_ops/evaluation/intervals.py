"""Gives a score its 95% confidence interval, and likewise the difference between two models on the same prompts."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Z_95 = 1.959964
"""95% of a normal distribution lies within this many standard deviations of its mean."""
RESAMPLES = 1000


class Score(NamedTuple):
    """Holds a metric's value, and the two ends of its 95% confidence interval."""

    value: float
    low: float
    high: float


def _ratio(totals: NDArray[np.float64]) -> float:
    value_sum, weight_sum = totals
    return float(value_sum / weight_sum)


class Tally(NamedTuple):
    """Holds counts for each prompt or row, whose sums give a score. An interval comes from resampling those rows.

    Several replies to one prompt are not independent, so they are counted in the same row.
    """

    counts: NDArray[np.float64]
    """This is (rows, kinds of count). For a mean, a row has a weighted value and its weight."""
    statistic: Callable[[NDArray[np.float64]], float] = _ratio
    """This gives the score from the sums of the counts."""
    is_binary: bool = False
    """This is true if each row is one reply that is either right or wrong."""

    @classmethod
    def of_means(cls, values_by_row: Sequence[Sequence[float]], is_binary: bool = False) -> "Tally":
        """Return the tally for the mean of each row's mean. A row without values does not count."""
        counts = [(sum(values) / len(values), 1) if values else (0, 0) for values in values_by_row]
        return cls(np.array(counts, np.float64), is_binary=is_binary)

    def score(self) -> Score:
        counts = self.counts[self._counted_rows] if self._counted_rows.any() else self.counts
        if self.is_binary:
            return _wilson_score(correct=float(counts[:, 0].sum()), count=len(counts))
        return _bootstrap_score(len(counts), lambda rows: self.statistic(counts[rows].sum(axis=0)))

    def minus(self, other: "Tally") -> Score | None:
        """Return the paired difference from another model's tally, on the rows that both count, if there are any."""
        in_both = self._counted_rows & other._counted_rows
        if not in_both.any():
            return None
        ours = self.counts[in_both]
        theirs = other.counts[in_both]

        def difference(rows: NDArray[np.int64]) -> float:
            return self.statistic(ours[rows].sum(axis=0)) - other.statistic(theirs[rows].sum(axis=0))

        return _bootstrap_score(len(ours), difference)

    @property
    def _counted_rows(self) -> NDArray[np.bool_]:
        """Mark the rows that have any count. A row that was not scored has none."""
        return np.asarray(self.counts.any(axis=1))


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """Return the unbiased estimate of the chance that any of k replies is right, from a larger sample of replies."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def reported_ks(samples: int) -> list[int]:
    """Return the values of k for which pass@k is reported: the powers of 2 below the samples' number, and that."""
    return sorted({samples, *(2**exponent for exponent in range(samples.bit_length()))})


def _wilson_score(correct: float, count: int) -> Score:
    """Return the fraction of correct replies, with Wilson's interval, which stays wide if a few replies all agree."""
    fraction = correct / count
    weight = Z_95**2 / count
    centre = (fraction + weight / 2) / (1 + weight)
    half_width = Z_95 * math.sqrt(fraction * (1 - fraction) / count + weight / (4 * count)) / (1 + weight)
    # Rounding could otherwise put an end of the interval outside 0 to 1, or on the wrong side of the fraction.
    low = max(0.0, min(fraction, centre - half_width))
    high = min(1.0, max(fraction, centre + half_width))
    return Score(fraction, low, high)


def _bootstrap_score(row_count: int, statistic: Callable[[NDArray[np.int64]], float]) -> Score:
    """Return a statistic of all the rows, with an interval from resampling them. It is given the rows' indices."""
    generator = np.random.default_rng(0)
    resampled = [statistic(generator.choice(row_count, row_count)) for _ in range(RESAMPLES)]
    low, high = np.percentile(resampled, (2.5, 97.5))
    return Score(statistic(np.arange(row_count)), float(low), float(high))
