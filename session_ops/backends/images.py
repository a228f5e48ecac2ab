"""Shows the images in a conversation's messages to a model that stays loaded."""

from functools import cached_property

from lora_ops.chat.images import ImageReader
from lora_ops.data.message_images import OpenPlace, images_of
from lora_ops.data.messages import Conversation
from lora_ops.data.records import InvalidRow
from lora_ops.engine.images import ImageFeatures
from lora_ops.loading.feature_stores import RecentFeatures
from lora_ops.loading.hardware import Hardware
from lora_ops.loading.pretrained import Pretrained
from lora_ops.loading.vision_tower import require_can_see


class ChatImages:
    """Reads images as one adapter was trained to see them. Several adapters may share the `store`."""

    def __init__(self, pretrained: Pretrained, hardware: Hardware, store: RecentFeatures) -> None:
        self._pretrained = pretrained
        self._hardware = hardware
        self._store = store

    def read(self, chat: Conversation, image_size: int | None) -> Conversation:
        """Return the chat with its images decoded, or raise InvalidRow. Each must be in the message, as a data URI."""
        sources = images_of(chat.messages)
        if not sources:
            return chat
        if any(isinstance(source, OpenPlace) or source.path for source in sources):
            raise InvalidRow("an image is not given as a data URI")
        reader = ImageReader(self._pretrained.image_layouts, image_size or self._pretrained.image_size)
        reader.read_all([chat])
        return reader.with_images(chat)

    def features_for(self, chat: Conversation) -> list[ImageFeatures]:
        """Run the images of a chat that has been read through the tower. Keep the result until the reply has ended."""
        images = images_of(chat.messages)
        return self._store.hold(images, self._checked_model.image_processor) if images else []

    @cached_property
    def _checked_model(self) -> Pretrained:
        require_can_see(self._pretrained, self._hardware)
        return self._pretrained
