"""Chooses the path for a model, and runs packed batches on it.

There are three paths. The fused path runs mlkit's hand-derived layers. The general path runs the model's own layers
under autograd, with mlkit's head. The stock path is the model's own forward pass, which the engine's callers run
themselves.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel

from lora_ops.architectures.execution import Precision, choose_execution
from lora_ops.architectures.lora import LoraSpec
from lora_ops.architectures.registry import describe
from lora_ops.architectures.spec import ModelSpec
from lora_ops.choices import Backend, BackendName, EnginePath, MemoryPolicy
from lora_ops.engine.blocks.interface import Compute
from lora_ops.engine.budget import free_bytes, held_bytes, optimizer_bytes
from lora_ops.engine.build import Decoder, adapter_ranks, read_decoder
from lora_ops.engine.frozen import is_sharded, shard_count
from lora_ops.engine.fused import fused_hidden_states
from lora_ops.engine.general import checkpointable_layers, general_hidden_states, require_separable_head
from lora_ops.engine.head import Head, Scores
from lora_ops.engine.images import FeatureStore
from lora_ops.engine.model_state import ModelState
from lora_ops.engine.modules import Unsupported, adds_neftune_noise
from lora_ops.engine.packing import PackedBatch
from lora_ops.engine.policy import PolicyChooser
from lora_ops.engine.prefixes import share_prefixes
from lora_ops.engine.trl_head import EntropyGradient, TrlHead, mean_logits
from lora_ops.engine.verification import verify_layers
from lora_ops.engine.weights.interface import RESIDENT, WeightStore
from lora_ops.engine.weights.sharded import ShardedWeights
from lora_ops.kernels.selection import Needs, Selection, select_kernels
from lora_ops.memory.footprint import CheckpointPolicy, Footprint
from lora_ops.memory.planner import footprint_for
from lora_ops.memory.setup import Setup
from lora_ops.memory.streaming import cannot_stream, needs_fused_path
from lora_ops.memory.tiling import tiling_for


@dataclass(frozen=True, kw_only=True)
class Report:
    """Says what the latest call with labels ran on, and why. Users read it as `model.mlkit_report`."""

    path: EnginePath
    path_reason: str
    backend: BackendName
    backend_reason: str
    layers: int
    kept_layers: int
    offloaded: bool = False
    autograd_blocks: tuple[str, ...] = ()
    """This is always empty, since no block of the fused path runs under autograd. Users' programs may still read it."""


