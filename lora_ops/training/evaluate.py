"""`optimize eval`."""

import math
import sys
from functools import partial

from lora_ops.data.dataset import load_dataset
from lora_ops.data.sources import locate
from lora_ops.memory.tiling import tiling_for
from lora_ops.pretrained import find_pretrained
from lora_ops.requests import EvalRequest
from lora_ops.results import EvalResult
from mlkit_core.errors import Failed
from mlkit_core.progress import Progress


def evaluate(request: EvalRequest, progress: Progress) -> EvalResult:
    pretrained, data = find_pretrained(request, request.trust_remote_code), locate(request.data)
    from lora_ops.loading.hardware import choose_hardware, explaining_exhaustion

    hardware = choose_hardware(request)
    dataset = load_dataset(data, request, pretrained, progress)
    from lora_ops.loading.assembly import equip
    from lora_ops.loading.weights import load_adapter, load_base
    from lora_ops.training.batches import count_supervised
    from lora_ops.training.runner import Runner

    with explaining_exhaustion():
        hardware = hardware.for_checkpoint(pretrained, request)
        model = load_base(pretrained, hardware)
        if pretrained.adapter:
            model = load_adapter(model, pretrained.adapter, trainable=False)
        hardware = equip(model, hardware, "keep", request.backend, None)
        runner = Runner(model, hardware, tiling_for(hardware.device.type).micro_batch_tokens)
        loss = runner.evaluate(dataset.examples, partial(progress.advance, unit="batch"))
    if not math.isfinite(loss):
        raise Failed("non_finite_loss", "The loss is not finite.", "Try --dtype float32, and check the weights.")
    return EvalResult(
        loss=loss,
        perplexity=math.exp(loss) if loss < math.log(sys.float_info.max) else None,
        supervised_tokens=count_supervised(dataset.examples),
        rows=len(dataset.examples),
        model=pretrained.name,
        adapter=pretrained.adapter_folder,
        peak_bytes=runner.peak_bytes(),
        **runner.execution(),
        **dataset.counts(),
    )
