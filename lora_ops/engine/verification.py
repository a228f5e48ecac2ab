"""Compares one layer of each kind with transformers' own on a few tokens, before the fused path is trusted.

A spec describes a family as it was when mlkit was written. This catches a release of transformers, or a patch, that
computes something else. Both sides run in float32 without adapters, so that the bound is tight in any dtype.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lora_ops.architectures.registry import describe
from lora_ops.architectures.spec import ModelSpec, RecurrentSpec
from lora_ops.engine.blocks.interface import PER_LAYER_INPUT, Compute
from lora_ops.engine.build import read_decoder
from lora_ops.engine.frozen import dense_weight, is_4bit
from lora_ops.engine.fused import embed
from lora_ops.engine.head import Head
from lora_ops.engine.modules import Unsupported, evaluating, without_autocast
from lora_ops.engine.packing import PackedBatch
from lora_ops.engine.private_apis import replacing_children, using_eager_implementations, using_pytorch_recurrences
from lora_ops.engine.weights.interface import WeightStore
from lora_ops.kernels.interface import REFERENCE
from lora_ops.kernels.matmul import upcast
from lora_ops.kernels.rows import Rows
from lora_ops.memory.tiling import tiling_for
from lora_ops.overrides import overriding
from mlkit_core.errors import MlkitError, first_line

if TYPE_CHECKING:
    from bitsandbytes.nn import Linear4bit
    from transformers import PreTrainedModel

TRIAL_TOKENS = 9
TRIAL_WINDOW = 3
"""A sliding window is shrunk to this size, so that the trial's few tokens reach beyond it."""
TOLERANCE = 1e-4
TF32_TOLERANCE = 1e-2
_MATMULS = (F.linear, F.conv1d, torch.matmul, Tensor.matmul, Tensor.__matmul__)


def verify_layers(model: "PreTrainedModel", spec: ModelSpec, weights: WeightStore) -> None:
    """Raise `Unsupported`, naming the first layer that differs, unless mlkit computes what transformers does."""
    checked_layers = sorted(spec.layers.index(kind) for kind in spec.layer_kinds)
    uses_tf32 = model.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    tolerance = TF32_TOLERANCE if uses_tf32 else TOLERANCE
    with torch.no_grad(), without_autocast(model.device), evaluating(model), _simplified(model, spec, checked_layers):
        errors = _measure_errors(model, weights, checked_layers)
    for name, error in errors.items():
        is_close = error < tolerance  # This is false for NaN too.
        if not is_close:
            raise Unsupported(f"mlkit's {name} differs from transformers' own by {error:.1e}")


