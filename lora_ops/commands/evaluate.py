"""Handles `optimize eval`: measures a model's loss and its generated replies, and checks conditions on them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from clearml_ops.domain.conditions import Condition, Verdict
from lora_ops.chat.dataset import TokenizedDataset
from lora_ops.chat.loader import read_dataset, tokenize_dataset
from lora_ops.chat.prompts import Prompt
from lora_ops.chat.template_files import locate_template
from lora_ops.choices import MetricName, ObjectiveName
from lora_ops.commands.eval_rows import row_lines, worst_rows
from lora_ops.commands.requests import EvalRequest
from lora_ops.commands.results import Difference, EvalResult, OtherAdapterScores
from lora_ops.data.examples import count_supervised, sequences_of
from lora_ops.data.sources import STDIN, as_list, locate
from lora_ops.evaluation.function_names import functions_in, locate_score, metrics_in, short_name
from lora_ops.evaluation.metrics import as_text, metric_warnings
from lora_ops.evaluation.predictions import json_line
from lora_ops.evaluation.user_functions import UserFunctions
from lora_ops.failures import translating_oom_errors
from lora_ops.launch.function_flags import refuse_functions_from_tools
from lora_ops.launch.objective import beta_for, objective_for, recorded_objective
from lora_ops.launch.output import Inputs, output_file, require_writable
from lora_ops.launch.recorded import data_config, quantization_for, tokenizer_for, with_columns_for_scores
from lora_ops.launch.results import SampleReply
from lora_ops.launch.samples import sample_of
from lora_ops.launch.scored_prompts import prompts_for_metrics
from lora_ops.loading.pretrained import Pretrained, find_pretrained
from lora_ops.objectives import samples_replies
from mlkit_core.errors import BadInput
from mlkit_core.files import sole_writer, staged
from mlkit_core.operation import flag_name
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag

if TYPE_CHECKING:
    from lora_ops.commands.measuring import Measurements

SHOWN_SAMPLES = 3
_LOSS_METRICS = ("loss", "perplexity", "reward_accuracy", "reward_margin")


class _Subject(NamedTuple):
    """Holds a model with the data as that model reads it, in its own chat template and with its own system prompt."""

    request: EvalRequest
    pretrained: Pretrained
    dataset: TokenizedDataset
    prompts: list[Prompt]


def evaluate(request: EvalRequest, progress: Progress) -> EvalResult:
    refuse_functions_from_tools("metric", request.metrics)
    pretrained = find_pretrained(request.model, request.adapter, request.trust_remote_code, request.revision)
    other_adapter = _other_adapter(request)
    data = locate(request.data)
    conditions = _conditions(request)
    if request.compare and not pretrained.adapter:
        message = f"{flag('--compare')} needs {flag('--adapter')}."
        raise BadInput("invalid_argument", message, "Give the adapter to compare with its base model.")
    scores = list(map(locate_score, _scores(request, conditions)))
    output = _output_file(request, data, scores, [pretrained, other_adapter or pretrained])

    functions = UserFunctions(functions_in(scores), request.function_timeout, progress)
    with translating_oom_errors(), progress.collecting_warnings() as warnings, functions:
        subject = _load_data(request, data, pretrained, scores, progress)
        functions.use_columns_of(subject.prompts)
        objective = _objective(request, subject.dataset, pretrained, progress)
        beta = _beta(request, objective, pretrained, progress)
        other = None
        if other_adapter:
            other = _load_data(request, data, other_adapter, scores, progress)
            _require_same_rows(subject, other)

        # These import torch, so bad data is refused before them.
        from lora_ops.commands.measuring import Measurer
        from lora_ops.evaluation.scoring import Scorer

        def measurer_of(each: _Subject) -> Measurer:
            scorer = Scorer(scores, functions, progress)
            return Measurer(each.request, each.pretrained, objective, beta, scorer, each.prompts, progress)

        measurer = measurer_of(subject)
        examples = measurer.with_loss_inputs(subject.dataset.examples)
        own = measurer.measure(pretrained, examples, "the adapter's" if pretrained.adapter else "the model's")
        lines = list(row_lines(subject.dataset.rows, own))
        if output:
            _write_lines(output, lines)

        fields = {"loss": None, "perplexity": None} | own.execution | own.loss_metrics | own.reply_fields()
        baseline = None
        if request.compare:
            baseline = measurer.measure(replace(pretrained, adapter=None), examples, "the base model's")
            fields |= baseline.reply_fields("base_") | {"base_loss": baseline.loss_metrics.get("loss")}
        elif other:
            measurer = measurer_of(other)
            other_examples = measurer.with_loss_inputs(other.dataset.examples)
            baseline = measurer.measure(other.pretrained, other_examples, "the other adapter's")
            fields["compared_with"] = OtherAdapterScores(
                adapter=str(other.pretrained.adapter_folder), loss=baseline.value("loss"), **baseline.reply_fields()
            )
        if baseline:
            differences = own.differences_from(baseline, compares_loss=_have_like_losses(subject, other, progress))
            fields["differences"] = {
                name: Difference(value=each.value, interval=[each.low, each.high]) for name, each in differences.items()
            }

    checks = [_verdict(condition, own, baseline) for condition in conditions]
    return EvalResult(
        **fields | subject.dataset.counts() | {"warnings": warnings},
        supervised_tokens=count_supervised(examples),
        rows=len(examples or subject.dataset.rows),
        replies=len(own.answers) or None,
        samples=list(islice(_samples(subject.prompts, own, baseline), SHOWN_SAMPLES)),
        worst_rows=worst_rows(lines, deciding_score=short_name(scores[0]) if scores else None),
        output=str(output) if output else None,
        checks=checks,
        passed=all(check.passed for check in checks) if checks else None,
        model=pretrained.name,
        adapter=pretrained.adapter_folder,
        objective=objective,
    )


def _other_adapter(request: EvalRequest) -> Pretrained | None:
    """Return the adapter to compare with. It goes on its own base model, unless the request names one."""
    if not request.compare_with:
        return None
    if STDIN in as_list(request.data):
        message = f"{flag('--compare-with')} reads the data once for each adapter, so it cannot read standard input."
        raise BadInput("invalid_argument", message, "Save the data as a file.")
    # Without --adapter, --model names the model to measure, which need not be the other adapter's base.
    model, revision = (request.model, request.revision) if request.adapter else (None, None)
    return find_pretrained(model, request.compare_with, request.trust_remote_code, revision)


def _output_file(
    request: EvalRequest, data: str | list[str], scores: list[str], models: list[Pretrained]
) -> Path | None:
    if not request.output:
        return None
    hint = f"Give {flag('--output')} a file."
    if request.output == "-":
        raise BadInput("bad_path", "Standard output is for the report, so the rows cannot go there.", hint)
    template = locate_template(request.chat_template) if request.chat_template else None
    function_files = [function.file for function in functions_in(scores)]
    for model in models:
        output = output_file(request.output, Inputs.of(model, data, template, function_files), hint)
    if output.exists() and not request.overwrite:
        hint = f"Choose another {flag('--output')}, or pass {flag('--overwrite')}."
        raise BadInput("output_exists", f"{output} exists.", hint)
    require_writable(output.parent, overwrite=True)
    return output


def _write_lines(output: Path, lines: list[dict[str, Any]]) -> None:
    with sole_writer(output.parent, output.name), staged(output.parent) as staging:
        (staging / output.name).write_bytes(b"".join(map(json_line, lines)))


def _scores(request: EvalRequest, conditions: list[Condition]) -> list[str]:
    """Return the metrics and functions that the request names, and the further metrics that its conditions need."""
    named = list(map(short_name, request.metrics))
    checked = (condition.figure.name.partition("@")[0] for condition in conditions)
    return [*request.metrics, *dict.fromkeys(name for name in checked if name not in (*named, *_LOSS_METRICS))]


def _load_data(
    request: EvalRequest, data: str | list[str], pretrained: Pretrained, scores: list[str], progress: Progress
) -> _Subject:
    """Read the examples whose loss is measured, and the prompts whose replies are scored."""
    request = request.model_copy(update={"quantize": quantization_for(request, pretrained.adapter, progress)})
    tokenizer = tokenizer_for(request, pretrained)
    config = with_columns_for_scores(data_config(request, pretrained, progress), scores)
    config = replace(config, prompts_suffice=bool(scores))
    dataset = read_dataset(data, config, progress)
    if not scores:
        tokenize_dataset(dataset, config, tokenizer)
        for name in sorted(request.model_fields_set & {"max_tokens", "samples", "temperature", "top_p"}):
            progress.warn(f"{flag(flag_name(name))} was not used, because no {flag('--metric')} generates replies.")
        return _Subject(request, pretrained, dataset, prompts=[])

    # Prompts alone have no loss, but a metric such as valid_json can still score their replies.
    if any(row.has_reply for row in dataset.rows):
        tokenize_dataset(dataset, config, tokenizer)
    prompts = prompts_for_metrics(metrics_in(scores), dataset, dataset.rows, config, tokenizer)
    progress.warn_all(metric_warnings(metrics_in(scores), prompts))
    return _Subject(request, pretrained, dataset, prompts)


def _require_same_rows(first: _Subject, second: _Subject) -> None:
    """Refuse to compare two adapters that do not see the same rows, as when a row is too long for only one."""
    ours, theirs = (
        [example.place for example in each.dataset.examples] + [prompt.row.place for prompt in each.prompts]
        for each in (first, second)
    )
    if ours != theirs:
        place = next(own or other for own, other in zip_longest(ours, theirs) if own != other)
        message = f"The two adapters do not use the same rows, from {place} on, so their scores cannot be paired."
        hint = f"Raise {flag('--max-length')}, or remove the rows that one of them cannot use."
        raise BadInput("invalid_argument", message, hint)


def _have_like_losses(subject: _Subject, other: _Subject | None, progress: Progress) -> bool:
    """Return whether two models' losses are over the same tokens, and warn if they are not."""
    if other is None:
        return True
    ours, theirs = (
        [sequence.token_ids[sequence.supervised].tobytes() for sequence in sequences_of(each.dataset.examples)]
        for each in (subject, other)
    )
    if ours != theirs:
        progress.warn("The two adapters' losses are over different tokens, so they cannot be compared.")
    return ours == theirs


