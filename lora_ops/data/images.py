"""Finds an image in a file, a data URI or a cell of bytes, and decodes it as a person would see it.

A message holds its images under the key "images", and its text has `MARK` where each of them belongs. They begin as
`ImageSource`s, and become `Image`s once they have been decoded.
"""

import base64
import binascii
import hashlib
import io
import re
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from lora_ops.data.records import InvalidRow, describe_type
from mlkit_core.confinement import permitted
from mlkit_core.errors import first_line
from mlkit_core.text import shortened
from mlkit_core.units import format_bytes

if TYPE_CHECKING:
    import PIL.Image

MARK = "<image>"
MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 64 * 2**20
IMAGE_SUFFIX = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|avif)\Z", re.IGNORECASE)
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_EXIF_ORIENTATION = 0x0112
_BARE_BASE64 = ("/9j/4", "iVBORw0KGgo")
"""A JPEG and a PNG begin with these in base64."""

Size = tuple[int, int]
"""This is a width and a height, in pixels."""


@dataclass(frozen=True)
class ImageSource:
    """Says where an image's encoded bytes are: in a file, or in the row itself."""

    path: str | None = None
    """This is the path as the row gives it."""
    content: bytes | None = field(default=None, repr=False)
    data_file: str = ""
    """A relative path starts in this file's folder, or else in the working folder."""

    @classmethod
    def of(cls, value: Any) -> Self:
        """Take a path, a data URI, bytes, or an image as the datasets library stores or decodes it."""
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("data") or value.get("path") or value.get("url")
        if isinstance(value, bytes):
            return cls(content=value)
        if type(value).__module__.startswith("PIL."):
            encoded = io.BytesIO()
            _in_rgb(value).save(encoded, "PNG", compress_level=1)
            return cls(content=encoded.getvalue())
        if not isinstance(value, str) or not value.strip():
            raise InvalidRow(f"an image is {describe_type(value)}, and neither a path, a data URI nor bytes")
        text = value.strip()
        if text.startswith(("data:", *_BARE_BASE64)):
            return cls(content=_from_base64(text.rpartition(",")[2]))
        if re.match(r"(?!file:)\w+://", text):
            raise InvalidRow(
                f"the image {shortened(text, 100)} is a URL, and mlkit fetches no image. "
                "Download it, and give its path or a data URI"
            )
        return cls(path=text.removeprefix("file://").replace("\\", "/"))  # Windows writes backslashes.

    @property
    def name(self) -> str:
        return shortened(self.path, 100) if self.path else f"of {format_bytes(len(self.content or b''))}"

    @property
    def has_relative_path(self) -> bool:
        return self.path is not None and not self.path.startswith(("/", "~"))

    @property
    def file(self) -> Path | None:
        if self.path is None:
            return None
        return permitted(Path(self.data_file).parent / self.path if self.has_relative_path else self.path).absolute()

    def read(self) -> bytes:
        """Return the encoded image."""
        file = self.file
        try:
            if file and not file.is_file():
                raise InvalidRow(f"its image is missing: there is no file {shortened(str(file), 200)}")
            if (file.stat().st_size if file else len(self.content or b"")) > MAX_FILE_BYTES:
                raise InvalidRow(f"the image {self.name} is larger than the limit of {format_bytes(MAX_FILE_BYTES)}")
            return file.read_bytes() if file else self.content or b""
        except OSError as error:
            raise InvalidRow(f"the image {self.name} cannot be read ({error.strerror})") from None

    def data_uri(self) -> str:
        content = self.read()
        with _opened(content, self.name) as picture:
            kind = "jpeg" if picture.format == "MPO" else str(picture.format).lower()  # Phones write MPO as .jpg.
        return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


class ImageLayout(NamedTuple):
    """Says how one model's prompt spells an image of one size."""

    mark: str
    """The chat template writes this token for an image."""
    text: str
    """The model's processor replaces the mark by this."""
    placeholder_id: int
    placeholder_count: int
    """The text has this many placeholder tokens, each of which stands for one of the image's features."""
    token_count: int
    """This also counts the markup around the placeholders."""


