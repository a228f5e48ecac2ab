"""Handles `optimize eval`: measures a model's loss and its generated replies, and checks conditions on them."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from clearml_ops.domain.conditions import Condition, Verdict
from lora_ops.chat.dataset import TokenizedDataset
from lora_ops.chat.prompts import Prompt
from lora_ops.chat.template_files import locate_template
from lora_ops.choices import MetricName, ObjectiveName
from lora_ops.commands.eval_data import Subject, have_same_tokens, load_subject, require_same_rows
from lora_ops.commands.eval_rows import row_lines, with_baseline, worst_rows
from lora_ops.commands.model_or_endpoint import find_endpoint, find_model_or_endpoint, warn_of_unused_concurrency
from lora_ops.commands.requests import EvalRequest
from lora_ops.commands.results import Difference, EvalResult, OtherAdapterScores
from lora_ops.commands.stored_evaluation import Scoring, store_with_run
from lora_ops.data.examples import count_supervised
from lora_ops.data.sources import STDIN, as_list, locate
from lora_ops.evaluation.function_names import functions_in, locate_score, short_name
from lora_ops.evaluation.intervals import reported_ks
from lora_ops.evaluation.metrics import GRADED_METRICS, as_text
from lora_ops.evaluation.predictions import json_line
from lora_ops.evaluation.user_functions import UserFunctions
from lora_ops.failures import translating_oom_errors
from lora_ops.launch.objective import beta_for, objective_for, recorded_objective
from lora_ops.launch.output import Inputs, output_file, require_writable
from lora_ops.launch.results import SampleReply
from lora_ops.launch.samples import sample_of
from lora_ops.loading.pretrained import Pretrained, find_pretrained
from lora_ops.objectives import objective_class, samples_replies
from mlkit_core.errors import BadInput
from mlkit_core.files import sole_writer, staged
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag
from mlkit_core.store.registry import Registered

if TYPE_CHECKING:
    from lora_ops.commands.measuring import Measurements

SHOWN_SAMPLES = 3
_LOSS_METRICS = ("loss", "perplexity", "reward_accuracy", "reward_margin")


class _Baseline(NamedTuple):
    """Holds what was measured of the model that the evaluation compares with."""

    measured: "Measurements"
    has_like_loss: bool = True
    """This is false if its loss is over other tokens, and so says nothing beside the first model's."""


def evaluate(request: EvalRequest, progress: Progress) -> EvalResult:
    model = find_model_or_endpoint(request)
    other_model = _other_model(request, model)
    data = locate(request.data)
    conditions = _conditions(request)
    if request.compare and not model.adapter:
        message = f"{flag('--compare')} needs {flag('--adapter')}."
        raise BadInput("invalid_argument", message, "Give the adapter to compare with its base model.")
    if isinstance(model, Registered) or isinstance(other_model, Registered):
        _refuse_endpoints_loss(conditions, is_own=isinstance(model, Registered))
    scores = list(map(locate_score, _scores(request, conditions)))
    output = _output_file(request, data, scores, model, other_model)

    functions = UserFunctions(functions_in(scores), request.function_timeout, progress)
    with translating_oom_errors(), progress.collecting_warnings() as warnings, functions:
        if not any(isinstance(each, Registered) for each in (model, other_model)):
            warn_of_unused_concurrency(request, progress)
        subject = load_subject(request, data, model, scores, progress)
        functions.use_columns_of(subject.prompts)
        other = load_subject(request, data, other_model, scores, progress) if other_model else None
        if other:
            require_same_rows(subject, other)
        objective = _objective(request, subject.dataset, model, progress) if isinstance(model, Pretrained) else None
        beta = _beta(request, objective, model, progress) if objective and isinstance(model, Pretrained) else None
        own, baseline = _measure(subject, other, objective, beta, scores, functions, progress)
        digests = {function.name: functions.digests[function.file] for function in functions_in(scores)}
        stored = (
            store_with_run(subject, data, own, Scoring(objective, beta, digests), progress) if request.store else None
        )

    lines = list(row_lines(subject.dataset.rows, own))
    if output:
        _write_lines(output, with_baseline(lines, subject.dataset.rows, baseline.measured) if baseline else lines)
    fields = {"loss": None, "perplexity": None} | own.execution | own.loss_metrics | own.reply_fields()
    if baseline:
        fields |= _comparison_fields(own, baseline, other)
    checks = [_verdict(condition, own, baseline) for condition in conditions]
    return EvalResult(
        **fields | subject.dataset.counts() | {"warnings": warnings},
        supervised_tokens=count_supervised(subject.dataset.examples),
        rows=len(subject.dataset.examples or subject.dataset.rows),
        replies=len(own.answers) or None,
        samples=list(islice(_samples(subject.prompts, own, baseline.measured if baseline else None), SHOWN_SAMPLES)),
        worst_rows=worst_rows(lines, deciding_score=short_name(scores[0]) if scores else None),
        output=str(output) if output else None,
        checks=checks,
        passed=all(check.passed for check in checks) if checks else None,
        task_id=stored.task_id if stored else None,
        stored_as=stored.data_name if stored else None,
        model=model.name,
        adapter=subject.adapter_folder,
        objective=objective,
    )


