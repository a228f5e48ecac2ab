"""The settings that an adapter was trained with, as the defaults of whatever uses it later."""

from typing import Any

from lora_ops.choices import EnginePath, ObjectiveChoice, ObjectiveName, Quantization
from lora_ops.data.dataset import DataConfig, Dataset
from lora_ops.data.template_files import read_template
from lora_ops.launch.settings import DEFAULT_BETA, DataOptions
from lora_ops.loading.adapter_files import Adapter
from lora_ops.loading.pretrained import Pretrained
from mlkit_core.errors import BadInput
from mlkit_core.operation import Request
from mlkit_core.progress import Progress


def quantization_for(request: Request, adapter: Adapter | None, progress: Progress) -> Quantization:
    """An adapter makes up for the rounding of the weights that it was trained on, and scores differently on others."""
    given: Quantization | None = request.model_dump(exclude_unset=True).get("quantize")
    recorded: Quantization | None = adapter.settings.get("quantize") if adapter else None
    if given and recorded and given != recorded:
        progress.warn(f"The adapter was trained with --quantize {recorded}, so with {given} its results will differ.")
    elif not given and recorded == "nf4":
        progress.note("Using --quantize nf4, which the adapter was trained with")
    return given or recorded or "none"


def data_config(options: DataOptions, pretrained: Pretrained, progress: Progress) -> DataConfig:
    recorded = pretrained.adapter.settings if pretrained.adapter else {}
    thinking = recorded.get("thinking", "auto")
    if "auto" not in (thinking, options.thinking) and thinking != options.thinking:
        progress.warn(f"The adapter was trained with --thinking {thinking}, so its prompts were not these.")
    return options.pick(
        DataConfig,
        max_positions=pretrained.spec.max_positions,
        trained_columns=(recorded.get("prompt_column"), recorded.get("response_column")),
        system=system_for(options.system, pretrained.adapter, progress),
        thinking=thinking if options.thinking == "auto" else options.thinking,
    )


def objective_for(given: ObjectiveChoice, dataset: Dataset, recorded: ObjectiveName | None = None) -> ObjectiveName:
    if given != "auto":
        return given
    return "sft" if not dataset.has_pairs else recorded if recorded and recorded != "sft" else "dpo"


def beta_for(
    given: float | None, objective: ObjectiveName, progress: Progress, recorded: float | None = None
) -> float | None:
    if objective != "sft":
        return given or recorded or DEFAULT_BETA
    if given:
        progress.warn("--beta was not used, because the objective is sft.")
    return None


def require_exact_log_probs(objective: ObjectiveName, path: EnginePath, reason: str) -> None:
    if objective != "sft" and path == "stock":
        message = f"{objective} needs each reply's log-probability, which this model does not give, because {reason}."
        raise BadInput("bad_model", message, "Use --objective sft, or another model.")


def system_for(given: str | None, adapter: Adapter | None, progress: Progress) -> str | None:
    recorded: str | None = adapter.settings.get("system") if adapter else None
    if recorded and not given:
        progress.note("Using the system prompt that the adapter was trained with")
    return given or recorded


def tokenizer_for(options: DataOptions, pretrained: Pretrained) -> Any:
    if options.chat_template:
        pretrained.tokenizer.chat_template = read_template(options.chat_template, pretrained.tokenizer)
    return pretrained.tokenizer
