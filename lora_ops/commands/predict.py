"""Handles `optimize predict`: it generates a reply for every row of a file, and writes the replies as JSONL."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lora_ops.chat.dataset import DataConfig, TokenizedDataset
from lora_ops.chat.loader import read_dataset
from lora_ops.chat.prompts import Prompt, prompts_to_answer
from lora_ops.chat.template_files import locate_template
from lora_ops.commands.model_or_endpoint import find_model_or_endpoint
from lora_ops.commands.prediction_lines import chat_line, is_cut, prediction_line, references_by_prompt, require_chats
from lora_ops.commands.requests import PredictRequest
from lora_ops.commands.results import PredictResult
from lora_ops.data.rows import KeptColumns
from lora_ops.data.sources import locate
from lora_ops.evaluation.predictions import PredictionsFile, PrintedPredictions
from lora_ops.failures import translating_oom_errors
from lora_ops.launch.output import Inputs, output_file
from lora_ops.launch.recorded import data_config, tokenizer_for
from lora_ops.loading.pretrained import Pretrained
from mlkit_core.errors import BadInput, Interrupted, MlkitError
from mlkit_core.idempotency import idempotent
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag
from mlkit_core.store.registry import Registered
from mlkit_core.units import counted

if TYPE_CHECKING:
    from lora_ops.commands.predictors import Predictor

STANDARD_OUTPUT = "-"


@idempotent(PredictResult)
def predict(request: PredictRequest, progress: Progress) -> PredictResult:
    """Write the replies to each row. If the same work was interrupted before, write only the missing rows."""
    model = find_model_or_endpoint(request)
    data = locate(request.data)
    template = locate_template(request.chat_template) if request.chat_template else None
    output = _output_file(request, Inputs.of(model, data, template), progress)

    with translating_oom_errors(), progress.collecting_warnings() as warnings:
        dataset, prompts = _read_prompts(request, data, model, progress)
        line_count = len(prompts) * request.samples
        # This imports torch, so it waits until the data has been checked.
        from lora_ops.commands.predictors import predictor_for

        predictor = predictor_for(model, request, prompts, progress)
        file: PredictionsFile | PrintedPredictions
        if output:
            file = PredictionsFile(output, predictor.describe_work(), line_count, request.overwrite)
        else:
            file = PrintedPredictions(progress)
        with file:
            if file.lines and request.overwrite and isinstance(model, Registered) and isinstance(file, PredictionsFile):
                progress.warn(f"An unfinished run's replies are kept. To ask for all anew, delete {file.journal_path}.")
            _answer_missing_rows(file, prompts, request, predictor, progress)

        cut_prompts = [prompts[index // request.samples] for index, line in file.lines.items() if is_cut(line)]
        if request.format == "predictions":
            progress.warn_all(
                _cut_reply_warnings(cut_prompts, line_count, request.max_tokens, predictor.context_length)
            )
        elif cut_prompts:
            progress.warn(
                f"{len(cut_prompts):,} of the {line_count:,} replies will not be trained on, because they were cut at "
                f"{flag('--max-tokens')}, have a broken tool call, or were withheld by an endpoint."
            )

    counts = dataset.counts()
    return PredictResult(
        output=str(output or STANDARD_OUTPUT),
        rows=line_count,
        cut_replies=len(cut_prompts),
        model=model.name,
        adapter=model.adapter_folder if isinstance(model, Pretrained) else None,
        skipped_rows=counts["skipped_rows"],
        thinking=counts["thinking"],
        warnings=warnings,
        **predictor.execution,
    )


def _read_prompts(
    request: PredictRequest, data: str | list[str], model: Pretrained | Registered, progress: Progress
) -> tuple[TokenizedDataset, list[Prompt]]:
    config = data_config(request, model, progress) if isinstance(model, Pretrained) else request.pick(DataConfig)
    kept_columns: KeptColumns = "unused" if request.format == "predictions" else "none"
    config = replace(config, prompts_suffice=True, kept_columns=kept_columns)
    dataset = read_dataset(data, config, progress)
    tokenizer = tokenizer_for(request, model) if isinstance(model, Pretrained) else None
    prompts = prompts_to_answer(dataset, config, tokenizer)
    if request.format == "messages":
        require_chats(prompts)
    return dataset, prompts


def _cut_reply_warnings(cut: Sequence[Prompt], total: int, max_tokens: int, context_length: int | None) -> list[str]:
    """Say how many replies were cut by the token limit, and how many by the end of the model's context."""
    by_context = sum(len(prompt.token_ids) + max_tokens >= context_length for prompt in cut) if context_length else 0
    warnings = []
    if by_limit := len(cut) - by_context:
        warnings.append(
            f"{by_limit:,} of the {total:,} replies reached the token limit. {flag('--max-tokens')} raises it."
        )
    if by_context:
        warnings.append(
            f"{by_context:,} of the {total:,} replies filled the model's context of {context_length:,} tokens."
        )
    return warnings


def _output_file(request: PredictRequest, inputs: Inputs, progress: Progress) -> Path | None:
    """Return the file for the predictions, or None if they go to standard output."""
    give_a_file = f"{flag('--output')} a file"
    if request.output == STANDARD_OUTPUT:
        if not progress.has_standard_output:
            raise BadInput("bad_path", "A tool cannot write to standard output.", f"Give {give_a_file}.")
        if request.request_id:
            message = (
                f"{flag('--request-id')} cannot go with {flag('--output', STANDARD_OUTPUT)}, "
                "because a repeat would print no predictions."
            )
            raise BadInput("invalid_argument", message, f"Leave {flag('--request-id')} out, or give {give_a_file}.")
        return None

    return output_file(request.output, inputs, f"Give {give_a_file}, or - for standard output.")


def _answer_missing_rows(
    file: PredictionsFile | PrintedPredictions,
    prompts: Sequence[Prompt],
    request: PredictRequest,
    predictor: "Predictor",
    progress: Progress,
) -> None:
    """Add a line to `file` for each reply that has none yet."""
    if file.lines:
        progress.note(f"Continuing after the {counted(len(file.lines), 'row')} of an interrupted run")
    line_count = len(prompts) * request.samples
    references = references_by_prompt(prompts)
    try:
        for index, answer in predictor.answers(done=set(file.lines)):
            prompt_index, sample = divmod(index, request.samples)
            if request.format == "messages":
                file.add(index, chat_line(prompts[prompt_index], answer))
            else:
                file.add(index, prediction_line(prompts[prompt_index], sample, answer, references[prompt_index]))
            progress.advance(len(file.lines), line_count, unit="row")
    except KeyboardInterrupt:
        message = f"Stopped after {len(file.lines):,} of {counted(line_count, 'row')}."
        raise Interrupted("interrupted", message, file.after_interruption) from None
    except MlkitError as error:
        if file.lines and isinstance(file, PredictionsFile):
            error.hint += f" {file.after_interruption}"
        raise
