"""Puts a row's images into its messages, and writes such messages out again as lists of parts.

| Tool | A message has | The image is in |
|---|---|---|
| TRL | A part {"type": "image"} | The row's column `image` or `images` |
| LlamaFactory, LLaVA | <image> in its text | The same |
| Unsloth | A part {"type": "image", "image": ...} | That part |
| OpenAI | A part {"type": "image_url", "image_url": {"url": ...}} | That part |
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from lora_ops.data.images import IMAGE_SUFFIX, MARK, Image, ImageSource
from lora_ops.data.media import has_content, is_media
from lora_ops.data.messages import Conversation, Message
from lora_ops.data.records import InvalidRow, column_key, parsed
from mlkit_core.units import counted

_PART_TYPES = ("image", "image_url", "input_image")
_PART_KEYS = ("image", "image_url", "url", "path", "base64", "source")
_PART_LABELS = ("type", "detail", "index")
_IMAGE_COLUMN = re.compile(r"(image|img)s?(path|file|filename|url|bytes)?s?")
"""This matches a column's name as `column_key` spells it."""


class OpenPlace(NamedTuple):
    """Stands in a message for an image that is in the row's column."""

    number: int | None = None
    """Some of TRL's data says which of the column's images belongs here."""


def is_image_part(part: dict[str, Any]) -> bool:
    return part.get("type") in _PART_TYPES


def source_of_part(part: dict[str, Any]) -> ImageSource | OpenPlace:
    """Return the image that a part of a message holds, unless it only marks the place of one from a column."""
    image_key = next((key for key in _PART_KEYS if has_content(part.get(key))), None)
    for key, value in part.items():
        if key not in (image_key, *_PART_LABELS) and value not in (None, "", [], {}):
            raise InvalidRow(f"a part for an image also has the key {key}, which mlkit would not use. Remove it")
    return ImageSource.of(part[image_key]) if image_key else OpenPlace(part.get("index"))


def take_image_column(unused_columns: dict[str, Any]) -> list[ImageSource]:
    """Remove the row's column of images from these, and return the images."""
    names = [name for name, value in unused_columns.items() if _holds_images(name, value)]
    filled = [name for name in names if has_content(unused_columns[name])]
    if len(filled) > 1:
        raise InvalidRow(f"both {filled[0]} and {filled[1]} hold images. Keep only one of those columns")
    values = {name: unused_columns.pop(name) for name in names if name in filled or not unused_columns[name]}
    if not filled:
        return []
    value = values[filled[0]]
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parsed(value, filled[0])
    return [ImageSource.of(each) for each in (value if isinstance(value, list) else [value])]


def image_prompt(fields: Mapping[str, Any], prompt_key: str) -> dict[str, Any]:
    """Return the prompt's column if it holds images and no text, as in data for captions. Otherwise return nothing."""
    prompts = {name: value for name, value in fields.items() if column_key(name) == prompt_key}
    return {name: value for name, value in prompts.items() if _holds_images(name, value) and is_media(value)}


def _holds_images(name: str, value: Any) -> bool:
    """Tell a column of images by its name. The Hub's image folders call theirs `file_name`."""
    if name == "file_name":
        return isinstance(value, str) and bool(IMAGE_SUFFIX.search(value))
    return bool(_IMAGE_COLUMN.fullmatch(column_key(name)))


def with_column_images(chat: Conversation, column: list[ImageSource], data_file: str | None) -> Conversation:
    """Fill the marked places with the column's images. If no place is marked, they open the first prompt."""
    messages = [_with_open_places(message) for message in chat.messages] if column else list(chat.messages)
    first_prompt = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if column and not images_of(messages) and first_prompt is not None:
        message = messages[first_prompt]
        messages[first_prompt] = message | {"content": MARK * len(column) + message["content"], "images": column}
    else:
        _require_a_place_for_each(column, images_of(messages))

    remaining = iter(column)

    def filled(image: ImageSource | OpenPlace) -> ImageSource:
        return _in_data_file(next(remaining) if isinstance(image, OpenPlace) else image, data_file)

    return map_images(replace(chat, messages=messages), filled)


def _require_a_place_for_each(column: list[ImageSource], in_messages: list[ImageSource | OpenPlace]) -> None:
    places = [each for each in in_messages if isinstance(each, OpenPlace)]
    if column and in_messages and not places:
        raise InvalidRow("its messages hold images, and so does one of its columns. Keep only one of them")
    if len(places) != len(column):
        raise InvalidRow(f"its messages mark {counted(len(places), 'place')} for an image, and it has {len(column)}")
    if any(place.number not in (None, number) for number, place in enumerate(places)):
        raise InvalidRow("its parts' indices take the images in another order than their column has. Reorder that")


def _in_data_file(source: ImageSource, data_file: str | None) -> ImageSource:
    """Tell a source where its relative path starts. Data that is not on this machine has no `data_file`."""
    if data_file is None and source.has_relative_path:
        raise InvalidRow(f"the image {source.name} lies beside data that is not on this machine. Download both")
    return replace(source, data_file=data_file or "")


def _with_open_places(message: Message) -> Message:
    """Give a prompt that has the mark in its text an open place for each."""
    if "images" in message or MARK not in message["content"]:
        return message
    if message["role"] != "user":
        raise InvalidRow(f"a message of the {message['role']} has {MARK}, and only a user's message can have an image")
    return message | {"images": [OpenPlace()] * message["content"].count(MARK)}


def images_of(messages: Iterable[Message]) -> list[Any]:
    """Return the images of the messages, in order."""
    return [image for message in messages for image in message.get("images", ())]


def map_images(chat: Conversation, convert: Callable[[Any], Any]) -> Conversation:
    """Return the chat with each of its images converted, in order."""
    messages = [
        message | {"images": list(map(convert, message["images"]))} if "images" in message else message
        for message in chat.messages
    ]
    return replace(chat, messages=messages)


def texts_of(message: Message) -> list[str]:
    """Return the texts before, between and after a message's images."""
    return list(message["content"].split(MARK)) if "images" in message else [message["content"]]


def text_of(message: Message) -> str:
    """Return a message's text without the marks of its images."""
    return "".join(texts_of(message))


def as_parts(message: Message, part_for: Callable[[Image], dict[str, Any]]) -> Message:
    """Return a message whose content is a list of parts, of which `part_for` writes the images'."""

    def parts() -> Iterator[dict[str, Any]]:
        for text, image in zip(texts_of(message), [*message.get("images", ()), None], strict=True):
            if text:
                yield {"type": "text", "text": text}
            if image:
                yield part_for(image)

    others = {key: value for key, value in message.items() if key != "images"}
    return others | {"content": list(parts()) or [{"type": "text", "text": ""}]}


def for_a_file(messages: Iterable[Message]) -> list[Message]:
    """Return messages that JSON can hold, and that mlkit reads from any folder."""

    def part_for(image: Image) -> dict[str, Any]:
        return {"type": "image", "image": str(image.source.file or image.source.data_uri())}

    return [as_parts(message, part_for) if "images" in message else message for message in messages]


def for_an_endpoint(messages: Iterable[Message]) -> list[Message]:
    """Return messages that hold their images as OpenAI's API takes them."""

    def part_for(image: Image) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": image.plain_data_uri()}}

    return [as_parts(message, part_for) if "images" in message else message for message in messages]
