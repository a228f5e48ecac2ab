"""The small language of `--sort`, `--where` and `check`: `min(loss/val) < baseline + 2%`."""

import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, cast

from clearml_ops.domain.entities import Metric
from mlkit_core.errors import BadInput
from mlkit_core.operation import Result
from mlkit_core.store.history import SINGLE_VALUES

Aggregate = Literal["last", "min", "max"]

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "==": operator.eq, "<": operator.lt, ">": operator.gt}
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?"
_CONDITION = re.compile(
    rf"(?P<figure>.+?)\s*(?P<comparison>{'|'.join(_COMPARISONS)})\s*"
    rf"(?:(?P<number>[-+]?{_NUMBER})|baseline(?:\s*(?P<sign>[-+*])\s*(?P<amount>{_NUMBER})\s*(?P<percent>%)?)?)"
)


class Verdict(Result):
    condition: str
    """The condition as given."""
    passed: bool
    """Whether it holds."""
    value: float | None
    """The figure."""
    bound: float | None
    """What it was held against."""
    reason: str | None
    """Why it could not hold, whatever the bound."""


@dataclass(frozen=True)
class Figure:
    """One number of a series. Its name is metric/variant, or metric::variant where the variant has a slash."""

    name: str
    aggregate: Aggregate = "last"

    @classmethod
    def parse(cls, text: str) -> "Figure":
        if call := re.fullmatch(r"(last|min|max)\((.+)\)", text.strip()):
            return cls(call[2].strip(), cast(Aggregate, call[1]))
        return cls(text.strip())

    def __str__(self) -> str:
        return self.name if self.aggregate == "last" else f"{self.aggregate}({self.name})"

    @property
    def series(self) -> tuple[str, str]:
        """The metric and the variant. A bare name is a single value."""
        metric, _, variant = self.name.rpartition("::" if "::" in self.name else "/")
        return metric or SINGLE_VALUES, variant

    def find(self, metrics: Iterable[Metric]) -> list[Metric]:
        """The series of this name; failing that, every variant of the metric of this name."""
        metrics = list(metrics)
        named = [each for each in metrics if (each.metric, each.variant) == self.series or each.name == self.name]
        return named or [each for each in metrics if each.metric == self.name]

    def value_in(self, metric: Metric) -> float | None:
        return {"last": metric.last_value, "min": metric.min_value, "max": metric.max_value}[self.aggregate]


@dataclass(frozen=True)
class Condition:
    text: str
    figure: Figure
    comparison: str
    number: float | None
    """None where the bound comes from a baseline."""
    factor: float = 1.0
    margin: float = 0.0
    relative_margin: float = 0.0

    @classmethod
    def parse(cls, text: str) -> "Condition":
        match = _CONDITION.fullmatch(text.strip())
        if not match or re.search(r"[<>]|[=!]$", match["figure"]) or (match["percent"] and match["sign"] == "*"):
            hint = 'Write it like "loss/val<0.9", "max(accuracy/val)>=0.8" or "loss/val<=baseline+2%", in quotes.'
            raise BadInput("bad_condition", f"Cannot read the condition {text!r}.", hint)
        amount = float(match["amount"] or 0) * (-1 if match["sign"] == "-" else 1)
        scales = match["sign"] == "*"
        return cls(
            text.strip(),
            Figure.parse(match["figure"]),
            match["comparison"],
            float(match["number"]) if match["number"] else None,
            factor=amount if scales else 1.0,
            margin=0.0 if scales or match["percent"] else amount,
            relative_margin=amount / 100 if match["percent"] else 0.0,
        )

    def bound_from(self, baseline: float) -> float:
        return baseline * self.factor + self.margin + abs(baseline) * self.relative_margin

    def holds(self, value: float | None, bound: float | None) -> bool:
        return value is not None and bound is not None and bool(_COMPARISONS[self.comparison](value, bound))