def _measure(
    subject: Subject,
    other: Subject | None,
    objective: ObjectiveName | None,
    beta: float | None,
    scores: list[str],
    functions: UserFunctions,
    progress: Progress,
) -> tuple["Measurements", _Baseline | None]:
    """Measure the model, and then the one that it is compared with, under the same objective."""
    # These import torch, so bad data is refused before them.
    from lora_ops.commands.endpoint_measuring import EndpointMeasurer
    from lora_ops.commands.measuring import Measurer
    from lora_ops.evaluation.scoring import Scorer

    scorer = Scorer(scores, functions, progress)
    with ExitStack() as stack:
        # An endpoint's key is checked before anything slow, and its answers are kept until all has been measured.
        own_endpoint, other_endpoint = (
            stack.enter_context(EndpointMeasurer(each, each.model, scorer, progress))
            if each and isinstance(each.model, Registered)
            else None
            for each in (subject, other)
        )
        if own_endpoint:
            return own_endpoint.measure(), _Baseline(other_endpoint.measure()) if other_endpoint else None

        assert objective is not None
        measurer = stack.enter_context(Measurer(subject, objective, beta, scorer, progress))
        examples = measurer.with_loss_inputs(subject.dataset.examples)
        own = measurer.measure(examples, "the adapter's" if subject.adapter_folder else "the model's")
        if subject.request.compare:
            return own, _Baseline(measurer.measure(examples, "the base model's", with_adapter=False))
        if other_endpoint:
            return own, _Baseline(other_endpoint.measure())
        if other is None:
            return own, None

        others_measurer = stack.enter_context(Measurer(other, objective, beta, scorer, progress))
        needs_reference = objective_class(objective).needs_reference
        has_like_loss = have_same_tokens(subject, other, with_prompts=needs_reference)
        if not has_like_loss:
            progress.warn("The two adapters' losses are over different tokens, so they cannot be compared.")
        # Two DPO losses can be compared only if they are measured from the same reference model.
        uses_first_reference = needs_reference and has_like_loss
        others_examples = examples if uses_first_reference else others_measurer.with_loss_inputs(other.dataset.examples)
        return own, _Baseline(others_measurer.measure(others_examples, "the other adapter's"), has_like_loss)


def _comparison_fields(own: "Measurements", baseline: _Baseline, other: Subject | None) -> dict[str, Any]:
    """Return the result's fields for the base model or the other adapter, and for the differences from it."""
    measured = baseline.measured
    differences = {
        name: Difference(value=difference.value, interval=[difference.low, difference.high])
        for name, difference in own.differences_from(measured, compares_loss=baseline.has_like_loss).items()
    }
    if other is None:
        return measured.reply_fields("base_") | {"base_loss": measured.value("loss"), "differences": differences}
    compared_with = OtherAdapterScores(
        adapter=other.adapter_folder,
        model=other.model.name,
        quantize=measured.execution["quantize"],
        loss=measured.value("loss"),
        **measured.reply_fields(),
    )
    return {"compared_with": compared_with, "differences": differences}


