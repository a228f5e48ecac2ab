"""Quantizes frozen weights to 4 bits, in bitsandbytes' NF4 format with double quantization.

transformers quantizes linear modules as it reads them, and leaves a MoE's experts alone. Those are quantized here, also
as they are read, so that the whole model is never held in 16 bits.
"""

import importlib.util
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.utils import parametrize
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lora_ops.architectures.spec import ModelSpec
from lora_ops.engine.frozen import QuantizedExperts, dense_weight, is_4bit
from lora_ops.kernels import nf4
from lora_ops.loading.hardware import Hardware
from lora_ops.loading.prequantized import dequantize_8bit_linear, prequantized_options
from lora_ops.loading.pretrained import Pretrained
from lora_ops.memory.setup import NF4_SCALE_BYTES
from lora_ops.overrides import overriding
from mlkit_core.errors import Misconfigured

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState
    from bitsandbytes.nn import Linear4bit
    from peft import PeftModel

NF4_BYTES_PER_VALUE = 0.5 + NF4_SCALE_BYTES

ExpertStates = dict[tuple[nn.Module, str], list["QuantState"]]
"""This maps a module that holds experts, and the name of their parameter, to the scales of each expert."""


def require_bitsandbytes(hardware: Hardware) -> None:
    """Raise if the weights are to be held in 4 bits and bitsandbytes is not installed."""
    if hardware.quantize == "nf4" and importlib.util.find_spec("bitsandbytes") is None:
        raise Misconfigured("missing_dependency", "4-bit weights need bitsandbytes.", "Run: pip install bitsandbytes")


def loading_options(pretrained: Pretrained, hardware: Hardware, skeleton: PreTrainedModel) -> dict[str, Any]:
    """Return the arguments that make `from_pretrained` give weights that can be trained on."""
    require_bitsandbytes(hardware)
    if pretrained.spec.storage.reading != "plain":
        return prequantized_options(pretrained, skeleton)
    if hardware.quantize == "none":
        return {}
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=hardware.dtype,
    )
    return {"quantization_config": config}


