"""Results as people read them."""

from functools import singledispatch
from typing import Any

import click
from tabulate import tabulate

from lora_ops.results import InspectResult, Sample
from mlkit_core.operation import Result
from mlkit_core.text import printable
from mlkit_core.units import format_bytes

from .output import uses_colour

BAR_WIDTH = 40
NOTES_SHOWN = 10
CONTEXT_SHOWN = 600
"""The characters shown of a long stretch that is not supervised."""


@singledispatch
def render(result: Result) -> str:
    return field_table(result)


@render.register
def _inspection(result: InspectResult) -> str:
    tallest = max(each.rows for each in result.lengths)
    bars = [
        (f"{each.min_tokens:,}-{each.max_tokens:,}", f"{each.rows:,}", "█" * -(-BAR_WIDTH * each.rows // tallest))
        for each in result.lengths
    ]
    sections = [field_table(result), _table(bars, ("tokens", "rows", ""), align=("right", "right", "left"))]
    if notes := result.row_notes[:NOTES_SHOWN]:
        rows = [(note.row, note.kind.replace("_", " "), note.reason) for note in notes]
        more = "\n--json lists more of them." if len(result.row_notes) > len(notes) else ""
        sections.append(_table(rows, ("row", "what", "why")) + more)
    return "\n\n".join([*sections, *map(_sample, result.samples)])


def field_table(result: Result) -> str:
    """The result's single values, a line each. A field's reason stands beside it, and warnings were shown already."""
    fields = {name: value for name, value in result if value is not None and not isinstance(value, list)}
    rows = []
    for name, value in fields.items():
        if name.removesuffix("_reason") in fields.keys() - {name}:
            continue
        reason = f" ({fields[f'{name}_reason']})" if f"{name}_reason" in fields else ""
        label = name.replace("_bytes", "_memory").replace("_", " ")
        rows.append((label, (format_bytes(value) if name.endswith("_bytes") else _cell(value)) + reason))
    return _table(rows)


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _table(rows: list[Any], headers: tuple[str, ...] = (), align: tuple[str, ...] | None = None) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    return tabulate(cells, headers, tablefmt="plain", disable_numparse=True, colalign=align)


def _sample(sample: Sample) -> str:
    legend = "in green" if uses_colour() else "in ⟦ ⟧"
    parts = [click.style(f"{sample.row}: {sample.tokens:,} tokens, supervised text {legend}\n", bold=True)]
    for segment in sample.segments:
        text = printable(segment.text)
        if segment.supervised:
            parts.append(click.style(text, fg="green") if uses_colour() else f"⟦{text}⟧")
        elif len(text) > CONTEXT_SHOWN:
            half = CONTEXT_SHOWN // 2
            parts.append(f"{text[:half]} [… {len(text) - CONTEXT_SHOWN:,} characters …] {text[-half:]}")
        else:
            parts.append(text)
    return "".join(parts).rstrip("\n")
