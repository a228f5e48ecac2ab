"""Runs a model's own processor on images: to learn how a prompt spells them, and to make the vision tower's inputs."""

import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lora_ops.architectures.vision import vision_spec
from lora_ops.data.image_tokens import MAX_IMAGE_TOKENS
from lora_ops.data.images import Image, ImageLayout, Size
from lora_ops.overrides import overriding
from mlkit_core.errors import BadInput, first_line
from mlkit_core.process import Channel, Child
from mlkit_core.progress import Progress

if TYPE_CHECKING:
    import PIL.Image

_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)
"""Gemma 4's processor scales every image to one of these numbers of tokens."""
_ONE_AT_A_TIME = threading.RLock()
"""A server calls a processor from two threads, which its tokenizer does not allow."""


@dataclass(frozen=True, kw_only=True)
class ImageProcessor:
    """Names a model's processor, and loads it at its first use."""

    source: str
    """This is a Hub id or a folder."""
    revision: str | None
    trust_remote_code: bool
    model_type: str
    placeholder_id: int

    def layouts(self, sizes: Sequence[Size], max_side: int | None) -> dict[Size, ImageLayout | str]:
        """Return the layout of an image of each size, or a clause that says why the model cannot take it."""
        if sys.modules.get("torch", True) is not None:
            return {size: self._layout(size, max_side) for size in sizes}
        # This process has blocked the import of torch, which some processors need.
        with Child(__name__, [asdict(self), sizes, max_side]) as child:
            found = child.result(Progress())
        return dict(zip(sizes, (each if isinstance(each, str) else ImageLayout(*each) for each in found), strict=True))

    def inputs_for(self, image: Image) -> dict[str, Any]:
        """Return all that the processor makes of an image, as tensors."""
        return self._process(image.pixels(), image.max_side, "pt")

    def size_settings(self, max_side: int | None) -> dict[str, Any]:
        """Return the settings that keep the processor from enlarging an image again, once it has been reduced."""
        processor = self._processor.image_processor
        if max_side and hasattr(processor, "max_image_size"):  # SmolVLM's scales the longest side to a fixed length.
            return {"size": {"longest_edge": min(max_side, processor.size["longest_edge"])}}
        if max_side and hasattr(processor, "max_soft_tokens"):
            needed = (max_side / (processor.patch_size * processor.pooling_kernel_size)) ** 2
            enough = [budget for budget in _TOKEN_BUDGETS if budget >= needed]
            return {"max_soft_tokens": min([*enough, processor.max_soft_tokens])}
        return {}

    def _layout(self, size: Size, max_side: int | None) -> ImageLayout | str:
        import PIL.Image

        refusal = f"the model cannot take an image of {size[0]} x {size[1]} pixels"
        with _ONE_AT_A_TIME:
            processor = self._processor
            try:
                inputs = self._process(PIL.Image.new("RGB", size, "grey"), max_side, "np")
            except (ValueError, IndexError, ZeroDivisionError) as error:
                return f"{refusal} ({first_line(error)})"
            token_ids = inputs["input_ids"][0].tolist()
            text = processor.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
        if "token_type_ids" in inputs and vision_spec(self.model_type).token_types_argument != "token_type_ids":
            return f"mlkit does not know how the {self.model_type} architecture attends to an image"
        count = token_ids.count(self.placeholder_id)
        if not 0 < count <= MAX_IMAGE_TOKENS:
            return f"{refusal}, which would have {count:,} tokens"
        return ImageLayout(processor.image_token, text, self.placeholder_id, count, len(token_ids))

    def _process(self, pixels: "PIL.Image.Image", max_side: int | None, tensor_type: str) -> dict[str, Any]:
        with _ONE_AT_A_TIME:
            processor = self._processor
            options = self.size_settings(max_side) | {"add_special_tokens": False, "return_tensors": tensor_type}
            return dict(processor(text=[processor.image_token], images=[[pixels]], **options))

    @cached_property
    def _processor(self) -> Any:
        """Load the processor on Pillow, without its parts for video and audio, which need further libraries."""
        from transformers import AutoProcessor, ProcessorMixin

        absent = "absent"  # A processor loads any part that it is given as None.
        needless_library = vision_spec(self.model_type).processor_imports
        loader = _pixtral_processor_class() if needless_library == "torchvision" else AutoProcessor
        with ExitStack() as stack:
            stack.enter_context(overriding(ProcessorMixin, check_argument_for_proper_class=lambda *_: None))
            if needless_library == "num2words":
                from transformers.models.smolvlm import processing_smolvlm

                stack.enter_context(overriding(processing_smolvlm, num2words=absent))
            try:
                processor = loader.from_pretrained(
                    self.source,
                    revision=self.revision,
                    trust_remote_code=self.trust_remote_code,
                    backend="pil",
                    video_processor=absent,
                    feature_extractor=absent,
                )
            except Exception as error:  # transformers and the Hub raise many kinds.
                raise self._unusable(first_line(error)) from error
        if not (hasattr(processor, "image_processor") and hasattr(processor, "image_token")):
            raise self._unusable("it has no processor that gives an image a place in the text")
        return processor

    def _unusable(self, reason: str) -> BadInput:
        message = f"Cannot load the image processor of {self.source}: {reason}."
        return BadInput(
            "bad_model", message, "Give a model with its preprocessor_config.json or processor_config.json."
        )


def _pixtral_processor_class() -> Any:
    """Import Mistral 3's processor without torchvision, whose module it needs for a function that Pillow's has too."""
    from transformers.models.pixtral import image_processing_pil_pixtral

    package = "transformers.models.pixtral"
    needs_torchvision = f"{package}.image_processing_pixtral"
    stand_in = sys.modules.setdefault(needs_torchvision, image_processing_pil_pixtral)
    try:
        return import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        if stand_in is image_processing_pil_pixtral:
            del sys.modules[needs_torchvision]


def main(arguments: tuple[dict[str, Any], list[list[int]], int | None], channel: Channel) -> list[ImageLayout | str]:
    """Return the layouts for a parent that cannot import torch. This is the child process's entry point."""
    fields, sizes, max_side = arguments
    return list(ImageProcessor(**fields).layouts([(width, height) for width, height in sizes], max_side).values())
