"""Decodes the images of chats, and gives their tokens their places in a prompt's text and among its ids."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lora_ops.data.image_tokens import TokenIds, image_token_ids
from lora_ops.data.images import Image, ImageLayout, ImageSource, Size
from lora_ops.data.message_images import images_of, map_images
from lora_ops.data.messages import Conversation
from lora_ops.data.records import InvalidRow
from mlkit_core.spelling import flag

FindLayouts = Callable[[Sequence[Size], int | None], Mapping[Size, ImageLayout | str]]
"""Given some sizes and --image-size, this returns each one's layout, or a clause that says why the model refuses it."""


@dataclass
class ImageReader:
    """Turns the image sources in chats into images. Each source is decoded once, however many chats have it."""

    find_layouts: FindLayouts | None
    """An endpoint has None, since it lays the images out itself."""
    max_side: int | None
    images: dict[int, Image] = field(default_factory=dict)
    """This has each image that has been read, under its key."""
    _found: dict[ImageSource, Image | str] = field(default_factory=dict)

    def read_all(self, chats: Iterable[Conversation], on_image: Callable[[int, int], None] = lambda *_: None) -> None:
        """Decode the chats' images, and ask the model's processor about all their sizes at once."""
        sources = list(dict.fromkeys(source for chat in chats for source in images_of(chat.messages)))
        for done, source in enumerate(sources, start=1):
            try:
                self._found[source] = Image.read(source, self.max_side)
            except InvalidRow as problem:
                self._found[source] = str(problem)
            on_image(done, len(sources))
        readable = [image for image in self._found.values() if isinstance(image, Image)]
        if self.find_layouts is None or not readable:
            return
        layouts = self.find_layouts(sorted({image.reduced_size for image in readable}), self.max_side)
        for image in readable:
            layout = layouts[image.reduced_size]
            self._found[image.source] = layout if isinstance(layout, str) else replace(image, layout=layout)

    def with_images(self, chat: Conversation) -> Conversation:
        """Return one of the chats that were read with its images in place of their sources, or raise InvalidRow."""
        return map_images(chat, self._image_for)

    def _image_for(self, source: ImageSource) -> Image:
        image = self._found[source]
        if isinstance(image, str):
            raise InvalidRow(image)
        if self.images.setdefault(image.key, image).digest != image.digest:
            raise InvalidRow(f"by a rare chance, the image {source.name} has another one's key. Save it again")
        return image


def expand_marks(text: str, images: Sequence[Image]) -> str:
    """Replace the token that a chat template has written for each image by all of that image's tokens."""
    layouts = list(map(_layout_of, images))
    first, *others = text.split(layouts[0].mark)
    if len(others) > len(images):
        raise InvalidRow(f"its text spells {layouts[0].mark}, which is this model's token for an image")
    if len(others) < len(images):
        raise InvalidRow(
            f"the chat template leaves out an image. Give one that shows it with {flag('--chat-template')}"
        )
    return first + "".join(layout.text + following for layout, following in zip(layouts, others, strict=True))


def with_image_ids(token_ids: TokenIds, images: Sequence[Image]) -> TokenIds:
    """Give the placeholders in the start of a chat the ids of its images' tokens."""
    if not images:
        return token_ids
    layouts = list(map(_layout_of, images))
    places = np.flatnonzero(token_ids == layouts[0].placeholder_id)
    counts = [layout.placeholder_count for layout in layouts]
    if len(places) not in (0, *np.cumsum(counts)):
        raise InvalidRow("its text spells the token that stands for a part of an image")
    own_ids = [image_token_ids(image.key, count) for image, count in zip(images, counts, strict=True)]
    result = token_ids.astype(np.int64)
    result[places] = np.concatenate(own_ids)[: len(places)]
    return result


def _layout_of(image: Image) -> ImageLayout:
    assert image.layout is not None, "Only a local model's images are tokenized."
    return image.layout
