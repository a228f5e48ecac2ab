"""A data file's bytes as text."""

import io
import re
from collections.abc import Callable

import chardet

from mlkit_core.errors import BadInput

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_WINDOWS = tuple(f"cp{number}" for number in (874, *range(1250, 1259)))
_EAST_ASIAN = ("cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949")


def open_text(content: bytes, name: str, encoding: str | None, warn: Callable[[str], None]) -> io.TextIOWrapper:
    """Any encoding but Unicode that was not named is announced, because it is a guess."""
    chosen = encoding or _detect(content)
    try:
        text = content.decode(chosen)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(chosen, errors="replace").count("\n") + 1
        hint = "Give a text file or Parquet. Save text as UTF-8, or name its encoding, such as --encoding cp1251."
        raise BadInput("unknown_encoding", f"{name}, line {line}: the text is not valid {chosen}.", hint) from None
    if not encoding and chosen not in _UNICODE and (first := re.search(r"[^\0-\x7f]", text)):
        example = " ".join(text[max(0, first.start() - 10) : first.end() + 10].split())
        warn(f"{name} is not Unicode, and was read as {chosen}, as in “{example}”. If that is wrong, use --encoding.")
    # Universal newlines: a line break inside a cell is "\n" however the file was saved.
    return io.TextIOWrapper(io.BytesIO(content), chosen)


def _detect(content: bytes) -> str:
    candidates = (*_UNICODE, *_WINDOWS, *_EAST_ASIAN)
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=candidates, compat_names=False)
    return found["encoding"] or "utf-8"
