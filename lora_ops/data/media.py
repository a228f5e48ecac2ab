"""Finds the media in a row that mlkit cannot give to a model: audio, video, and images in unknown places.

A reply about a picture that the model never sees would teach it to make things up, so such a row is refused.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from lora_ops.data.records import InvalidRow, column_key
from mlkit_core.spelling import flag
from mlkit_core.text import shortened

# These match keys as `column_key` spells them, such as image, images, image_url, rejected_videos and image_2.
_MEDIA_KEY = re.compile(
    r"(chosen|rejected|decoded|input|query|question|source)?"
    r"(image|img|picture|photo|screenshot|video|audio|wav|pixelvalue)s?"
    r"(url|uri|path|file|filename|filepath|link|list|data|bytes|base64|b64|frame)?s?\d*"
)
_MEDIA_TYPE = re.compile("image|audio|video", re.IGNORECASE)
_MEDIA_FILE = re.compile(r"\.(jpe?g|png|gif|webp|bmp|tiff?|heic|wav|mp3|flac|ogg|m4a|mp4|mov|avi|mkv|webm)\Z", re.I)
_MEDIA_BYTES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF", b"fLaC", b"OggS", b"ID3")
"""JPEG, PNG, GIF, WAV or WebP, FLAC, Ogg and MP3 files begin with these bytes."""
_ENCODED_MEDIA = ("data:image/", "data:audio/", "data:video/", "/9j/4", "iVBORw0KGgo")
"""A data URL begins with one of the first three, and a JPEG or a PNG in base64 with the last two."""
_PROVENANCE_KEYS = ("id", "url", "source", "title")
"""These say where a text came from, so a file name in them is not an attachment."""
_NO_VALUE = ("", "[]", "{}", "null", "none", "nan", "n/a", "false", "true", "no", "yes", "0")

# <image>, <video> and <audio> are also tags of HTML and SVG, so they count only where datasets put a placeholder.
_PLACEHOLDER = re.compile(
    r"\A\s*<image>"  # at the start of the prompt
    r"|\A\s*<(?:video|audio)>(?! )"
    r"|^<(?:image|video|audio)>$"  # on a line of its own
    r"|(?<=[.?!:])\s?<image>\s*\Z"  # after the last sentence
    r"|<img>[^<>\s]+\.\w+</img>"  # around a file's name
    r"|<\|(?:image|video|audio)(?:_pad|_\d+)?\|>|<start_of_image>"  # a model's special token
    r"|\]\(data:image/\w+;base64,"  # an image in Markdown that holds its own bytes
    r"|(?:\A\[|\}, ?)\{.type.: ?.(?:image|image_url|input_image).,",  # a list of parts that was turned into text
    re.MULTILINE,
)
_CLOSING_TAG = re.compile(r"</(?:image|video|audio)>")


def media_problem(evidence: str) -> str:
    """Return the clause that refuses a row with media. `evidence` says where it was found."""
    return f"the row has an image, audio or video ({evidence}), which mlkit cannot use in that form"


@lru_cache(maxsize=1024)
def is_media_key(key: str) -> bool:
    """Return whether a name, as `column_key` spells it, is one under which datasets store media."""
    return bool(_MEDIA_KEY.fullmatch(key))


def refuse_media_columns(unused_columns: Mapping[str, Any]) -> None:
    """Refuse a row if a column that is not read as text holds media, going by its name or by its value."""
    for name, value in unused_columns.items():
        key = column_key(name)
        is_named_for_media = is_media_key(key) and has_content(value)
        if is_named_for_media or (key not in _PROVENANCE_KEYS and is_media(value)):
            problem = media_problem(f"in its column {name}")
            raise InvalidRow(
                f"{problem}. An image needs a column called `image` or `images`, and a prompt, "
                f"which {flag('--prompt-column')} can make of the image itself. Remove a column that no reply needs"
            )


def refuse_media_keys(fields: Mapping[str, Any]) -> None:
    """Refuse a message, or a part of its content, that is media or has media attached."""
    kind = fields.get("type")
    if isinstance(kind, str) and _MEDIA_TYPE.search(kind):
        raise InvalidRow(media_problem(f"a part of type {shortened(kind)}"))
    for name, value in fields.items():
        if is_media_key(column_key(name)) and has_content(value):
            raise InvalidRow(media_problem(f"under the key {name}"))


def refuse_media_placeholders(prompt: str) -> None:
    """Refuse a text that marks a place for media, as LLaVA's data does, which none of the row's images has filled."""
    if "<" not in prompt and "image" not in prompt:  # This spares most prompts the slower search.
        return
    placeholder = _PLACEHOLDER.search(prompt)
    if placeholder and not _CLOSING_TAG.search(prompt):
        raise InvalidRow(
            f"its prompt has the placeholder {shortened(placeholder[0].strip())}, "
            "and the row has no image, audio or video that mlkit can put there"
        )


def has_content(value: Any) -> bool:
    """Tell a real attachment from the empty value that a text-only row has in the same column."""
    if isinstance(value, str):
        return value.strip().lower() not in _NO_VALUE
    if isinstance(value, dict):
        return any(map(has_content, value.values()))
    if isinstance(value, list):
        # A list of floats is taken for samples or pixels.
        return any(isinstance(item, float) or has_content(item) for item in value)
    return value is not None and not isinstance(value, int | float)


def is_media(value: Any) -> bool:
    """Return whether a value is media or holds some: a file's name, its bytes, or a decoded image or sound."""
    if isinstance(value, str):
        is_file_name = "\n" not in value and bool(_MEDIA_FILE.search(value[-6:]))
        return is_file_name or value.startswith(_ENCODED_MEDIA)
    if isinstance(value, bytes):
        return value.startswith(_MEDIA_BYTES)
    if isinstance(value, dict):
        # The datasets library stores an image under bytes or path, and a sound with its sampling rate.
        keys = [key for key in value if key in ("bytes", "path") or is_media_key(column_key(str(key)))]
        return "sampling_rate" in value or any(is_media(value[key]) for key in keys)
    if isinstance(value, list):
        return any(map(is_media, value))
    return type(value).__module__.startswith(("PIL.", "torchcodec.", "datasets.features."))
