"""Handles `optimize predict`: it generates a reply for every row of a file, and writes the replies as JSONL."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_ops.chat.loader import read_dataset
from lora_ops.chat.prompts import Prompt, prompts_to_answer
from lora_ops.chat.template_files import locate_template
from lora_ops.commands.prediction_lines import chat_line, is_cut, prediction_line, references_by_prompt, require_chats
from lora_ops.commands.requests import PredictRequest
from lora_ops.commands.results import PredictResult
from lora_ops.data.rows import KeptColumns
from lora_ops.data.sources import locate
from lora_ops.evaluation.predictions import PredictionsFile, PrintedPredictions
from lora_ops.failures import translating_oom_errors
from lora_ops.launch.output import Inputs, output_file
from lora_ops.launch.recorded import data_config, quantization_for, tokenizer_for
from lora_ops.loading.adapter_files import file_stamps
from lora_ops.loading.pretrained import Pretrained, find_pretrained
from mlkit_core.errors import BadInput, Interrupted
from mlkit_core.idempotency import idempotent
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag
from mlkit_core.units import counted

if TYPE_CHECKING:
    from lora_ops.loading.hardware import Hardware

STANDARD_OUTPUT = "-"


@idempotent(PredictResult)
def predict(request: PredictRequest, progress: Progress) -> PredictResult:
    """Write the replies to each row. If the same work was interrupted before, write only the missing rows."""
    pretrained = find_pretrained(request.model, request.adapter, request.trust_remote_code, request.revision)
    data = locate(request.data)
    template = locate_template(request.chat_template) if request.chat_template else None
    output = _output_file(request, Inputs.of(pretrained, data, template), progress)

    kept_columns: KeptColumns = "unused" if request.format == "predictions" else "none"
    with translating_oom_errors(), progress.collecting_warnings() as warnings:
        config = replace(data_config(request, pretrained, progress), prompts_suffice=True, kept_columns=kept_columns)
        dataset = read_dataset(data, config, progress)
        prompts = prompts_to_answer(dataset, config, tokenizer_for(request, pretrained))
        if request.format == "messages":
            require_chats(prompts)
        line_count = len(prompts) * request.samples
        hardware = _choose_hardware(request, pretrained, progress)

        file: PredictionsFile | PrintedPredictions
        if output:
            work = _describe_work(pretrained, hardware, request, prompts)
            file = PredictionsFile(output, work, line_count, request.overwrite)
        else:
            file = PrintedPredictions(progress)
        with file:
            execution = _answer_missing_rows(file, prompts, request, pretrained, hardware, progress)

        cut_prompts = [prompts[index // request.samples] for index, line in file.lines.items() if is_cut(line)]
        progress.warn_all(
            _cut_reply_warnings(cut_prompts, line_count, request.max_tokens, pretrained.spec.max_positions)
        )

    counts = dataset.counts()
    return PredictResult(
        output=str(output or STANDARD_OUTPUT),
        rows=line_count,
        cut_replies=len(cut_prompts),
        model=pretrained.name,
        adapter=pretrained.adapter_folder,
        skipped_rows=counts["skipped_rows"],
        thinking=counts["thinking"],
        warnings=warnings,
        **execution,
    )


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


def _choose_hardware(request: PredictRequest, pretrained: Pretrained, progress: Progress) -> "Hardware":
    # This imports torch, so it waits until the data has been checked.
    from lora_ops.loading.hardware import HardwareConfig, choose_hardware

    quantize = quantization_for(request, pretrained.adapter, progress)
    config = request.pick(HardwareConfig, quantize=quantize)
    return choose_hardware(config, pretrained.spec, pretrained.lora)


def _describe_work(
    pretrained: Pretrained, hardware: "Hardware", request: PredictRequest, prompts: Sequence[Prompt]
) -> str:
    """Describe all that decides the predictions. An interrupted file is continued only if this text is unchanged."""
    adapter_digest = pretrained.adapter.digest() if pretrained.adapter else None
    model_version = pretrained.commit or file_stamps(Path(pretrained.name), "*.safetensors", "config.json")
    model = (pretrained.name, model_version)
    rows = [(prompt.row.place, prompt.row.id, prompt.token_ids, prompt.references) for prompt in prompts]
    # Widening the weights changes no value, so the dtype that they are held in does not count.
    work: list[Any] = [model, adapter_digest, hardware.upcast().described(), request.max_tokens, rows]
    # The plainest work is described as the releases described it, so that their interrupted files can be continued.
    if request.temperature or request.format != "predictions":
        work.append(request.model_dump(include={"samples", "temperature", "top_p", "seed", "format"}))
    if any(prompt.row.fields for prompt in prompts):
        work.append([dict(prompt.row.fields) for prompt in prompts])
    return json.dumps(work, default=str)


def _answer_missing_rows(
    file: PredictionsFile | PrintedPredictions,
    prompts: Sequence[Prompt],
    request: PredictRequest,
    pretrained: Pretrained,
    hardware: "Hardware",
    progress: Progress,
) -> dict[str, Any]:
    """Load the model, and add a line to `file` for each prompt that has none yet. Return what the model ran on."""
    from lora_ops.commands.frozen_model import load_frozen_model
    from lora_ops.evaluation.generation import Drawing, GenerationEvaluator
    from lora_ops.training.memory_fit import Workload

    if file.lines:
        progress.note(f"Continuing after the {counted(len(file.lines), 'row')} of an interrupted run")
    work = Workload(
        examples=(),
        stream_weights=request.stream_weights,
        prompts=prompts,
        reply_tokens=request.max_tokens,
        samples=request.samples,
    )
    model = load_frozen_model(pretrained, hardware, work, progress)
    evaluator = GenerationEvaluator(prompts, request.max_tokens, pretrained, progress, request.pick(Drawing))
    references = references_by_prompt(prompts)
    try:
        for index, answer in evaluator.answers(model, done=set(file.lines)):
            prompt_index, sample = divmod(index, request.samples)
            if request.format == "messages":
                file.add(index, chat_line(prompts[prompt_index], answer))
            else:
                file.add(index, prediction_line(prompts[prompt_index], sample, answer, references[prompt_index]))
            progress.advance(len(file.lines), evaluator.reply_count, unit="row")
    except KeyboardInterrupt:
        message = f"Stopped after {len(file.lines):,} of {counted(evaluator.reply_count, 'row')}."
        raise Interrupted("interrupted", message, file.after_interruption) from None
    return model.replica.execution()
