"""Tables and CSV."""

import csv
import io
import json
import shutil
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import singledispatch
from typing import Any

from clearml_ops.domain.conditions import Verdict
from mlkit_core.operation import Result
from mlkit_core.page import Page
from mlkit_core.text import printable, shortened
from mlkit_core.units import counted, format_bytes, format_duration

NARROWEST_COLUMN = 14


@singledispatch
def render(result: Result) -> str:
    return field_table(result)


@singledispatch
def render_rest(result: Result) -> str:
    """What is left to show of a result whose text was streamed."""
    return ""


@singledispatch
def rows_of(result: Result) -> list[list[Any]]:
    """A header and rows with every value in full, for CSV."""
    raise NotImplementedError


@singledispatch
def render_jsonl(result: Result) -> str:
    raise NotImplementedError


def formats_of(result_type: type[Result]) -> list[str]:
    """What --format offers besides the table."""
    views: dict[str, Any] = {"csv": rows_of, "jsonl": render_jsonl}
    return [name for name, view in views.items() if view.dispatch(result_type) is not view.dispatch(object)]


def render_as(result: Result, form: str | None) -> str:
    return render_csv(result) if form == "csv" else render_jsonl(result) if form == "jsonl" else render(result)


def records(items: Sequence[Result], columns: Sequence[str]) -> list[list[Any]]:
    return [list(columns), *([getattr(item, name) for name in columns] for item in items)]


def paged(page: Page[Any], noun: str, rows: str, place: str = "") -> str:
    share = f"{len(page.items):,} of " if len(page.items) < page.total else ""
    more = f" More: --cursor {page.next_cursor} or --all" if page.next_cursor else ""
    footer = f"{share}{counted(page.total, noun)}{place}.{more}"
    return f"{rows}\n\n{footer}" if page.items else footer


def render_csv(result: Result) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_csv_cell, row) for row in rows_of(result))
    return text.getvalue().removesuffix("\n")


def field_table(result: Result) -> str:
    """The result's values, a line each. A field's reason stands beside it, and warnings were shown already."""
    fields = {name: value for name, value in result if name != "warnings" and _fits_a_line(value)}
    rows: list[tuple[str, str]] = []
    for name, value in fields.items():
        if name.removesuffix("_reason") not in fields.keys() - {name}:
            reason = f" ({fields[f'{name}_reason']})" if f"{name}_reason" in fields else ""
            show = (
                format_bytes if name.endswith("_bytes") else format_duration if name.endswith("seconds_left") else cell
            )
            label = name.replace("_bytes", "_memory").replace("seconds_left", "time_left").replace("_", " ")
            rows += (
                (label if not index else "", line) for index, line in enumerate((show(value) + reason).split("\n"))
            )
    return table(rows)


def table(rows: Iterable[Sequence[Any]], headers: Sequence[str] = (), shrink: Sequence[int] = ()) -> str:
    """On a terminal, the columns in `shrink` are cut to make the table fit."""
    from tabulate import tabulate
    from wcwidth import wcswidth

    cells = [
        [printable(cell(value)).replace("\n", "\\n").replace("\t", " ") for value in row]
        for row in ([headers] if headers else []) + list(rows)
    ]
    if shrink and cells and sys.stdout.isatty():
        widths = [max(map(wcswidth, column)) for column in zip(*cells, strict=True)]
        while sum(widths) + 2 * len(widths) > shutil.get_terminal_size().columns + 1:
            if widths[widest := max(shrink, key=widths.__getitem__)] <= NARROWEST_COLUMN:
                break
            widths[widest] -= 1
        cells = [[_narrowed(text, width) for text, width in zip(row, widths, strict=True)] for row in cells]
    return tabulate(cells, tablefmt="plain", disable_numparse=True)


def verdicts(checks: Iterable[Verdict]) -> str:
    return table(
        ("pass" if each.passed else "FAIL", each.condition, each.reason or f"{each.value:.8g} against {each.bound:.8g}")
        for each in checks
    )


def _narrowed(text: str, width: int) -> str:
    """A path keeps its end, which is what tells it from others."""
    from wcwidth import wcswidth

    for length in range(width, 1, -1):  # a character may be two columns wide
        cut = shortened(text[::-1], length)[::-1] if text.startswith("/") else shortened(text, length)
        if wcswidth(cut) <= width:
            return cut
    return text[:width]


def cell(value: Any) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.5g}"
        case int():
            return f"{value:,}"
        case datetime():
            return f"{value.astimezone():%Y-%m-%d %H:%M}"
        case list():
            return ", ".join(map(cell, value))
        case dict():
            return ", ".join(f"{key} {cell(item)}" for key, item in value.items())
    return str(value)


def literal(value: Any) -> str:
    """A stored value with its type showing: "007" is not 7."""
    return json.dumps(value, ensure_ascii=False, default=str)


def _fits_a_line(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return value not in (None, "", [], {}) and not isinstance(first, Result)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, list | dict | bool):
        return literal(value)
    if isinstance(value, str):
        # A spreadsheet would run a cell that opens like a formula.
        looks_like_formula = value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\n"))
        return f"'{printable(value)}" if looks_like_formula else printable(value)
    return value
