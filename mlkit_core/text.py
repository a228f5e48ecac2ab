"""Text from users and servers, made safe to show."""

import hashlib
import json
import re
from pathlib import Path

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would act on. Newlines and tabs stay."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def shortened(text: str, limit: int = 60) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def decode_text(content: bytes, errors: str = "strict") -> str:
    """A small file in any Unicode encoding, with or without a byte-order mark."""
    return content.decode(json.detect_encoding(content), errors)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_of(text: str) -> str:
    """A name for the text that is safe in a path or an id."""
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:32]
