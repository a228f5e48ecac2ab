"""Describes an adapter, and works out which of a model's matrices it adapts, for `plan` and `train` alike."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lora_ops.architectures.spec import LinearSpec, ModelSpec
from mlkit_core.errors import BadInput
from mlkit_core.spelling import flag

ALL_LINEAR = "all-linear"
EXPERTS = "experts"
"""This target stands for every matrix of a MoE's experts."""


@dataclass(frozen=True, kw_only=True)
class LoraSpec:
    """Holds the settings of a LoRA adapter, without needing PEFT or a loaded model."""

    rank: int = 16
    targets: list[str] = field(default_factory=lambda: [ALL_LINEAR])
    dropout: float = 0.0
    dora: bool = False
    alpha: float | None = None
    """If this is None, alpha is twice the rank."""
    rslora: bool = False
    trains_more: bool = False
    """This is true if weights of the base model are trained too, such as biases or whole modules."""
    saved_ranks: Mapping[str, int] | None = None
    """For an existing adapter, this maps each adapted matrix's name to its rank, and replaces `targets`."""

    @classmethod
    def from_peft(cls, config: Mapping[str, Any], saved_ranks: Mapping[str, int] | None = None) -> "LoraSpec":
        """Describe an existing adapter, given the content of its adapter_config.json and the ranks of its tensors."""
        trains_extras = any(config.get(key) for key in ("modules_to_save", "trainable_token_indices", "lora_bias"))
        trains_biases = config.get("bias", "none") != "none"
        return cls(
            dropout=config.get("lora_dropout") or 0.0,
            dora=bool(config.get("use_dora")),
            trains_more=trains_extras or trains_biases,
            saved_ranks=saved_ranks or {},
        )

    def ranks(self, spec: ModelSpec) -> dict[str, int]:
        """Return the rank on each adapted matrix, by the matrix's name in the model."""
        if self.saved_ranks is not None:
            return dict(self.saved_ranks)
        ranks = {}
        for name, linear in spec.named_linears(vocabulary=True):
            if any(self._matches(target, name, linear, spec) for target in self.targets):
                # Where PEFT adapts experts by default, it gives their fused gate and up projections the rank of both.
                has_double_rank = spec.adapts_experts_by_default and _is_experts_gate_up(linear)
                ranks[name] = 2 * self.rank if has_double_rank else self.rank
        return ranks

    def adapted_modules(self, spec: ModelSpec) -> list[str]:
        """Return the sorted paths of the adapted matrices within a layer, such as `self_attn.q_proj`."""
        ranks = self.ranks(spec)
        return sorted({linear.path for name, linear in spec.named_linears(vocabulary=True) if name in ranks})

    def changes_vocabulary(self, spec: ModelSpec) -> bool:
        """Return whether the adapter may change the embeddings or the head."""
        ranks = self.ranks(spec)
        tables = (name for name, linear in spec.named_linears(vocabulary=True) if linear.kind == "vocabulary")
        return self.trains_more or any(name in ranks for name in tables)

    def check_targets(self, spec: ModelSpec) -> None:
        """Raise `BadInput` if a target matches nothing in the model, or matches a matrix that PEFT cannot adapt."""
        linears = list(spec.named_linears(vocabulary=True))
        for target in self.targets:
            matched_kinds = {linear.kind for name, linear in linears if self._matches(target, name, linear, spec)}
            if not matched_kinds:
                raise unknown_target(target, (_target_name(linear) for _, linear in spec.named_linears()))
            if "vocabulary" in matched_kinds and spec.tied_embeddings:
                raise tied_target(target)

        ranks = self.ranks(spec)
        adapts_moe = any(linear.is_parameter for name, linear in linears if name in ranks)
        if adapts_moe and (self.dropout or self.dora):
            setting = "DoRA" if self.dora else "dropout"
            attention_targets = flag("--targets", "q_proj,k_proj,v_proj,o_proj")
            message = f"PEFT's adapters on MoE experts and routers cannot have {setting}."
            hint = f"Leave that setting out, or adapt only attention with {attention_targets}."
            raise BadInput("invalid_argument", message, hint)

    def caveats(self, spec: ModelSpec) -> Iterator[str]:
        """Yield a warning if `all-linear` leaves out the model's experts, which a user may not expect."""
        asked_for_all_linear = self.saved_ranks is None and ALL_LINEAR in self.targets
        expert_matrices = [name for name, linear in spec.named_linears() if linear.kind == "experts"]
        if asked_for_all_linear and expert_matrices and expert_matrices[0] not in self.ranks(spec):
            targets = flag("--targets", f"{ALL_LINEAR},{EXPERTS}")
            yield f"The MoE experts are not adapted, as in PEFT. To adapt them, use {targets}."

    def _matches(self, target: str, name: str, linear: LinearSpec, spec: ModelSpec) -> bool:
        """Return whether a target selects the matrix of this name. As in PEFT, a target is the end of a dotted name."""
        if target == ALL_LINEAR:
            return linear.kind == "module" or (linear.is_parameter and spec.adapts_experts_by_default)
        if linear.kind == "experts":
            if target == EXPERTS:
                return True
            if spec.adapts_experts_by_default:
                # As in PEFT, gate_proj and up_proj, which are the checkpoint's own names, select the fused matrix.
                target = re.sub(r"(^|\.)(gate|up)_proj$", r"\1gate_up_proj", target)
            elif target == "down_proj" and "gate_up_proj" not in self.targets:
                return False  # On its own, down_proj means only the dense MLPs.
        return _ends_with(name, target) or _ends_with(name.removesuffix(".weight"), target)


def unknown_target(target: str, choices: Iterable[str]) -> BadInput:
    """Return the error for a target that matches no matrix, with the names that would."""
    hint = f"Choose from {', '.join(sorted(set(choices)))}, or {ALL_LINEAR}."
    return BadInput("unknown_target", f"The model has no linear module named {target}.", hint)


def tied_target(target: str) -> BadInput:
    """Return the error for a target that is the embeddings or the head, in a model that ties the two."""
    message = f"{target} cannot be a target, because the model's head and embeddings share their weights."
    return BadInput("tied_target", message, f"Leave it out of {flag('--targets')}.")


def _ends_with(dotted_name: str, suffix: str) -> bool:
    """Return whether the last whole parts of a dotted name are `suffix`."""
    return dotted_name == suffix or dotted_name.endswith(f".{suffix}")


def _is_experts_gate_up(linear: LinearSpec) -> bool:
    return linear.kind == "experts" and linear.path.endswith("gate_up_proj")


def _target_name(linear: LinearSpec) -> str:
    """Return the shortest target that selects a matrix, such as `q_proj`."""
    if linear.kind == "experts":
        return EXPERTS
    return linear.path.removesuffix(".weight").split(".")[-1]
