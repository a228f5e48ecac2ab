"""Says how a vision model's processor and forward pass differ from the usual ones."""

from typing import NamedTuple


class VisionSpec(NamedTuple):
    token_types_argument: str = "mm_token_type_ids"
    """By this argument, transformers' forward pass is told which tokens are an image's."""
    has_fixed_token_count: bool = False
    """If this is true, every image takes the same number of tokens, whatever its size."""
    processor_imports: str | None = None
    """transformers refuses to load the processor without this library, although images do not need it."""


_UNUSUAL = {
    "gemma3": VisionSpec(token_types_argument="token_type_ids", has_fixed_token_count=True),
    "llava": VisionSpec(has_fixed_token_count=True),
    "mistral3": VisionSpec(processor_imports="torchvision"),
    "smolvlm": VisionSpec(processor_imports="num2words"),
}


def vision_spec(model_type: str) -> VisionSpec:
    return _UNUSUAL.get(model_type, VisionSpec())
