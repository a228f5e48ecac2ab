"""Keeps the features of images: on disk for all the rows of a run, and in memory for a conversation's few."""

import gc
import secrets
import shutil
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from weakref import WeakValueDictionary

import torch

from lora_ops.data.images import Image
from lora_ops.engine.images import ImageFeatures
from lora_ops.loading.hardware import Hardware
from lora_ops.loading.image_processor import ImageProcessor
from lora_ops.loading.pretrained import Pretrained
from lora_ops.loading.vision_tower import VisionTower, require_can_see
from mlkit_core.home import home_folder
from mlkit_core.locks import is_held, named_lock
from mlkit_core.progress import Progress
from mlkit_core.units import counted

RECENT_IMAGES = 16


@dataclass(frozen=True)
class FeatureFolder:
    """Implements `FeatureStore` with a file for each image, which every rank of a run reads."""

    folder: Path

    def __getitem__(self, key: int) -> ImageFeatures:
        return ImageFeatures(**torch.load(self.folder / f"{key}.pt", weights_only=True))

    def add(self, key: int, features: ImageFeatures) -> None:
        with (self.folder / f"{key}.pt").open("wb") as file:
            torch.save(vars(features), file)


@contextmanager
def features_on_disk(
    images: Mapping[int, Image], pretrained: Pretrained, hardware: Hardware, progress: Progress
) -> Iterator[FeatureFolder | None]:
    """Run each image through the tower once, and keep the features until the block ends. Without images, yield None.

    The tower is freed before the block, so it never takes memory beside the language model.
    """
    if not images:
        yield None
        return
    require_can_see(pretrained, hardware)
    scratch = home_folder("scratch")
    for abandoned in scratch.glob("images-*"):
        if not is_held(abandoned.name):  # Its process was killed.
            shutil.rmtree(abandoned, ignore_errors=True)
    store = FeatureFolder(scratch / f"images-{secrets.token_hex(8)}")
    with named_lock(store.folder.name):
        store.folder.mkdir()
        try:
            _fill(store, images, pretrained, hardware, progress)
            gc.collect()
            yield store
        finally:
            shutil.rmtree(store.folder, ignore_errors=True)


def _fill(
    store: FeatureFolder, images: Mapping[int, Image], pretrained: Pretrained, hardware: Hardware, progress: Progress
) -> None:
    tower = VisionTower(pretrained, hardware)
    progress.note(f"Running {counted(len(images), 'image')} through the vision tower")
    for done, (key, image) in enumerate(images.items(), start=1):
        progress.check_stop()
        store.add(key, tower.features_of(image, pretrained.image_processor))
        progress.advance(done, len(images), unit="image")


class RecentFeatures:
    """Implements `FeatureStore` for images that come one request at a time. The tower is loaded for the first."""

    def __init__(self, pretrained: Pretrained, hardware: Hardware) -> None:
        self._pretrained = pretrained
        self._hardware = hardware
        self._alive: WeakValueDictionary[int, ImageFeatures] = WeakValueDictionary()
        self._recent: OrderedDict[int, ImageFeatures] = OrderedDict()
        """The next turn of a conversation shows its images again."""

    def __getitem__(self, key: int) -> ImageFeatures:
        return self._alive[key]

    def hold(self, images: Iterable[Image], processor: ImageProcessor) -> list[ImageFeatures]:
        """Return the images' features, which stay in the store for as long as the caller keeps this list."""
        held = []
        for image in images:
            features = self._alive.get(image.key) or self._tower.features_of(image, processor)
            self._alive[image.key] = features
            self._recent[image.key] = features
            self._recent.move_to_end(image.key)
            if len(self._recent) > RECENT_IMAGES:
                self._recent.popitem(last=False)
            held.append(features)
        return held

    @cached_property
    def _tower(self) -> VisionTower:
        return VisionTower(self._pretrained, self._hardware)
