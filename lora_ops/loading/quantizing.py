"""4-bit weights, in bitsandbytes' NF4 format with its scales quantised too."""

import importlib.util
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from lora_ops.loading.hardware import Hardware
from lora_ops.memory.precision import is_stored_in_4_bits
from lora_ops.pretrained import Pretrained
from mlkit_core.errors import BadInput, Misconfigured


def loading_options(pretrained: Pretrained, hardware: Hardware) -> dict[str, Any]:
    """What makes `from_pretrained` quantise each matrix as it is read. A quantised checkpoint needs nothing."""
    config = pretrained.config.to_dict()
    if hardware.quantize == "none":
        return {}
    if importlib.util.find_spec("bitsandbytes") is None:
        raise Misconfigured("missing_dependency", "4-bit weights need bitsandbytes.", "Run: pip install bitsandbytes")
    if is_stored_in_4_bits(config):
        return {}
    if config.get("quantization_config"):
        message = f"{pretrained.name} is already quantised in another format."
        raise BadInput("bad_model", message, "Leave --quantize out, or give the 16-bit model.")
    from transformers import BitsAndBytesConfig

    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=hardware.dtype,
    )
    return {"quantization_config": nf4}


def layer_matrices(model: Any) -> dict[str, Any]:
    """The modules that are quantised: every linear one but the head."""
    head = model.get_output_embeddings()
    return {
        name: each for name, each in model.named_modules() if isinstance(each, nn.Linear | Conv1D) and each is not head
    }


def quantize_layers(model: Any, hardware: Hardware) -> None:
    """The same for a model that is already in memory."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for name, dense in layer_matrices(model).items():
        weight = dense.weight.data.T.contiguous() if isinstance(dense, Conv1D) else dense.weight.data
        packed: Any = Linear4bit(*reversed(weight.shape), bias=False, quant_type="nf4", device="meta")
        packed.weight = Params4bit(weight, quant_type="nf4", module=packed).to(hardware.device)
        packed.bias = dense.bias
        model.set_submodule(name, packed)
        del dense.weight
    model.is_loaded_in_4bit = True
    ready_for_training(model, hardware)


def ready_for_training(model: Any, hardware: Hardware) -> None:
    for module in model.modules():
        if hasattr(module, "quant_storage"):
            module.compute_dtype, module.compute_type_is_set = hardware.dtype, True
            # At the first evaluation, bitsandbytes would repack the weights into a form that has no backward pass.
            module.support_avx512bf16_for_cpu = False
