"""Handles `optimize eval`: measures a model's loss and its generated replies, and checks conditions on them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any, get_args

from clearml_ops.domain.conditions import Condition, Verdict
from lora_ops.chat.dataset import TokenizedDataset
from lora_ops.chat.loader import read_dataset, tokenize_dataset
from lora_ops.chat.prompts import Prompt
from lora_ops.choices import MetricName, ObjectiveName
from lora_ops.commands.requests import EvalRequest
from lora_ops.commands.results import EvalResult
from lora_ops.data.examples import count_supervised
from lora_ops.data.sources import locate
from lora_ops.evaluation.metrics import as_text, compares_with_answers, metric_warnings
from lora_ops.failures import translating_oom_errors
from lora_ops.launch.objective import objective_for, recorded_objective
from lora_ops.launch.recorded import data_config, quantization_for, tokenizer_for
from lora_ops.launch.results import SampleReply
from lora_ops.launch.samples import sample_of
from lora_ops.launch.scored_prompts import prompts_for_metrics
from lora_ops.loading.pretrained import Pretrained, find_pretrained
from mlkit_core.errors import BadInput
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag

if TYPE_CHECKING:
    from lora_ops.commands.measuring import Measurements

SHOWN_SAMPLES = 3
_LOSS_METRICS = ("loss", "perplexity", "reward_accuracy", "reward_margin")


def evaluate(request: EvalRequest, progress: Progress) -> EvalResult:
    pretrained = find_pretrained(request.model, request.adapter, request.trust_remote_code, request.revision)
    data = locate(request.data)
    conditions = _conditions(request)
    if request.compare and not pretrained.adapter:
        message = f"{flag('--compare')} needs {flag('--adapter')}."
        raise BadInput("invalid_argument", message, "Give the adapter to compare with its base model.")
    reply_metrics = _reply_metrics(request, conditions)

    with translating_oom_errors(), progress.collecting_warnings() as warnings:
        request = request.model_copy(update={"quantize": quantization_for(request, pretrained.adapter, progress)})
        dataset, prompts = _load_data(request, data, pretrained, reply_metrics, progress)
        objective = _objective(request, dataset, pretrained, progress)

        from lora_ops.commands.measuring import Measurer  # This imports torch, so bad data is refused before it.

        measurer = Measurer(request, pretrained, objective, reply_metrics, prompts, progress)
        examples = measurer.with_loss_inputs(dataset.examples)
        own = measurer.measure(pretrained, examples)
        base = measurer.measure(replace(pretrained, adapter=None), examples) if request.compare else None

    fields = {"loss": None, "perplexity": None} | own.execution | own.loss_metrics | own.reply_fields()
    if base:
        fields |= base.reply_fields("base_") | {"base_loss": base.loss_metrics.get("loss")}
    fields |= dataset.counts() | {"warnings": warnings}
    checks = [_verdict(condition, own, base) for condition in conditions]
    return EvalResult(
        **fields,
        supervised_tokens=count_supervised(examples),
        rows=len(examples or dataset.rows),
        replies=len(prompts) or None,
        samples=list(islice(_samples(prompts, own, base), SHOWN_SAMPLES)),
        checks=checks,
        passed=all(check.passed for check in checks) if checks else None,
        model=pretrained.name,
        adapter=pretrained.adapter_folder,
        objective=objective,
    )


def _reply_metrics(request: EvalRequest, conditions: list[Condition]) -> list[MetricName]:
    """Return the metrics of generated replies that the request names, or that its conditions need."""
    checked: list[Any] = [each.figure.name for each in conditions if each.figure.name not in _LOSS_METRICS]
    return list(dict.fromkeys([*request.metrics, *checked]))


def _load_data(
    request: EvalRequest,
    data: str | list[str],
    pretrained: Pretrained,
    reply_metrics: list[MetricName],
    progress: Progress,
) -> tuple[TokenizedDataset, list[Prompt]]:
    """Return the dataset whose loss is measured, and the prompts whose replies are scored."""
    tokenizer = tokenizer_for(request, pretrained)
    config = data_config(request, pretrained, progress)
    config = replace(config, prompts_suffice=bool(reply_metrics), needs_answers=compares_with_answers(reply_metrics))
    dataset = read_dataset(data, config, progress)
    if not reply_metrics:
        tokenize_dataset(dataset, config, tokenizer)
        if "max_tokens" in request.model_fields_set:
            progress.warn(f"{flag('--max-tokens')} was not used, because no {flag('--metric')} generates replies.")
        return dataset, []

    # Prompts alone have no loss, but a metric such as valid_json can still score their replies.
    if any(row.has_reply for row in dataset.rows):
        tokenize_dataset(dataset, config, tokenizer)
    prompts = prompts_for_metrics(reply_metrics, dataset, dataset.rows, config, tokenizer)
    progress.warn_all(metric_warnings(reply_metrics, prompts))
    return dataset, prompts


def _objective(
    request: EvalRequest, dataset: TokenizedDataset, pretrained: Pretrained, progress: Progress
) -> ObjectiveName:
    """Choose the objective, and warn if the data's pairs make it another than the adapter was trained with."""
    recorded = recorded_objective(pretrained.recorded)
    objective = objective_for(request.objective, dataset, recorded)
    if request.objective == "auto" and dataset.has_pairs and recorded and recorded != objective:
        progress.warn(
            f"The adapter was trained with {recorded.upper()}, but the rows are preference pairs, so the loss is "
            f"{objective.upper()}'s. {flag('--objective', recorded)} gives the loss of the chosen replies."
        )
    return objective


def _conditions(request: EvalRequest) -> list[Condition]:
    """Parse the conditions to check, and refuse any that this evaluation could not decide."""
    conditions = [Condition.parse(text, '"loss<0.9", "bleu>=50" or "loss<baseline"') for text in request.check]
    known = (*get_args(MetricName), *_LOSS_METRICS)
    for condition in conditions:
        if str(condition.figure) not in known:
            hint = f"Choose from {', '.join(known)}."
            raise BadInput("bad_condition", f"eval gives no figure {condition.figure}.", hint)
        if condition.number is None and not request.compare:
            message = "In a condition, baseline is the base model's figure."
            raise BadInput("bad_condition", message, f"Add {flag('--compare')}.")
    return conditions


def _verdict(condition: Condition, own: "Measurements", base: "Measurements | None") -> Verdict:
    name = condition.figure.name
    value = own.value(name)
    bound = condition.number
    baseline = base.value(name) if base else None
    if bound is None and baseline is not None:
        bound = condition.bound_from(baseline)
    reason = f"this data gives no {name}" if value is None or bound is None else None
    passed = condition.holds(value, bound)
    return Verdict(condition=condition.text, passed=passed, value=value, bound=bound, reason=reason)


def _samples(prompts: list[Prompt], own: "Measurements", base: "Measurements | None") -> Iterator[SampleReply]:
    """Yield each prompt with its replies, except where the adapter and the base model replied alike."""
    for index, (prompt, answer) in enumerate(zip(prompts, own.answers, strict=True)):
        base_reply = as_text(base.answers[index].reply) if base else None
        sample = sample_of(prompt, as_text(answer.reply), base_reply)
        if sample.reply != sample.base_reply:
            yield sample
