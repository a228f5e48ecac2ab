"""`optimize eval`."""

import math
import sys
from functools import partial

from lora_ops.commands.requests import EvalRequest
from lora_ops.commands.results import EvalResult
from lora_ops.data.dataset import load_dataset
from lora_ops.data.examples import count_supervised
from lora_ops.data.sources import locate
from lora_ops.failures import translating_oom_errors
from lora_ops.launch.recorded import data_config, quantization_for, tokenizer_for
from lora_ops.loading.pretrained import find_pretrained
from lora_ops.memory.tiling import tiling_for
from mlkit_core.errors import Failed
from mlkit_core.progress import Progress


def evaluate(request: EvalRequest, progress: Progress) -> EvalResult:
    pretrained, data = find_pretrained(request.model, request.adapter, request.trust_remote_code), locate(request.data)
    from lora_ops.evaluation.loss import LossEvaluator
    from lora_ops.loading.assembly import load_for_evaluation
    from lora_ops.loading.hardware import HardwareConfig, choose_hardware
    from lora_ops.objectives.sft import Sft

    with translating_oom_errors(), progress.collecting_warnings() as warnings:
        config = request.pick(HardwareConfig, quantize=quantization_for(request, pretrained.adapter, progress))
        hardware = choose_hardware(config, pretrained.spec, pretrained.lora)
        tokenizer = tokenizer_for(request, pretrained)
        dataset = load_dataset(data, data_config(request, pretrained, progress), tokenizer, progress)
        tokens = tiling_for(hardware.device.type).micro_batch_tokens
        evaluator = LossEvaluator(load_for_evaluation(pretrained, hardware), Sft(), tokens, progress.warn)
        loss = evaluator.evaluate(dataset.examples, partial(progress.advance, unit="batch"))
    if not math.isfinite(loss):
        raise Failed("non_finite_loss", "The loss is not finite.", "Try --dtype float32, and check the weights.")
    return EvalResult(
        loss=loss,
        perplexity=math.exp(loss) if loss < math.log(sys.float_info.max) else None,
        supervised_tokens=count_supervised(dataset.examples),
        rows=len(dataset.examples),
        model=pretrained.name,
        adapter=pretrained.adapter_folder,
        peak_bytes=evaluator.peak_bytes(),
        **evaluator.execution(),
        **dataset.counts() | {"warnings": warnings},
    )
