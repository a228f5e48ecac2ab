"""The table of cases, in which every two values of different columns meet at least once.

To add a feature, add its values to `COLUMNS`. If it is a flag, also name the commands that take it in `FLAGS` in
`stages.py`. Any pair that cannot exist goes into `why_impossible`, and any that mlkit refuses into `REFUSALS`.
"""

import random
from itertools import combinations
from typing import get_args

from lora_ops.choices import ObjectiveName
from tests.crossing.checkpoints import FORMS, IMAGE_TYPES, MULTIMODAL_TYPES, UNKNOWN_FAMILY
from tests.models import FAMILIES

Case = dict[str, str]
"""A case gives a value for each column. A partial case gives some."""
Pair = frozenset[tuple[str, str]]
"""A pair is two columns, each with a value."""

COLUMNS = {
    "family": [*FAMILIES, UNKNOWN_FAMILY],
    "form": list(FORMS),
    "quantize": ["none", "nf4"],
    "objective": list(get_args(ObjectiveName)),
    "backend": ["torch", "native", "triton"],
    "stream_weights": ["off", "on"],
}
EXPENSIVE = {("backend", "triton")}
"""These values are used only where coverage needs them. Triton's interpreter takes seconds for a step."""

REFUSALS = [
    ({"family": UNKNOWN_FAMILY, "stream_weights": "on"}, "cannot_stream"),
    ({"form": "with images", "objective": "distill"}, "invalid_argument"),
]
"""mlkit refuses these pairs by design, with these error codes."""

DANGEROUS = [
    {"family": "gemma3_text", "form": "multimodal"},
    {"family": "gemma4_text", "form": "multimodal"},
    {"family": "qwen3_5_text", "form": "multimodal"},
    {"family": "ministral3", "form": "multimodal"},
    {"family": "qwen3_moe", "quantize": "nf4", "stream_weights": "off"},
    {"family": "qwen3_5_moe_text", "quantize": "nf4", "stream_weights": "on", "backend": "triton"},
    {"family": "gpt_oss", "form": "mxfp4", "quantize": "nf4", "stream_weights": "on"},
    {"family": "llama", "quantize": "nf4", "stream_weights": "on", "backend": "triton", "objective": "sft"},
    {"family": "qwen3_5_moe_text", "form": "multimodal", "quantize": "nf4", "objective": "grpo"},
    {"family": "gemma4_text with experts", "form": "multimodal", "stream_weights": "on", "objective": "distill"},
    {"family": "qwen3_5_moe_text", "form": "with images", "quantize": "nf4", "objective": "grpo"},
]
"""These partial cases are always in the table, because a release had a fault there or at a similar place."""


def why_impossible(case: Case) -> str | None:
    """Return why no checkpoint has the values of a pair or a partial case, or None if one does."""
    family = case.get("family")
    form = case.get("form")
    if family is None:
        return None
    if form == "multimodal" and family not in MULTIMODAL_TYPES:
        return f"No multimodal architecture that mlkit accepts has {family} as its language model."
    if form == "with images" and family not in IMAGE_TYPES:
        return f"No architecture that takes images on the fused path has {family} as its language model."
    if form == "mxfp4" and family != "gpt_oss":
        return "transformers reads MXFP4 only for gpt-oss's experts."
    return None


def has_values(case: Case, values: Case) -> bool:
    return values.items() <= case.items()


def refusal_code(case: Case) -> str | None:
    """Return the error code with which mlkit refuses a case, or None if it should run."""
    for values, code in REFUSALS:
        if has_values(case, values):
            return code
    return None


def pairs_of(case: Case) -> set[Pair]:
    return {frozenset(pair) for pair in combinations(case.items(), 2)}


def all_values() -> list[tuple[str, str]]:
    return [(column, value) for column, values in COLUMNS.items() for value in values]


def can_run(case: Case) -> bool:
    return not why_impossible(case) and not refusal_code(case)


class TableBuilder:
    """Adds cases one at a time, and gives each open column the value that covers the most that is new."""

    def __init__(self) -> None:
        self.random = random.Random(0)
        self.covered_values: set[tuple[str, str]] = set()
        self.covered_pairs: set[Pair] = set()

    def complete(self, partial: Case, use_expensive: bool) -> Case:
        """Fill the open columns of a partial case, and count the result as covered."""
        case = dict(partial)
        for column in COLUMNS:
            if column not in case:
                case[column] = self._best_value(case, column, use_expensive)
        self.covered_values |= case.items()
        self.covered_pairs |= pairs_of(case)
        return {column: case[column] for column in COLUMNS}

    def _best_value(self, case: Case, column: str, use_expensive: bool) -> str:
        def merit(value: str) -> tuple[bool, int, bool]:
            is_new = (column, value) not in self.covered_values
            new_pairs = pairs_of(case | {column: value}) - self.covered_pairs
            is_cheap = (column, value) not in EXPENSIVE
            return is_new, len(new_pairs), is_cheap

        values = [value for value in COLUMNS[column] if can_run(case | {column: value})]
        if not use_expensive:
            values = [value for value in values if (column, value) not in EXPENSIVE]
        self.random.shuffle(values)
        return max(values, key=merit)


def build_table() -> tuple[list[Case], list[Case]]:
    """Return the dangerous cases, and the further cases that cover the remaining values and then their pairs."""
    builder = TableBuilder()
    dangerous = [builder.complete(partial, use_expensive=False) for partial in DANGEROUS]
    further = []
    for column, value in all_values():
        if (column, value) not in builder.covered_values:
            further.append(builder.complete({column: value}, use_expensive=False))

    for pair in combinations(all_values(), 2):
        partial = dict(pair)
        has_two_columns = len(partial) == 2
        if has_two_columns and can_run(partial) and frozenset(pair) not in builder.covered_pairs:
            further.append(builder.complete(partial, use_expensive=True))
    return dangerous, further


DANGEROUS_CASES, FURTHER_CASES = build_table()
CASES = DANGEROUS_CASES + FURTHER_CASES
QUICK_CASES = [case for case in DANGEROUS_CASES if EXPENSIVE.isdisjoint(case.items())]
"""`make test` runs these cases, and `make test-exhaustive` runs the others."""
REFUSED_CASES = [{column: values[0] for column, values in COLUMNS.items()} | pair for pair, _ in REFUSALS]
"""A refused case proves nothing about its other values, so it stands apart, with the first value of those columns."""
