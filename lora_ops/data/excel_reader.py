"""Reads the first sheet of an Excel workbook as the CSV file that it would be saved as."""

import csv
import datetime
import io
from collections.abc import Callable
from typing import Any, BinaryIO

from lora_ops.data.messages import as_text
from lora_ops.data.records import list_columns
from mlkit_core.errors import BadInput, first_line


def sheet_as_csv(file: BinaryIO, name: str, warn: Callable[[str], None]) -> io.StringIO:
    import openpyxl

    text = io.StringIO()
    try:
        first, *others = openpyxl.load_workbook(file, data_only=True).worksheets
    except Exception as error:  # openpyxl raises many kinds
        message = f"{name} is a zip archive, and not a whole Excel workbook ({first_line(error)})."
        raise BadInput("unknown_container", message, "Unpack it, and give the data files in it.") from error
    csv.writer(text, lineterminator="\n").writerows(map(_cell_text, row) for row in first.iter_rows(values_only=True))
    if unread := [sheet.title for sheet in others if any(map(any, sheet.iter_rows(values_only=True)))]:
        warn(f"{name}: only its first sheet, {first.title}, was read, without {list_columns(unread)}.")
    return text


def _cell_text(value: Any) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():  # Excel has no date without a time
        value = value.date()
    return str(value) if isinstance(value, datetime.time | datetime.timedelta) else as_text(value, "a cell")