def _other_model(request: EvalRequest, first: Pretrained | Registered) -> Pretrained | Registered | None:
    """Return the endpoint or the adapter to compare with. That goes on its own base, unless the request names one."""
    if not request.compare_with:
        return None
    if STDIN in as_list(request.data):
        message = f"{flag('--compare-with')} reads the data once for each model, so it cannot read standard input."
        raise BadInput("invalid_argument", message, "Save the data as a file.")
    if endpoint := find_endpoint(request.compare_with):
        return endpoint
    if isinstance(first, Registered):
        message = f"{first.name} is an endpoint, which can be compared only with another."
        hint = f"Give the adapter as {flag('--adapter')}, and {flag('--compare-with', first.name)}."
        raise BadInput("invalid_argument", message, hint)
    # Without --adapter, --model names the model to measure, which need not be the other adapter's base.
    model, revision = (request.model, request.revision) if request.adapter else (None, None)
    return find_pretrained(model, request.compare_with, request.trust_remote_code, revision)


def _output_file(
    request: EvalRequest,
    data: str | list[str],
    scores: list[str],
    model: Pretrained | Registered,
    other: Pretrained | Registered | None,
) -> Path | None:
    """Return the file for the rows, if the request names one, after checking that it may be written."""
    if not request.output:
        return None
    hint = f"Give {flag('--output')} a file."
    if request.output == "-":
        raise BadInput("bad_path", "Standard output is for the report, so the rows cannot go there.", hint)
    template = locate_template(request.chat_template) if request.chat_template else None
    function_files = [function.file for function in functions_in(scores)]
    output = output_file(request.output, Inputs.of(model, data, template, function_files), hint)
    if other:
        Inputs.of(other).require_kept([output])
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
        if is_pass_at_k:
            _require_pass_at_k(condition, request)
        elif str(condition.figure) not in known:
            hint = f"Choose from {', '.join(known)}."
            raise BadInput("bad_condition", f"eval gives no figure {condition.figure}.", hint)
        if condition.number is None and not (request.compare or request.compare_with):
            message = "In a condition, baseline is the figure of the base model or of another adapter."
            raise BadInput("bad_condition", message, f"Add {flag('--compare')} or {flag('--compare-with')}.")
    return conditions


def _refuse_endpoints_loss(conditions: list[Condition], is_own: bool) -> None:
    """Refuse a condition that needs the loss of an endpoint, which is the model itself if `is_own`."""
    for condition in conditions:
        if condition.figure.name in _LOSS_METRICS and (is_own or condition.needs_baseline):
            message = f"The condition {condition.text} needs an endpoint's loss, which cannot be measured."
            raise BadInput("bad_condition", message, "Check a score of the replies instead.")


def _require_pass_at_k(condition: Condition, request: EvalRequest) -> None:
    """Refuse a condition on a pass@k that this evaluation will not give."""
    name, _, k = condition.figure.name.partition("@")
    is_function = name in [function.name for function in functions_in(request.metrics)]
    if name in GRADED_METRICS and not is_function:
        message = f"{name} gives partial credit, so it has no pass@k."
        raise BadInput("bad_condition", message, "Choose a metric that finds a reply either right or wrong.")
    if request.samples == 1:
        raise BadInput("bad_condition", f"{name}@{k} needs several replies.", f"Add {flag('--samples')}.")
    ks = list(map(str, reported_ks(request.samples)))
    if k not in ks:
        message = f"With {flag('--samples', request.samples)}, eval gives no {name}@{k}."
        raise BadInput("bad_condition", message, f"Choose k from {', '.join(ks)}.")


def _verdict(condition: Condition, own: "Measurements", baseline: _Baseline | None) -> Verdict:
    name = condition.figure.name
    value = own.value(name)
    bound = condition.number
    reason = None
    if bound is None and baseline:
        others_value = baseline.measured.value(name)
        if name in _LOSS_METRICS and not baseline.has_like_loss:
            reason = "the two losses are over different tokens"
        elif others_value is not None:
            bound = condition.bound_from(others_value)
    if reason is None and (value is None or bound is None):
        reason = f"this data gives no {name}"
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
