"""Builds the fused path's layers from a PEFT model and its spec, or says why that path does not fit the model.

A model is read again whenever it has changed, so switching, merging or disabling adapters takes effect at once.
Whatever is looked at here must therefore be watched in `model_state.py`.
"""

from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from lora_ops.architectures import spec as specs
from lora_ops.engine.blocks.attention import AttentionBlock, shared_kv_names
from lora_ops.engine.blocks.composite import NormedBlock, ParallelBlock
from lora_ops.engine.blocks.convolution import CausalConvolution, ShortConvBlock
from lora_ops.engine.blocks.delta_net import DeltaNetBlock
from lora_ops.engine.blocks.experts import ExpertProjection
from lora_ops.engine.blocks.interface import PER_LAYER_INPUT, Block, Norm
from lora_ops.engine.blocks.mlp import MlpBlock
from lora_ops.engine.blocks.moe import MoeBlock
from lora_ops.engine.blocks.projection import Lora, Projection, ProjectionGroup
from lora_ops.engine.frozen import (
    FrozenLinear,
    QuantizedExperts,
    expert_matrices,
    is_4bit,
    is_dtensor,
    is_sharded,
    weight_reader,
)
from lora_ops.engine.layer import Layer, Sublayer
from lora_ops.engine.modules import (
    Unsupported,
    class_name,
    is_lora_layer,
    is_trainable,
    require_no_hooks,
    require_stock,
)
from lora_ops.engine.weights.interface import WeightStore
from lora_ops.kernels.rows import AttentionOptions

if TYPE_CHECKING:
    from peft.tuners.lora import LoraLayer
    from transformers import PreTrainedModel

_LORA_LINEAR_CLASSES = {"peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit"}
_LORA_PARAMETER_CLASS = "peft.tuners.lora.layer.ParamWrapper"


@dataclass(frozen=True)
class Decoder:
    """Holds a model's decoder in the form that the fused path runs. Its tensors are the model's own, not copies."""

    spec: specs.ModelSpec
    backbone: "PreTrainedModel"
    """This is the transformers module that holds the embeddings and the layers."""
    layers: list[Layer]
    final_norm: Norm
    weights: WeightStore
    dropouts: list[Lora]
    """These adapters have dropout. Each batch draws their seeds in this order."""

    @property
    def drops_out(self) -> bool:
        return bool(self.dropouts)


def read_decoder(
    model: "PreTrainedModel", spec: specs.ModelSpec, weights: WeightStore, with_adapters: bool = True
) -> Decoder:
    """Build the fused path's layers over a model's tensors. Raise `Unsupported` if they would compute anything else."""
    layers = []
    dropouts = []
    devices = set()
    try:
        backbone = attrgetter(spec.backbone)(model)
        layer_modules = getattr(backbone, spec.layer_list)
        if len(layer_modules) < len(spec.layers):
            raise Unsupported("the model has fewer layers than its config says")
        for index, layer_spec in enumerate(spec.layers):
            reader = _ModuleReader(layer_modules[index], spec.layer_name(index), with_adapters)
            layers.append(reader.read_layer(layer_spec, index, weights))
            dropouts += reader.dropouts
            devices.add(reader.device)
        final_norm = _ModuleReader(backbone, spec.backbone, with_adapters).read_norm(spec.final_norm)
    except AttributeError as error:
        raise Unsupported(f"the model is not built as mlkit knows {spec.family} to be ({error})") from error
    devices.add(final_norm.weight.device)
    if len(devices) > 1:
        raise Unsupported("the layers are spread over several devices")
    return Decoder(spec, backbone, layers, final_norm, weights, dropouts)


class _BareParameter(NamedTuple):
    """Locates a weight that is not in an `nn.Linear`, as those of a MoE's router and experts are not."""

    owner: nn.Module
    name: str
    lora: Lora | None