class Engine:
    """Runs a transformers causal language model, whose modules PEFT may have given adapters."""

    def __init__(
        self,
        model: PreTrainedModel,
        memory: MemoryPolicy,
        backend: Backend,
        memory_limit: int | None,
        dtype: torch.dtype | None,
        weights: WeightStore = RESIDENT,
    ) -> None:
        self.model = model
        self.weights = weights
        self.dtype = dtype
        """The engine computes in this dtype, which may be wider than the weights'. None means the model's own."""
        self.backend = backend
        self.image_features: FeatureStore | None = None
        """Whoever gives the model sequences with images sets this first."""
        self._config: dict[str, Any] | None = None
        self._failed_checks: dict[str, str | None] = {}
        self._prepared: _PreparedModel | None = None

        layers = len(self.spec.layers)
        self.policy = PolicyChooser(memory, memory_limit, layers)
        kernels, reason = self._select_kernels()
        self.report = Report(
            path="fused",
            path_reason="",
            backend=kernels.name,
            backend_reason=reason,
            layers=layers,
            kept_layers=self.policy.latest.kept_layers,
        )

    def __getstate__(self) -> dict[str, Any]:
        """Leave the decoder out of a copy, because it holds functions that refer to the original model."""
        return vars(self) | {"_prepared": None}

    @property
    def spec(self) -> ModelSpec:
        """Return the model's description. It follows the config, which a trainer changes to resize the embeddings."""
        config = vars(self.model.config.get_text_config())
        if config != self._config:
            self._spec = describe(self.model.config.to_dict())
            self._config = dict(config)
        return self._spec

    @property
    def head(self) -> Head:
        module = self.model.get_output_embeddings()
        return Head(module, self.spec.logit_scale, self.spec.logit_softcap, self.weights.streamed_head)

    def compute_dtype(self) -> torch.dtype:
        """Return the dtype of the matmuls, which is autocast's if a trainer has turned that on."""
        device_type = self.model.device.type
        own: torch.dtype = self.dtype or self.model.dtype
        autocasts = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        if autocasts and own != torch.float64:
            return torch.get_autocast_dtype(device_type)
        return own

    def score(
        self,
        wave: Sequence[PackedBatch],
        trl: TrlHead | None = None,
        in_own_loop: bool = False,
        temperature: float = 1.0,
    ) -> Scores:
        """Return the log-probability of each target of the micro-batches, which go through the layers together.

        In mlkit's own loop, the adapters' gradients bypass autograd and are added straight to `.grad`.
        """
        prepared = self._prepare()
        decoder = prepared.decoder
        device = self.model.device
        kernels, reason = self._select_kernels()
        compute = self.compute(adds_to_grad=in_own_loop)
        wave = self._laid_out(wave, decoder)
        policy = self._choose_policy(prepared, wave)
        self.report = replace(
            self.report,
            backend=kernels.name,
            backend_reason=reason,
            kept_layers=policy.kept_layers,
            offloaded=policy.offload,
        )

        targets = torch.cat([batch.targets for batch in wave])
        # Triton launches its kernels on the current GPU. An index of -1 changes nothing.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            if decoder:
                hidden = fused_hidden_states(decoder, wave, compute, policy, self.dtype or self.model.dtype)
            else:
                (batch,) = wave
                hidden = general_hidden_states(self.model, batch, policy)
            if trl:
                return self._score_for_trl(trl, hidden, targets, compute)
            return self.head.at_temperature(temperature).score(hidden, targets, compute, entropy=False)

    def compute(self, adds_to_grad: bool = False) -> Compute:
        """Return how a pass does its arithmetic: the kernels, the compute dtype and the sizes of the tiles."""
        tiling = tiling_for(self.model.device.type)
        return Compute(self._select_kernels().kernels, self.compute_dtype(), tiling, adds_to_grad)

    def choose_path(self, before_general: Callable[[], None] = lambda: None) -> Decoder | None:
        """Return the decoder of the fused path, or None for the general path. Raise `Unsupported` if neither works.

        `before_general` is called before the general path is tried, which runs the model's own modules.
        """
        spec = self.spec
        dtype = str(self.model.dtype).removeprefix("torch.")
        execution = choose_execution(spec, self._lora(), Precision(dtype, dtype))
        if execution.path == "stock":
            raise Unsupported(execution.reason)
        try:
            if execution.path == "general":
                raise Unsupported(execution.reason)
            self._notice_sharding()
            decoder = read_decoder(self.model, spec, self.weights)
            self._check_once("layers", lambda: verify_layers(self.model, spec, self.weights))
        except Unsupported as reason:
            self._require_whole_weights(str(reason))
            before_general()
            self._check_once("head", lambda: require_separable_head(self.model, self.head))
            self.take_path("general", str(reason))
            return None
        self.take_path("fused", execution.reason)
        return decoder

    def take_path(self, path: EnginePath, reason: str) -> None:
        """Record the path in the report, and warn if it is a fallback for a new reason."""
        if path != "fused":
            self._require_whole_weights(reason)
        if path != "fused" and reason != self.report.path_reason:
            what = "its general path" if path == "general" else "the model's own forward pass, with full logits"
            warnings.warn(f"mlkit is using {what}, because {reason}.", stacklevel=2)
        self.report = replace(self.report, path=path, path_reason=reason)

    def footprint(self, decoder: Decoder | None) -> Footprint:
        """Return the estimator of a step's memory, for the path that `choose_path` returned."""
        lora = self._lora() or LoraSpec()
        kernels = self._select_kernels().kernels
        memory_hungry_groups = self._needs().groups & {"attention", "convolution", "delta_rule"}
        setup = Setup(
            spec=self.spec,
            device=self.model.device.type,
            ranks=adapter_ranks(self.model),
            dropout=decoder.drops_out if decoder else lora.dropout > 0,
            dora=lora.dora,
            element_size=(self.dtype or self.model.dtype).itemsize,
            weight_size=self.model.dtype.itemsize,
            quantized=getattr(self.model, "is_loaded_in_4bit", False),
            shards=shard_count(self.model),
            streams_vocabulary=self.weights.streamed_head is not None,
            threads=torch.get_num_threads(),
            native=kernels.name == "native",
            triton=self.model.device.type != "cpu" and not any(map(kernels.is_reference, memory_hungry_groups)),
        )
        return footprint_for("fused" if decoder else "general", setup, tiling_for(setup.device))

    def _prepare(self) -> "_PreparedModel":
        """Return what is known about the model, after choosing its path again if it has changed."""
        prepared = self._prepared
        if prepared and prepared.is_current():
            # A call in between may have taken the stock path.
            self.take_path(prepared.report.path, prepared.report.path_reason)
            return prepared
        self._prepared = None
        decoder = self.choose_path()
        state = ModelState(self.model)
        self._prepared = _PreparedModel(self, decoder, self.spec, self.compute_dtype(), state, self.report)
        return self._prepared

    def _laid_out(self, wave: Sequence[PackedBatch], decoder: Decoder | None) -> Sequence[PackedBatch]:
        """Return the micro-batches with their shared prefixes computed once, where that gives the same result."""
        if adds_neftune_noise(self.model):
            if not decoder:
                raise Unsupported("NEFTune needs the fused path")
            # NEFTune's noise is scaled by the padded length, and differs from one sequence to the next.
            return [replace(batch, embeds_padded=True) for batch in wave]
        if decoder and not decoder.drops_out:
            return [share_prefixes(batch, self.spec.long_rope_from, self.spec.dynamic_rope) for batch in wave]
        return wave

    def _choose_policy(self, prepared: "_PreparedModel", wave: Sequence[PackedBatch]) -> CheckpointPolicy:
        if not torch.is_grad_enabled():
            return self.policy.latest  # Such a pass saves nothing, so the report goes on describing the last step.
        can_recompute = bool(prepared.decoder or checkpointable_layers(self.model))
        return self.policy.choose(prepared, [len(batch.token_ids) for batch in wave], can_recompute)

    def _score_for_trl(self, trl: TrlHead, hidden: Tensor, targets: Tensor, compute: Compute) -> Scores:
        """Score the targets at TRL's temperature, with the further outputs that its trainer asks for."""
        head = self.head.at_temperature(trl.temperature)
        wants_entropy = "entropy" in trl.outputs
        scores = head.score(hidden, targets, compute, wants_entropy)
        if wants_entropy and hidden.requires_grad and not scores.entropy.requires_grad:
            entropy = EntropyGradient.apply(hidden, scores.entropy, head)  # type: ignore[no-untyped-call]
            scores = scores._replace(entropy=entropy)
        if "mean_logits" in trl.outputs:
            scores = scores._replace(mean_logits=mean_logits(head, hidden))
        return scores

    def _require_whole_weights(self, why_not_fused: str) -> None:
        """Refuse any other path for streamed weights, since it would compute with their placeholders."""
        if self.weights.streamed_layers:
            raise cannot_stream(needs_fused_path(why_not_fused))

    def _notice_sharding(self) -> None:
        """Take over the gathering of sharded layers. Another trainer may shard them after `optimize_model`."""
        with suppress(AttributeError):  # `read_decoder` reports a model that is built in another way.
            layers = self.model.get_submodule(f"{self.spec.backbone}.{self.spec.layer_list}")
            if self.weights is RESIDENT and any(map(is_sharded, layers)):
                self.weights = ShardedWeights(layers)

    def _lora(self) -> LoraSpec | None:
        """Return the settings of the model's adapter, if it has exactly one."""
        configs = list(getattr(self.model, "peft_config", {}).values())
        return LoraSpec.from_peft(vars(configs[0])) if len(configs) == 1 else None

    def _check_once(self, name: str, check: Callable[[], None]) -> None:
        """Run a check that may raise `Unsupported` once the model has weights, and from then on repeat its outcome."""
        if name not in self._failed_checks and self.model.device.type != "meta":
            try:
                check()
                self._failed_checks[name] = None
            except Unsupported as reason:
                self._failed_checks[name] = str(reason)
        if failure := self._failed_checks.get(name):
            raise Unsupported(failure)

    def _select_kernels(self) -> Selection:
        return select_kernels(self.backend, self.model.device, self.compute_dtype(), self._needs())

    def _needs(self) -> Needs:
        return Needs.of(self.spec, is_quantized=getattr(self.model, "is_loaded_in_4bit", False))


