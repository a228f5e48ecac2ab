"""Views of the `optimize` results."""

import click

from lora_ops.results import InspectResult, Sample
from mlkit_core.text import printable

from ..output import uses_colour
from .tables import field_table, render, table

BAR_WIDTH = 40
NOTES_SHOWN = 10
CONTEXT_SHOWN = 600
"""The characters shown of a long stretch that is not supervised."""


@render.register
def _inspection(result: InspectResult) -> str:
    tallest = max(each.rows for each in result.lengths)
    bars = [
        (f"{each.min_tokens:,}-{each.max_tokens:,}", f"{each.rows:,}", "█" * -(-BAR_WIDTH * each.rows // tallest))
        for each in result.lengths
    ]
    sections = [field_table(result), table(bars, ("tokens", "rows", ""))]
    if notes := result.row_notes[:NOTES_SHOWN]:
        rows = [(note.row, note.kind.replace("_", " "), note.reason) for note in notes]
        more = "\n--json lists more of them." if len(result.row_notes) > len(notes) else ""
        sections.append(table(rows, ("row", "what", "why")) + more)
    return "\n\n".join([*sections, *map(_sample, result.samples)])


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