@contextmanager
def quantizing_experts(hardware: Hardware) -> Iterator[ExpertStates]:
    """Pack a MoE's experts whenever they are set on their module within the block, and yield their scales.

    Pass those scales to `finish_quantizing` afterwards.
    """
    states: ExpertStates = {}

    def pack(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        """Return the parameter that PyTorch is to register in place of `weight`, or None to keep that one."""
        if weight.is_meta or not _holds_experts(module, weight):
            return None
        packed, expert_states = nf4.quantize_experts(weight.data.to(hardware.weight_dtype))
        states[module, name] = expert_states
        parameter = nn.Parameter(packed, requires_grad=False)
        # transformers has marked the weight as loaded. Without that mark, it would initialize the packed one.
        vars(parameter).update(vars(weight))
        return parameter

    with ExitStack() as stack:
        if hardware.quantize == "nf4" and hardware.config.quantize_experts:
            stack.enter_context(register_module_parameter_registration_hook(pack))
        yield states


def finish_quantizing(model: PreTrainedModel, hardware: Hardware, expert_states: ExpertStates) -> None:
    """Make packed experts dequantize when they are read, and make every 4-bit linear module ready for training."""
    for module in {module for module, _ in expert_states}:
        # The parametrizations are registered in the order of the module's parameters.
        for name, _ in list(module.named_parameters(recurse=False)):
            if (module, name) in expert_states:
                dequantizer = QuantizedExperts(expert_states[module, name])
                parametrize.register_parametrization(module, name, dequantizer, unsafe=True)
    if hardware.quantize == "nf4" and not getattr(model, "is_loaded_in_4bit", False):
        _quantize_linears(model, hardware)
    for module in model.modules():
        is_4bit_linear = hasattr(module, "quant_storage")
        if is_4bit_linear:
            _prepare_for_training(module, hardware.dtype)


def _prepare_for_training(module: "Linear4bit", compute_dtype: torch.dtype) -> None:
    module.compute_dtype = compute_dtype
    module.compute_type_is_set = True
    # At the first evaluation, bitsandbytes would repack the weights into a form that has no backward pass.
    module.support_avx512bf16_for_cpu = False


@contextmanager
def experts_as_parameters(model: PreTrainedModel) -> Iterator[None]:
    """Show PEFT each quantized stack of experts as a plain parameter of its shape, without memory behind it.

    PEFT wraps parametrized weights in another order, and so would name the adapter's tensors in a way that no
    unquantized model could load.
    """
    with ExitStack() as stack:
        for module in list(model.modules()):
            if stand_ins := _expert_stand_ins(module):
                stack.enter_context(_without_parametrizations(module, stand_ins))
        yield


def _expert_stand_ins(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return an empty parameter of the dense shape for each quantized stack of experts that the module holds."""
    stand_ins = {}
    for name, parametrizations in getattr(module, "parametrizations", {}).items():
        if isinstance(parametrizations[0], QuantizedExperts):
            stand_ins[name] = parametrizations[0].stand_in(parametrizations.original.device)
    return stand_ins


@contextmanager
def _without_parametrizations(module: nn.Module, stand_ins: dict[str, nn.Parameter]) -> Iterator[None]:
    """Within the block, make the module look as if it had these plain parameters and had never been parametrized.

    PyTorch parametrizes a module by giving it a new class and a child called `parametrizations`. Both are hidden here,
    the second through nn.Module's private `_parameters` and `_modules`.
    """
    parametrized_class = type(module)
    children = {name: child for name, child in module._modules.items() if name != "parametrizations"}
    module.__class__ = parametrize.type_before_parametrizations(module)
    try:
        with overriding(module, _parameters=stand_ins | module._parameters, _modules=children):
            yield
    finally:
        module.__class__ = parametrized_class


def quantize_in_place(model: PreTrainedModel, hardware: Hardware) -> None:
    """Quantize a model that is already in memory, just as loading it would have."""
    with quantizing_experts(hardware) as states:
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, weight)  # Setting a parameter again runs the hook that packs experts.
    finish_quantizing(model, hardware, states)


def dequantize_in_place(model: "PreTrainedModel | PeftModel", dtype: torch.dtype) -> None:
    """Replace each 4-bit or 8-bit weight by the values that it stands for."""
    for name, module in list(model.named_modules()):
        if is_4bit(module):
            model.set_submodule(name, _dequantize_4bit_linear(module, dtype))
        elif type(module).__name__ == "Linear8bitLt":
            model.set_submodule(name, dequantize_8bit_linear(module, dtype))
        if parametrize.is_parametrized(module):
            _dequantize_experts(module, dtype)
    model.is_loaded_in_4bit = False
    model.is_loaded_in_8bit = False


def restore_transposed_linears(model: PreTrainedModel, skeleton: PreTrainedModel) -> None:
    """Turn dequantized linear modules back into the `Conv1D` that GPT-2 has, whose weight is stored as (in, out)."""
    for name, original in skeleton.named_modules():
        dense = model.get_submodule(name) if isinstance(original, Conv1D) else None
        if isinstance(dense, nn.Linear):
            original.weight = nn.Parameter(dense.weight.T.contiguous(), requires_grad=False)
            original.bias = dense.bias
            model.set_submodule(name, original)


def _dequantize_4bit_linear(module: "Linear4bit", dtype: torch.dtype) -> nn.Linear:
    dense = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
    dense.weight = nn.Parameter(dense_weight(module).to(dtype), requires_grad=False)
    dense.bias = module.bias
    return dense


def _dequantize_experts(module: nn.Module, dtype: torch.dtype) -> None:
    """Replace each of the module's parametrized weights by a plain parameter with the same values."""
    for name in list(cast(nn.ModuleDict, module.parametrizations)):
        weight = getattr(module, name).to(dtype)
        parametrize.remove_parametrizations(module, name, leave_parametrized=False)
        setattr(module, name, nn.Parameter(weight, requires_grad=False))


def count_quantizable_values(model: PreTrainedModel, hardware: Hardware) -> int:
    """Return how many of the model's values NF4 would hold in 4 bits."""
    weights = [module.weight for module in _quantizable_linears(model).values()]
    weights += _quantizable_experts(model, hardware).values()
    return sum(weight.numel() for weight in weights)


def quantizable_names(model: PreTrainedModel, hardware: Hardware, spec: ModelSpec) -> set[str]:
    """Return the parameters that loading would quantize. A 4-bit checkpoint has already chosen its linear modules."""
    if hardware.quantize != "nf4":
        return set()
    names = set(_quantizable_experts(model, hardware))
    if not spec.stored_in_4_bits:
        names.update(f"{name}.weight" for name in _quantizable_linears(model))
    return names


def replace_with_4bit(model: PreTrainedModel, name: str, packed: Tensor, state: "QuantState") -> nn.Module:
    """Replace the linear module `name` by one of bitsandbytes' that has these bytes and scales, and return that."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    out_features, in_features = state.shape
    storage_options = {
        "compress_statistics": state.nested,
        "quant_type": state.quant_type,
        "quant_storage": packed.dtype,
    }
    module: nn.Module = Linear4bit(in_features, out_features, bias=False, device="meta", **storage_options)
    module.weight = Params4bit(
        packed, quant_state=state, blocksize=state.blocksize, module=module, bnb_quantized=True, **storage_options
    )
    module.quant_state = state
    module.bias = model.get_submodule(name).bias
    model.set_submodule(name, module)
    return module


def _holds_experts(module: nn.Module, weight: Tensor) -> bool:
    """Return whether the weight is a MoE's stack of matrices, with one for each expert."""
    return weight.ndim == 3 and type(module).__name__.endswith("Experts")


def _quantizable_experts(model: PreTrainedModel, hardware: Hardware) -> dict[str, Tensor]:
    """Return the stacks of experts by their parameter names, unless the experts are to stay unquantized."""
    if not hardware.config.quantize_experts:
        return {}
    experts = {}
    for module_name, module in model.named_modules():
        for name, weight in module.named_parameters(prefix=module_name, recurse=False):
            if _holds_experts(module, weight):
                experts[name] = weight
    return experts


def _quantizable_linears(model: PreTrainedModel) -> dict[str, nn.Linear | Conv1D]:
    """Return every linear module but the head, by its name."""
    head = model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
    }


def _quantize_linears(model: PreTrainedModel, hardware: Hardware) -> None:
    """Replace each linear module by a 4-bit one, freeing its dense weight before going on to the next."""
    for name, dense in _quantizable_linears(model).items():
        weight = dense.weight.data.T if isinstance(dense, Conv1D) else dense.weight.data
        packed, state = nf4.quantize(weight.to(hardware.device))
        replace_with_4bit(model, name, packed, state)
        del dense.weight
    model.is_loaded_in_4bit = True