@dataclass
class _PreparedModel:
    """Holds what takes a walk over the whole model to find out. It is kept until the model changes."""

    engine: Engine
    decoder: Decoder | None
    spec: ModelSpec
    compute_dtype: torch.dtype
    state: ModelState
    report: Report

    def is_current(self) -> bool:
        same_settings = self.spec is self.engine.spec and self.compute_dtype == self.engine.compute_dtype()
        return same_settings and not self.state.has_changed()

    @cached_property
    def footprint(self) -> Footprint:
        return self.engine.footprint(self.decoder)

    @cached_property
    def held_bytes(self) -> int:
        return held_bytes(self.engine.model) + self.engine.weights.buffer_bytes

    def free_bytes(self) -> int:
        return free_bytes(self.engine.model.device) - optimizer_bytes(self.engine.model)


def engine_for(
    model: PeftModel | PreTrainedModel,
    memory: MemoryPolicy,
    backend: Backend,
    memory_limit: int | None,
    dtype: torch.dtype | None = None,
    weights: WeightStore = RESIDENT,
    before_general: Callable[[], None] = lambda: None,
) -> Engine:
    """Return an engine for a model with or without an adapter, on the best path that the model allows."""
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    engine = Engine(base, memory, backend, memory_limit, dtype, weights)
    try:
        require_adapter_in_layers(model)
        engine.choose_path(before_general)
    except Unsupported as reason:
        engine.take_path("stock", str(reason))
    return engine


def require_adapter_in_layers(model: PeftModel | PreTrainedModel) -> None:
    """Raise `Unsupported` for an adapter that PEFT applies around the model, where the engine would skip it."""
    config = getattr(model, "active_peft_config", None)
    if config and (config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None)):
        raise Unsupported("this kind of adapter acts on the prompt")
