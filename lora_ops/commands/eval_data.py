"""Reads the data of `optimize eval` as one model sees it, and checks that two models' results can be paired."""

from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

from lora_ops.chat.dataset import DataConfig, TokenizedDataset
from lora_ops.chat.loader import read_dataset, tokenize_dataset
from lora_ops.chat.prompts import Prompt
from lora_ops.commands.requests import EvalRequest
from lora_ops.data.examples import sequences_of
from lora_ops.evaluation.function_names import metrics_in
from lora_ops.evaluation.metrics import metric_warnings
from lora_ops.launch.recorded import data_config, quantization_for, tokenizer_for, with_columns_for_scores
from lora_ops.launch.scored_prompts import prompts_for_metrics
from lora_ops.loading.pretrained import Pretrained
from mlkit_core.errors import BadInput
from mlkit_core.operation import flag_name
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag
from mlkit_core.store.registry import Registered


class Subject(NamedTuple):
    """Holds a model with the data as that model reads it, in its own chat template and with its own system prompt."""

    request: EvalRequest
    """This has the quantization that the model is measured with."""
    model: Pretrained | Registered
    dataset: TokenizedDataset
    prompts: list[Prompt]

    @property
    def adapter_folder(self) -> str | None:
        return self.model.adapter_folder if isinstance(self.model, Pretrained) else None


def load_subject(
    request: EvalRequest, data: str | list[str], model: Pretrained | Registered, scores: list[str], progress: Progress
) -> Subject:
    """Read the examples whose loss is measured, and the prompts whose replies are scored."""
    if isinstance(model, Registered):
        return _load_for_endpoint(request, data, model, scores, progress)
    return _load_for_local_model(request, data, model, scores, progress)


def _load_for_endpoint(
    request: EvalRequest, data: str | list[str], endpoint: Registered, scores: list[str], progress: Progress
) -> Subject:
    if not scores:
        message = f"{endpoint.name} is an endpoint, whose loss cannot be measured."
        raise BadInput("missing_argument", message, f"Score its replies with {flag('--metric')}.")
    config = with_columns_for_scores(request.pick(DataConfig, prompts_suffice=True), scores)
    dataset = read_dataset(data, config, progress)
    prompts = prompts_for_metrics(metrics_in(scores), dataset, dataset.rows, config, tokenizer=None)
    progress.warn_all(metric_warnings(metrics_in(scores), prompts))
    return Subject(request, endpoint, dataset, prompts)


def _load_for_local_model(
    request: EvalRequest, data: str | list[str], pretrained: Pretrained, scores: list[str], progress: Progress
) -> Subject:
    request = request.model_copy(update={"quantize": quantization_for(request, pretrained.adapter, progress)})
    tokenizer = tokenizer_for(request, pretrained)
    config = with_columns_for_scores(data_config(request, pretrained, progress), scores)
    config = replace(config, prompts_suffice=bool(scores))
    dataset = read_dataset(data, config, progress)
    if not scores:
        tokenize_dataset(dataset, config, tokenizer)
        for name in sorted(request.model_fields_set & {"max_tokens", "samples", "temperature", "top_p"}):
            progress.warn(f"{flag(flag_name(name))} was not used, because no {flag('--metric')} generates replies.")
        return Subject(request, pretrained, dataset, prompts=[])

    # Prompts alone have no loss, but a metric such as valid_json can still score their replies.
    if any(row.has_reply for row in dataset.rows):
        tokenize_dataset(dataset, config, tokenizer)
    prompts = prompts_for_metrics(metrics_in(scores), dataset, dataset.rows, config, tokenizer)
    progress.warn_all(metric_warnings(metrics_in(scores), prompts))
    return Subject(request, pretrained, dataset, prompts)


def require_same_rows(first: Subject, second: Subject) -> None:
    """Refuse to compare two models that do not see the same rows, or that read other columns of them."""
    have_losses = isinstance(first.model, Pretrained) and isinstance(second.model, Pretrained)

    def rows_seen(subject: Subject) -> list[tuple[object, ...]]:
        with_loss = [(example.place,) for example in subject.dataset.examples if have_losses]
        with_reply = [
            (each.row.place, each.text, each.references) for prompt in subject.prompts for each in prompt.originals
        ]
        return [*with_loss, *with_reply]

    for ours, theirs in zip_longest(rows_seen(first), rows_seen(second)):
        if ours != theirs:
            place, *_ = ours or theirs
            message = f"The two models do not read the data alike, from {place} on, so their scores cannot be paired."
            hint = (
                f"If they were trained on other columns, give {flag('--prompt-column')} and "
                f"{flag('--response-column')}. If a row is too long for one of them, raise {flag('--max-length')}."
            )
            raise BadInput("invalid_argument", message, hint)
    for own, others in zip(first.prompts, second.prompts, strict=False):
        if len(own.originals) != len(others.originals):
            place = max(own.originals, others.originals, key=len)[-1].row.where
            message = f"Only one of the two models sees {place} as a repeat of an earlier prompt."
            raise BadInput("invalid_argument", message, "Make those prompts equal, or remove one, so that they pair.")


def have_same_tokens(first: Subject, second: Subject, with_prompts: bool) -> bool:
    """Return whether two models' losses are over the same tokens, and if `with_prompts` is set, after the same ones."""

    def tokens_of(subject: Subject) -> list[bytes]:
        sequences = sequences_of(subject.dataset.examples)
        return [(each.token_ids if with_prompts else each.token_ids[each.supervised]).tobytes() for each in sequences]

    return tokens_of(first) == tokens_of(second)