class _ModuleReader:
    """Turns the modules below one root, a layer or the backbone, into blocks, and collects what is trained there."""

    def __init__(self, root: nn.Module, root_name: str, with_adapters: bool) -> None:
        self.device = next(root.parameters()).device
        self.dropouts: list[Lora] = []
        self._root = root
        self._root_name = root_name
        self._with_adapters = with_adapters
        self._adapters: list[Lora] = []

    def read_layer(self, spec: specs.LayerSpec, index: int, weights: WeightStore) -> Layer:
        """Build the decoder layer that the root module is."""
        if not is_sharded(self._root):  # A sharded layer has FSDP's class and hooks, whose work `weights` does.
            require_stock(self._root, self._root_name)
        sublayers = [Sublayer(sublayer, self._read_normed_block(sublayer)) for sublayer in spec.sublayers]
        reads: list[str] = []
        writes: list[str] = []
        for body in spec.bodies:
            if isinstance(body, specs.AttentionSpec):
                reads += shared_kv_names(body.reuses_kv)
                writes += shared_kv_names(body.shares_kv)
            elif isinstance(body, specs.MlpSpec) and body.gates_per_layer_input:
                reads.append(PER_LAYER_INPUT)
        return Layer(
            sublayers=sublayers,
            output_scale=self._frozen_tensor(spec.output_scale) if spec.output_scale else None,
            adapters=self._adapters,
            reads=tuple(reads),
            writes=tuple(writes),
            index=index,
            weights=weights,
        )

    def read_norm(self, spec: specs.NormSpec) -> Norm:
        """Build a frozen norm from the module, or the bare weight, at the spec's path."""
        module = self._find(spec.path)
        if isinstance(module, Tensor):  # A router's norm has only a weight, which is divided by √width.
            return Norm(self._frozen_tensor(spec.path), spec.offset, spec.eps, weight_scale=spec.width**-0.5)
        if is_trainable(module):
            raise Unsupported(f"{self._full_name(spec.path)} is trainable")
        require_stock(module, self._full_name(spec.path))
        if spec.has_weight:
            weight = self._frozen_tensor(f"{spec.path}.weight")
        else:
            weight = torch.ones(spec.width, device=self.device)
        return Norm(weight, spec.offset, spec.eps)

    def _read_optional_norm(self, spec: specs.NormSpec | None) -> Norm | None:
        return self.read_norm(spec) if spec else None

    def _read_normed_block(self, spec: specs.SublayerSpec) -> NormedBlock:
        return NormedBlock(
            pre_norm=self._read_optional_norm(spec.pre_norm),
            block=self._read_block(spec.body),
            post_norm=self._read_optional_norm(spec.post_norm),
        )

    def _read_block(self, spec: specs.Body) -> Block:
        if isinstance(spec, specs.ParallelSpec):
            return ParallelBlock([self._read_normed_block(branch) for branch in spec.branches])
        # A block never calls its module, so it must have no code of anyone else's.
        require_stock(self._find(spec.path), self._full_name(spec.path))
        if isinstance(spec, specs.MoeSpec):
            return self._read_moe(spec)
        if isinstance(spec, specs.MlpSpec):
            return self._read_mlp(spec)
        if isinstance(spec, specs.ShortConvSpec):
            return self._read_short_conv(spec)
        if isinstance(spec, specs.DeltaNetSpec):
            return self._read_delta_net(spec)
        return self._read_attention(spec)

    def _read_short_conv(self, spec: specs.ShortConvSpec) -> ShortConvBlock:
        return ShortConvBlock(
            inputs=ProjectionGroup([self._read_projection(linear) for linear in spec.inputs]),
            convolution=self._read_convolution(spec.convolution),
            output=self._read_projection(spec.output),
        )

    def _read_delta_net(self, spec: specs.DeltaNetSpec) -> DeltaNetBlock:
        return DeltaNetBlock(
            spec=spec,
            inputs=ProjectionGroup([self._read_projection(linear) for linear in spec.inputs]),
            convolution=self._read_convolution(spec.convolution),
            log_rates=self._frozen_tensor(f"{spec.path}.A_log"),
            decay_bias=self._frozen_tensor(f"{spec.path}.dt_bias"),
            norm=self.read_norm(spec.norm),
            output=self._read_projection(spec.output),
        )

    def _read_convolution(self, spec: specs.ConvolutionSpec) -> CausalConvolution:
        module = self._find(spec.path)
        require_stock(module, self._full_name(spec.path))
        if is_trainable(module):
            raise Unsupported(f"{self._full_name(spec.path)} is trainable")
        return CausalConvolution(module)

    def _read_attention(self, spec: specs.AttentionSpec) -> AttentionBlock:
        sinks = self._frozen_tensor(f"{spec.path}.sinks") if spec.has_sinks else None
        return AttentionBlock(
            spec=spec,
            inputs=ProjectionGroup([self._read_projection(linear) for linear in spec.inputs]),
            output=self._read_projection(spec.output),
            norms=tuple(self._read_optional_norm(norm) for norm in (spec.q_norm, spec.k_norm, spec.v_norm)),
            options=AttentionOptions(spec.scale, spec.window, spec.softcap, sinks),
        )

    def _read_mlp(self, spec: specs.MlpSpec) -> MlpBlock:
        inputs = [self._read_projection(linear) for linear in spec.inputs]
        if spec.output_gate:
            inputs.append(self._read_projection(spec.output_gate))
        return MlpBlock(spec, ProjectionGroup(inputs), self._read_projection(spec.output))

    def _read_moe(self, spec: specs.MoeSpec) -> MoeBlock:
        router = self._read_projection(spec.router)
        gate_up = self._read_bare_parameter(spec.gate_up)
        down = self._read_bare_parameter(spec.down)
        gate_up_bias = getattr(gate_up.owner, f"{gate_up.name}_bias") if spec.gate_up.bias else None
        down_bias = getattr(down.owner, f"{down.name}_bias") if spec.down.bias else None
        return MoeBlock(
            spec=spec,
            router=router,
            gate_up=_expert_projection(gate_up, gate_up_bias, spec.transposed),
            down=_expert_projection(down, None, spec.transposed),
            down_bias=down_bias,
            router_norm=self._read_optional_norm(spec.router_norm),
            expert_norm=self._read_optional_norm(spec.expert_norm),
            expert_scales=self._frozen_tensor(spec.expert_scales) if spec.expert_scales else None,
        )

    def _read_projection(self, spec: specs.LinearSpec) -> Projection:
        if spec.kind == "router":
            module, _, lora = self._read_bare_parameter(spec)
        else:
            module, lora = self._read_linear(spec)
        frozen = FrozenLinear(weight_reader(module), getattr(module, "bias", None))
        return Projection(frozen, lora)

    def _read_linear(self, spec: specs.LinearSpec) -> tuple[nn.Module, Lora | None]:
        """Return the frozen linear module at the spec's path, without PEFT's wrapper, and its adapter."""
        module = self._find(spec.path)
        name = self._full_name(spec.path)
        lora = None
        if class_name(module) in _LORA_LINEAR_CLASSES:
            lora = self._read_adapter(module, name)
            module = module.base_layer
        if type(module) is not nn.Linear and not is_4bit(module):
            raise Unsupported(f"{name} is a {class_name(module)}")
        require_no_hooks(module, name)
        if is_trainable(module):
            raise Unsupported(f"{name} has a trainable weight or bias")
        return module, lora

    def _read_bare_parameter(self, spec: specs.LinearSpec) -> _BareParameter:
        """Find a parameter's module and adapter. PEFT nests a wrapper around the module for each adapted parameter."""
        owner_path, _, parameter_name = spec.path.rpartition(".")
        module = self._find(owner_path)
        name = self._full_name(owner_path)
        lora = None
        while class_name(module) == _LORA_PARAMETER_CLASS:
            if module.parameter_name == parameter_name:
                if lora:
                    raise Unsupported("several adapters are active at once")
                lora = self._read_adapter(module, name, spec)
            module = module.base_layer
        require_stock(module, name)
        if is_trainable(module) or _has_foreign_parametrization(module):
            raise Unsupported(f"{name} has a trainable or parametrized weight")
        return _BareParameter(module, parameter_name, lora)

    def _read_adapter(
        self, module: "LoraLayer", name: str, bare_parameter: specs.LinearSpec | None = None
    ) -> Lora | None:
        """Return the active adapter of one of PEFT's wrappers, or None if its forward pass would apply none."""
        require_no_hooks(module, name)
        if module.disable_adapters and module.merged:
            module.unmerge()  # PEFT's own forward pass does the same.
        active = [adapter for adapter in module.active_adapters if adapter in module.lora_A]
        if module.disable_adapters or module.merged or not active or not self._with_adapters:
            return None
        if len(active) > 1:
            raise Unsupported("several adapters are active at once")
        (adapter,) = active
        if adapter in module.lora_variant:
            variant = "DoRA" if module.use_dora.get(adapter) else type(module.lora_variant[adapter]).__name__
            raise Unsupported(f"the adapter uses {variant}")

        a = module.lora_A[adapter]
        b = module.lora_B[adapter]
        dropout = module.lora_dropout[adapter]
        probability = dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0
        if b.bias is not None:
            raise Unsupported(f"the adapter on {name} has a bias")
        if probability == 1:
            raise Unsupported(f"the adapter on {name} has a dropout of 1")
        if is_dtensor(a.weight):
            raise Unsupported(f"the adapter on {name} is sharded")
        if bare_parameter and a.in_features != bare_parameter.in_features:
            raise Unsupported(f"the adapter on {name} has its features swapped")

        experts = bare_parameter.experts if bare_parameter and bare_parameter.kind == "experts" else None
        if experts and probability:
            raise Unsupported(f"the adapter on the experts of {name} has dropout")
        lora = Lora(a.weight, b.weight, float(module.scaling[adapter]), probability, experts)
        self._adapters.append(lora)
        if probability:
            self.dropouts.append(lora)
        return lora

    def _frozen_tensor(self, path: str) -> Tensor:
        """Return the tensor at a path, which must be neither trainable nor sharded."""
        tensor: Tensor = self._find(path)
        if tensor.requires_grad:
            raise Unsupported(f"{self._full_name(path)} is trainable")
        if is_dtensor(tensor):
            raise Unsupported(f"{self._full_name(path)} is sharded")
        return tensor

    def _find(self, path: str) -> Any:
        """Return the module or tensor at a dotted path below the root."""
        return attrgetter(path)(self._root)

    def _full_name(self, path: str) -> str:
        return f"{self._root_name}.{path}"


def _expert_projection(stacked: _BareParameter, biases: Tensor | None, is_transposed: bool) -> ExpertProjection:
    """Build the projection of all the experts from their stacked weights and their biases, (experts, out)."""
    weights = partial(expert_matrices, stacked.owner, stacked.name, is_transposed)
    return ExpertProjection(weights, biases, stacked.lora)


def _has_foreign_parametrization(module: nn.Module) -> bool:
    """Return whether a weight of the module is computed by anything but mlkit's own dequantization."""
    for steps in getattr(module, "parametrizations", {}).values():
        if not all(isinstance(step, QuantizedExperts) for step in steps):
            return True
    return False


def adapter_ranks(model: nn.Module) -> dict[str, int]:
    """Return the highest rank that any adapter has on each matrix, by the matrix's name in the model."""
    ranks = {}
    for module_name, module in model.named_modules():
        if not is_lora_layer(module):
            continue
        rank_by_adapter = vars(module)["r"]
        if not rank_by_adapter:
            continue
        matrix_name = module_name.replace(".base_layer", "")
        if parameter_name := vars(module).get("parameter_name"):
            matrix_name += f".{parameter_name}"
        ranks[matrix_name] = max(rank_by_adapter.values())
    return ranks
