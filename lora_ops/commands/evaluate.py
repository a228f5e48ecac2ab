"""`optimize eval`."""

import gc
import math
import sys
from functools import partial
from pathlib import Path

from lora_ops.commands.requests import EvalRequest
from lora_ops.commands.results import EvalResult
from lora_ops.data.examples import count_supervised
from lora_ops.data.loader import load_dataset
from lora_ops.data.sources import locate
from lora_ops.failures import translating_oom_errors
from lora_ops.launch.recorded import (
    beta_for,
    data_config,
    objective_for,
    quantization_for,
    require_exact_log_probs,
    tokenizer_for,
)
from lora_ops.loading.pretrained import Pretrained, find_pretrained
from lora_ops.memory.tiling import tiling_for
from mlkit_core.errors import Failed, NotFound
from mlkit_core.progress import Progress


def evaluate(request: EvalRequest, progress: Progress) -> EvalResult:
    pretrained, data = find_pretrained(request.model, request.adapter, request.trust_remote_code), locate(request.data)
    from lora_ops.evaluation.loss import LossEvaluator
    from lora_ops.evaluation.reference import reference_log_probs, with_reference
    from lora_ops.loading.assembly import load_for_evaluation
    from lora_ops.loading.hardware import HardwareConfig, choose_hardware
    from lora_ops.objectives.preference import objective_named

    recorded, advance = (
        pretrained.adapter.settings if pretrained.adapter else {},
        partial(progress.advance, unit="batch"),
    )
    with translating_oom_errors(), progress.collecting_warnings() as warnings:
        config = request.pick(HardwareConfig, quantize=quantization_for(request, pretrained.adapter, progress))
        hardware = choose_hardware(config, pretrained.spec, pretrained.lora)
        tokenizer = tokenizer_for(request, pretrained)
        dataset = load_dataset(data, data_config(request, pretrained, progress), tokenizer, progress)
        name = objective_for(request.objective, dataset, recorded.get("objective"))
        objective = objective_named(name, beta_for(request.beta, name, progress, recorded.get("beta")) or 0)

        def evaluator_of(source: Pretrained) -> LossEvaluator:
            loaded, tokens = load_for_evaluation(source, hardware), tiling_for(hardware.device.type).micro_batch_tokens
            require_exact_log_probs(name, loaded.model.mlkit_report.path, loaded.model.mlkit_report.path_reason)
            return LossEvaluator(loaded, objective, tokens, progress.warn)

        rows = dataset.examples
        if name == "dpo":
            rows = with_reference(
                rows, reference_log_probs(evaluator_of(_reference(pretrained, progress)), rows, advance)
            )
            gc.collect()  # a model is freed only with its reference cycles
        evaluator = evaluator_of(pretrained)
        figures = evaluator.evaluate(rows, advance)
    if not math.isfinite(loss := figures["loss"]):
        raise Failed("non_finite_loss", "The loss is not finite.", "Try --dtype float32, and check the weights.")
    return EvalResult(
        perplexity=math.exp(loss) if name == "sft" and loss < math.log(sys.float_info.max) else None,
        supervised_tokens=count_supervised(rows),
        rows=len(rows),
        model=pretrained.name,
        adapter=pretrained.adapter_folder,
        objective=name,
        peak_bytes=evaluator.peak_bytes(),
        **evaluator.execution() | figures,
        **dataset.counts() | {"warnings": warnings},
    )


def _reference(pretrained: Pretrained, progress: Progress) -> Pretrained:
    """What DPO trained the adapter away from: the adapter that it continued, or else the base model."""
    if not pretrained.adapter:
        progress.warn(
            "Without an adapter the model is its own reference, so DPO's rewards are zero. Try --objective simpo."
        )
    recorded = pretrained.adapter.settings if pretrained.adapter else {}
    earlier = recorded.get("adapter") if recorded.get("objective") == "dpo" else None
    if earlier and not (Path(earlier).is_dir() and earlier != pretrained.adapter_folder):
        message = f"The adapter's reference is the adapter that was in {earlier}, which is no longer there."
        raise NotFound("adapter_not_found", message, "Restore it, or use --objective simpo, which needs no reference.")
    return find_pretrained(pretrained.name, earlier, pretrained.trust_remote_code)
