"""Uses the settings that an adapter was trained with as the defaults of the commands that load it later."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from lora_ops.architectures.vision import vision_spec
from lora_ops.chat.dataset import DataConfig
from lora_ops.chat.template_files import read_template
from lora_ops.choices import Quantization
from lora_ops.evaluation.function_names import functions_in, metrics_in
from lora_ops.evaluation.metrics import compares_with_answers
from lora_ops.launch.settings import DataOptions
from lora_ops.loading.adapter_files import Adapter
from lora_ops.loading.pretrained import Pretrained
from mlkit_core.operation import Request
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def quantization_for(request: Request, adapter: Adapter | None, progress: Progress) -> Quantization:
    """Return the quantization that the request sets, or else the one that the adapter was trained with."""
    given: Quantization | None = request.model_dump(exclude_unset=True).get("quantize")
    recorded: Quantization | None = adapter.settings.get("quantize") if adapter else None
    report_quantization(given, adapter, progress)
    return given or recorded or "none"


def report_quantization(given: Quantization | None, adapter: Adapter | None, progress: Progress) -> None:
    """Say that the adapter's quantization is used, or warn if another was given.

    An adapter learns to make up for the rounding of the weights that it is trained on, so it scores differently on
    other weights.
    """
    recorded = adapter.settings.get("quantize") if adapter else None
    if given and recorded and given != recorded:
        progress.warn(
            f"The adapter was trained with {flag('--quantize', recorded)}, so with {given} its results will differ."
        )
    elif not given and recorded == "nf4":
        progress.note(f"Using {flag('--quantize', 'nf4')}, which the adapter was trained with")


def system_for(given: str | None, adapter: Adapter | None, progress: Progress) -> str | None:
    """Return the given system prompt, or else the one that the adapter was trained with."""
    recorded: str | None = adapter.settings.get("system") if adapter else None
    report_system_prompt(given, adapter, progress)
    return given or recorded


def report_system_prompt(given: str | None, adapter: Adapter | None, progress: Progress) -> None:
    """Say that the adapter's system prompt is used, if it has one and no other was given."""
    if adapter and adapter.settings.get("system") and not given:
        progress.note("Using the system prompt that the adapter was trained with")


def columns_for(options: DataOptions, pretrained: Pretrained) -> DataConfig:
    """Return a config that is enough to read rows but not to tokenize them. It does not load the model's config."""
    recorded = pretrained.recorded
    trained_columns = (recorded.get("prompt_column"), recorded.get("response_column"))
    return options.pick(DataConfig, trained_columns=trained_columns)


def with_columns_for_scores(config: DataConfig, scores: Sequence[str]) -> DataConfig:
    """Return the config, told which columns these rewards or metrics will read."""
    has_functions = bool(functions_in(scores))
    needs_answers = compares_with_answers(metrics_in(scores))
    return replace(config, needs_answers=needs_answers, kept_columns="all" if has_functions else "none")


def data_config(options: DataOptions, pretrained: Pretrained, progress: Progress) -> DataConfig:
    """Return the config to tokenize rows with. Its system prompt and thinking mode default to the adapter's."""
    trained_thinking = pretrained.recorded.get("thinking", "auto")
    thinking = trained_thinking if options.thinking == "auto" else options.thinking
    if trained_thinking not in ("auto", thinking):
        progress.warn(
            f"The adapter was trained with {flag('--thinking', trained_thinking)}, "
            "so these prompts differ from the ones that it was trained on."
        )
    return replace(
        columns_for(options, pretrained),
        max_positions=pretrained.spec.max_positions,
        system=system_for(options.system, pretrained.adapter, progress),
        thinking=thinking,
        image_size=image_size_for(options.image_size, pretrained, progress),
        image_layouts=pretrained.image_layouts,
    )


def image_size_for(given: int | None, pretrained: Pretrained, progress: Progress) -> int | None:
    """Return the given image size, or else the one that the adapter was trained with."""
    recorded = pretrained.image_size
    if given and recorded and given != recorded:
        progress.warn(f"The adapter was trained with {flag('--image-size', recorded)}, so its results will differ.")
    if given and not pretrained.spec.multimodal:
        progress.warn(f"{flag('--image-size')} was not used, because the model takes no images.")
    elif given and vision_spec(pretrained.config.model_type).has_fixed_token_count:
        progress.warn(f"The model gives every image the same number of tokens, so {flag('--image-size')} saves none.")
    return given or recorded


def tokenizer_for(options: DataOptions, pretrained: Pretrained) -> "PreTrainedTokenizerBase":
    """Return the model's tokenizer, after replacing its chat template in place if the options name another."""
    if options.chat_template:
        pretrained.tokenizer.chat_template = read_template(options.chat_template, pretrained.tokenizer)
    return pretrained.tokenizer
