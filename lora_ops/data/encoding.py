"""Which text encoding a file is in."""

import codecs
import re
from collections.abc import Callable
from typing import BinaryIO

from mlkit_core.errors import BadInput

BLOCK = 2**20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
# Read as Windows-1252, other alphabets turn into long runs of accents, or into symbols inside words.
_SYMBOLS = r"\xa1-\xac\xaf\xb1-\xb3\xb6\xb8\xb9\xbc-\xbf\u0178\u0192\u02c6\u2021"
_NOT_WESTERN = re.compile(rf"[\xc0-\xff{_SYMBOLS}]{{4}}|[A-Za-z\xc0-\xff][{_SYMBOLS}][a-z\xe0-\xff]")


def choose_encoding(file: BinaryIO, name: str, given: str | None, warn: Callable[[str], None]) -> str:
    """An encoding that decodes the whole of `file`. Windows-1252 is the only guess, and it is announced."""
    file.seek(0)
    start = file.read(BLOCK)
    certain = given or _evident_encoding(start)
    if not certain and b"\0" in start:
        hint = "Save it as JSONL, JSON, CSV, TSV or Parquet."
        raise BadInput("unknown_container", f"{name} is not a text file.", hint)
    failure = _first_undecodable_line(file, certain or "utf-8")
    if failure is None:
        return certain or "utf-8"
    if not certain and (example := _western_example(file)):
        warn(f"{name} is not UTF-8, and was read as Windows-1252, as in “{example}”. If that is wrong, use --encoding.")
        return "cp1252"
    raise BadInput(
        "unknown_encoding",
        f"{name}, line {failure}: the text is not valid {certain or 'utf-8'}.",
        "Save the file as UTF-8, or name its encoding, such as --encoding cp1251.",
    )


def _evident_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # Every format opens with ASCII, whose other byte in UTF-16 is zero.
    if re.match(rb"(?:[\t-~]\0){4}", start):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(?:\0[\t-~]){4}", start) else None


def _first_undecodable_line(file: BinaryIO, encoding: str) -> int | None:
    file.seek(0)
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        while block := file.read(BLOCK):
            line += decoder.decode(block).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].decode(encoding, errors="replace").count("\n")
    except UnicodeError:  # UTF-16 without the mark that tells its byte order
        return line
    return None


def _western_example(file: BinaryIO) -> str | None:
    """A word with a non-ASCII character, if the whole file reads well as Windows-1252."""
    file.seek(0)
    example, readable, unreadable = None, 0, 0
    while block := file.read(BLOCK):
        text = block.decode("cp1252", errors="replace")
        if "\ufffd" in text or _NOT_WESTERN.search(text):
            return None
        example = example or re.search(r"\w{0,15}[^\0-\x7f]\w{0,15}", text)
        as_utf8 = block.decode(errors="replace")
        unreadable += as_utf8.count("\ufffd")
        readable += len(re.findall(r"[^\0-\x7f\ufffd]", as_utf8))
    # More than a chance share of valid UTF-8 means a damaged or mixed file, which no one encoding reads.
    return example[0] if example and readable * 50 <= unreadable else None
