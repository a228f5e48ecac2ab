"""`optimize merge`."""

from pathlib import Path
from typing import Any

from lora_ops.pretrained import ADAPTER_CONFIG, find_pretrained
from lora_ops.requests import HardwareOptions, MergeRequest
from lora_ops.results import MergeResult
from lora_ops.training.output import require_writable
from mlkit_core.confinement import permitted
from mlkit_core.errors import BadInput
from mlkit_core.files import sole_writer, staged
from mlkit_core.progress import Progress
from mlkit_core.retries import once

_WEIGHT_FILES = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")


@once(MergeResult)
def merge(request: MergeRequest, progress: Progress) -> MergeResult:
    pretrained = find_pretrained(request, request.trust_remote_code)
    assert pretrained.adapter is not None
    output = permitted(request.output, writing=True).resolve()
    with sole_writer(output):
        require_writable(output, request.overwrite, [Path(pretrained.name), pretrained.adapter.folder])
        if (output / ADAPTER_CONFIG).exists():
            message = f"{output} holds an adapter, which transformers would apply on top of the merged model."
            raise BadInput("bad_path", message, "Choose another --output.")
        from lora_ops.loading.hardware import choose_hardware, explaining_exhaustion
        from lora_ops.loading.weights import load_adapter, load_base
        from lora_ops.training.artifacts import TOKENIZER_FILES

        dtype = "float32" if request.dtype == "auto" else request.dtype
        hardware = choose_hardware(HardwareOptions(device="cpu", dtype=dtype))
        progress.note(f"Merging {pretrained.adapter.folder} into {pretrained.name}")
        with explaining_exhaustion():
            base = load_base(pretrained, hardware)
            packed = getattr(base, "is_loaded_in_4bit", False)
            if packed:  # merged back into 4 bits, the update would be rounded away
                base = base.dequantize().to(hardware.dtype)
            model = load_adapter(base, pretrained.adapter, trainable=False)
            untied = _untie_if_adapted(model.get_base_model())
            merged = model.merge_and_unload(safe_merge=True)
        with staged(output, superseded=(*_WEIGHT_FILES, *TOKENIZER_FILES)) as staging:
            merged.save_pretrained(staging, save_original_format=not packed)
            pretrained.tokenizer.save_pretrained(staging)
    return MergeResult(output=str(output), model=pretrained.name, dtype=dtype, untied_embeddings=untied)


def _untie_if_adapted(model: Any) -> bool:
    """Merging into one of two tied matrices would change both, and loading would tie them again."""
    import torch

    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    adapted = any(type(module).__module__.startswith("peft.") for module in (embeddings, head))
    if not adapted or not getattr(model.config, "tie_word_embeddings", False):
        return False
    for module in head.modules():
        if isinstance(module, torch.nn.Linear) and module.weight.shape == embeddings.weight.shape:
            module.weight = torch.nn.Parameter(module.weight.detach().clone(), requires_grad=False)
    model.config.tie_word_embeddings = False
    return True