def _measure_errors(model: "PreTrainedModel", weights: WeightStore, checked_layers: list[int]) -> dict[str, float]:
    """Run both sides on the simplified model, and return the error of each checked layer and of the head, by name."""
    spec = describe(model.config.to_dict())  # The config now has the small window.
    batch = _trial_batch(spec, model.device)
    try:
        with _InFloat32():
            theirs = _transformers_outputs(model, spec, weights, batch, checked_layers)
            ours = _fused_outputs(model, spec, weights, batch, checked_layers)
            return {name: _relative_error(ours[name], expected) for name, expected in zip(ours, theirs, strict=True)}
    except (Unsupported, MlkitError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A changed module may raise anything.
        raise Unsupported(f"its layers could not be compared with transformers' own ({first_line(error)})") from error


def _trial_batch(spec: ModelSpec, device: torch.device) -> PackedBatch:
    """Return one short sequence whose positions are far apart, so that a mistake in RoPE or its scaling shows."""
    token_ids = torch.linspace(0.1, 0.5, TRIAL_TOKENS).mul(spec.vocab_size).long()
    highest_position = (spec.max_positions or 0) - 1
    positions = torch.arange(TRIAL_TOKENS) * max(1, highest_position // TRIAL_TOKENS)
    return PackedBatch(
        token_ids=token_ids,
        positions=positions,
        last_positions=positions[-1].expand(TRIAL_TOKENS),
        rows=Rows((TRIAL_TOKENS,), device),
        scored=torch.arange(TRIAL_TOKENS),
        targets=token_ids,
        scored_mask=torch.ones(TRIAL_TOKENS, dtype=torch.bool),
    )


def _fused_outputs(
    model: "PreTrainedModel", spec: ModelSpec, weights: WeightStore, packed: PackedBatch, checked_layers: list[int]
) -> dict[str, Tensor]:
    """Run only the checked layers and the head on the fused path, and return each output, (tokens, hidden), by name."""
    decoder = read_decoder(model, spec, weights, with_adapters=False)
    dtype = torch.promote_types(model.dtype, torch.float32)
    compute = Compute(REFERENCE, dtype, tiling_for(model.device.type))
    x, batch, per_layer_inputs = embed(decoder, packed, compute, dtype)
    outputs = {}
    for index in checked_layers:
        if per_layer_inputs:
            batch.shared[PER_LAYER_INPUT] = per_layer_inputs[index]
        x = decoder.layers[index](x, batch, keep=False, offload=None)
        outputs[spec.layer_name(index)] = x
    head = Head(model.get_output_embeddings(), spec.logit_scale, spec.logit_softcap)
    outputs["head"] = head.logits(decoder.final_norm.forward(x, compute))
    return outputs


def _transformers_outputs(
    model: "PreTrainedModel", spec: ModelSpec, weights: WeightStore, packed: PackedBatch, checked_layers: list[int]
) -> list[Tensor]:
    """Run only the checked layers and the head in the model's own forward pass, and return their outputs in order."""
    outputs: list[Tensor] = []
    layers = model.get_submodule(f"{spec.backbone}.{spec.layer_list}")
    probes: dict[str, nn.Module] = {}
    for index, layer in enumerate(layers):
        probes[str(index)] = _LayerProbe(layer, index, weights, outputs if index in checked_layers else None)
    with replacing_children(layers, probes):
        result = type(model).forward(
            model,
            input_ids=packed.token_ids[None].to(model.device),
            position_ids=packed.positions[None].to(model.device),
            attention_mask=packed.scored_mask[None].to(model.device),
            use_cache=False,
        )
    outputs.append(result.logits)
    return [output[0] for output in outputs]


def _relative_error(ours: Tensor, theirs: Tensor) -> float:
    """Return the median of the tokens' relative errors, since a MoE router may break a near tie either way."""
    by_token = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-30)
    return float(by_token.median())


class _LayerProbe(nn.Module):
    """Stands in for a layer. It runs the layer and appends its output to `outputs`, or skips it if that is None."""

    def __init__(self, layer: nn.Module, index: int, weights: WeightStore, outputs: list[Tensor] | None) -> None:
        super().__init__()
        # A plain assignment would register the layer as a submodule, which the `__getattr__` below does not find.
        vars(self).update(layer=layer, index=index, weights=weights, outputs=outputs)

    def __getattr__(self, name: str) -> Any:
        """Return the layer's own attribute, since a model may look at its layers, for example for their type."""
        return getattr(vars(self)["layer"], name)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.outputs is None:
            return hidden_states
        with self.weights.layer(self.index, prefetch=None):
            output = self.layer.forward(hidden_states, *args, **kwargs)
        self.outputs.append(output)
        return output


class _InFloat32(TorchFunctionMode):
    """Upcasts each 16-bit weight for its own matmul, so that no more than one is copied at a time."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _MATMULS:
            args = list(map(_upcast_if_tensor, args))
            kwargs = {name: _upcast_if_tensor(value) for name, value in kwargs.items()}
        result = func(*args, **kwargs)
        if func is Tensor.to and args[0].dtype == torch.float32 and result.is_floating_point() and result.itemsize == 2:
            return args[0].to(result.device)  # A convolution rounds its input to the dtype of its weight.
        return upcast(result) if func is F.embedding else result


def _upcast_if_tensor(value: object) -> object:
    return upcast(value) if isinstance(value, Tensor) else value


@contextmanager
def _simplified(model: "PreTrainedModel", spec: ModelSpec, checked_layers: list[int]) -> Iterator[None]:
    """Take away the model's adapters, special kernels and large head within the block, and shrink its window."""
    config = model.config.get_text_config()
    layers = {index: model.get_submodule(spec.layer_name(index)) for index in checked_layers}
    with ExitStack() as stack:

        def override(target: object, **attributes: object) -> None:
            stack.enter_context(overriding(target, **attributes))

        stack.enter_context(using_eager_implementations(config))
        override(model.get_output_embeddings(), forward=_stand_in_head)

        if window := getattr(config, "sliding_window", None):
            # Some modules hold their own copy of the config's window.
            layer_modules = [module for layer in layers.values() for module in layer.modules()]
            for holder in (config, *layer_modules):
                if vars(holder).get("sliding_window") == window:
                    override(holder, sliding_window=TRIAL_WINDOW)

        for module in model.get_submodule(spec.backbone).modules():
            if hasattr(module, "lora_A"):
                override(module, forward=module.base_layer.__call__)
            elif is_4bit(module):
                override(module, forward=partial(_dequantized_forward, module))

        for index, layer in layers.items():
            for body in spec.layers[index].bodies:
                if isinstance(body, RecurrentSpec):
                    stack.enter_context(using_pytorch_recurrences(layer.get_submodule(body.path)))
        yield


def _dequantized_forward(module: "Linear4bit", x: Tensor) -> Tensor:
    return F.linear(x, dense_weight(module), module.bias)


def _stand_in_head(hidden: Tensor) -> Tensor:
    """Return cheap logits that are large enough to bring out a softcap."""
    return 30 * hidden