@dataclass(frozen=True)
class Image:
    """Describes an image that is known to be readable. Its pixels are not kept."""

    source: ImageSource
    digest: str
    """This is the SHA-256 of the encoded bytes."""
    size: Size
    """This is the size as a person sees it, after any rotation."""
    max_side: int | None
    """The model is given the image with no side longer than this."""
    layout: ImageLayout | None = field(default=None, repr=False)
    """An image for an endpoint has none."""

    @classmethod
    def read(cls, source: ImageSource, max_side: int | None) -> Self:
        content = source.read()
        return cls(source, hashlib.sha256(content).hexdigest(), _decode(content, source.name).size, max_side)

    @cached_property
    def key(self) -> int:
        """Return the number by which token ids name this image. It follows from all that the model sees of it."""
        from lora_ops.data.image_tokens import KEY_BITS

        as_seen = f"{self.digest} {self.max_side} {self.layout}"
        return int.from_bytes(hashlib.sha256(as_seen.encode()).digest()) % (1 << KEY_BITS)

    @property
    def reduced_size(self) -> Size:
        width, height = self.size
        scale = min(1, (self.max_side or max(self.size)) / max(self.size))
        return max(1, round(width * scale)), max(1, round(height * scale))

    def pixels(self) -> "PIL.Image.Image":
        """Decode the image again, in RGB and at its reduced size."""
        import PIL.Image

        content = self.source.read()
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise InvalidRow(f"the image {self.source.name} has changed since it was first read")
        return _decode(content, self.source.name).resize(self.reduced_size, PIL.Image.Resampling.LANCZOS)

    def plain_data_uri(self) -> str:
        """Return the image in a form that every server sees as mlkit does: a JPEG or a PNG that needs no correction."""
        with _opened(self.source.read(), self.source.name) as picture:
            is_upright = picture.getexif().get(_EXIF_ORIENTATION, 1) == 1
            is_plain = picture.format in ("JPEG", "PNG") and picture.mode == "RGB" and is_upright
        if is_plain:
            return self.source.data_uri()
        encoded = io.BytesIO()
        self.pixels().save(encoded, "JPEG", quality=95)
        return ImageSource(content=encoded.getvalue()).data_uri()


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except (binascii.Error, ValueError):
        raise InvalidRow("an image's data URI is not valid base64") from None


def _opened(content: bytes, name: str) -> "PIL.Image.Image":
    """Read only an image's header, and refuse one that is too large before any pixel is decoded."""
    import PIL.Image

    too_large = InvalidRow(f"the image {name} has more than the limit of {MAX_PIXELS:,} pixels")
    try:
        with warnings.catch_warnings(action="ignore"):
            picture = PIL.Image.open(io.BytesIO(content), formats=_FORMATS)
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError):
        raise InvalidRow(f"the image {name} is not in one of the formats {', '.join(_FORMATS)}") from None
    if picture.width * picture.height > MAX_PIXELS:
        raise too_large
    return picture


def _decode(content: bytes, name: str) -> "PIL.Image.Image":
    """Return an image upright and in RGB. Of an animation, that is the first frame."""
    from PIL import ImageOps

    with _opened(content, name) as picture:
        try:
            return _in_rgb(ImageOps.exif_transpose(picture))
        except (OSError, ValueError, SyntaxError, EOFError) as error:
            raise InvalidRow(f"the image {name} is broken ({first_line(error)})") from None


def _in_rgb(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """Convert to RGB. Pillow alone would clip 16-bit grey to white, and show the colours behind transparent pixels."""
    import PIL.Image

    if picture.mode in ("I", "F"):
        raise InvalidRow("an image has 32-bit pixels, whose range of brightness is unknown. Save it with 8 bits")
    if picture.mode.startswith("I;16"):
        picture = picture.convert("I").point(lambda value: value / 257).convert("L")
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