def _beta(request: EvalRequest, objective: ObjectiveName, pretrained: Pretrained, progress: Progress) -> float | None:
    trained_with = recorded_objective(pretrained.recorded)
    # GRPO's beta weighs a KL term, and has nothing to do with the beta of a loss on pairs.
    recorded = None if trained_with and samples_replies(trained_with) else pretrained.recorded.get("beta")
    return beta_for(request.beta, objective, progress, recorded)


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
    score_names = list(dict.fromkeys([*get_args(MetricName), *map(short_name, request.metrics)]))
    known = (*score_names, *_LOSS_METRICS)
    for condition in conditions:
        name, _, k = str(condition.figure).partition("@")
        is_pass_at_k = name in score_names and k.isdecimal()
        if str(condition.figure) not in known and not is_pass_at_k:
            hint = f"Choose from {', '.join(known)}."
            raise BadInput("bad_condition", f"eval gives no figure {condition.figure}.", hint)
        if condition.number is None and not (request.compare or request.compare_with):
            message = "In a condition, baseline is the figure of the base model or of another adapter."
            raise BadInput("bad_condition", message, f"Add {flag('--compare')} or {flag('--compare-with')}.")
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
    """Yield each prompt with each model's first reply, except where the two models replied alike."""
    for prompt_index, prompt in enumerate(prompts):
        index = prompt_index * len(own.answers) // len(prompts)
        base_reply = as_text(base.answers[index].reply) if base else None
        sample = sample_of(prompt, as_text(own.answers[index].reply), base_reply)
        if sample.reply != sample.base_reply:
            yield sample
