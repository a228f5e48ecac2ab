"""Chooses the objective, and the settings whose defaults depend on it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, get_args

from lora_ops.choices import EnginePath, ObjectiveChoice, ObjectiveName
from lora_ops.launch.settings import RolloutOptions, TrainSettings
from lora_ops.objectives import DEFAULT_OBJECTIVES, objective_class
from mlkit_core.errors import BadInput
from mlkit_core.operation import flag_name
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag
from mlkit_core.units import counted

if TYPE_CHECKING:
    from lora_ops.chat.dataset import TokenizedDataset

_USED_ONLY_BY = {
    **dict.fromkeys(("group_size", "max_tokens", "temperature", "skip_cut_replies"), ("grpo", "distill")),
    **dict.fromkeys(("reward_weights", "scale_rewards"), ("grpo",)),
    **dict.fromkeys(("teacher_quantize", "teacher_stream_weights"), ("distill",)),
}
"""This gives the objectives that use each of these settings."""


def recorded_objective(recorded_settings: Mapping[str, Any]) -> ObjectiveName | None:
    """Return the objective that an adapter was trained with, if it recorded one that this version of mlkit has."""
    name: ObjectiveName | None = recorded_settings.get("objective")
    return name if name in get_args(ObjectiveName) else None


def objective_for(
    given: ObjectiveChoice, dataset: "TokenizedDataset", recorded: ObjectiveName | None = None
) -> ObjectiveName:
    """Return the given objective, or else the adapter's if that suits the data, or else the data's default."""
    if given != "auto":
        return given
    if recorded and objective_class(recorded).data_kind == dataset.data_kind:
        return recorded
    return DEFAULT_OBJECTIVES[dataset.data_kind]


def learning_rate_for(settings: TrainSettings, objective: ObjectiveName) -> float:
    """Return the learning rate that was given, or else the objective's default."""
    if "lr" in settings.model_fields_set:
        return settings.lr
    return objective_class(objective).default_lr


def beta_for(
    given: float | None, objective: ObjectiveName, progress: Progress, recorded: float | None = None
) -> float | None:
    """Return the beta that was given, or else the adapter's or the default. Return None if the objective has none."""
    default = objective_class(objective).default_beta
    if default and given == 0:
        message = f"{flag('--beta')} cannot be 0 for {objective}, which would then learn nothing."
        raise BadInput("invalid_argument", message, f"Leave it out for the default, {default}.")
    if default is not None:
        return given or recorded or default
    if given is not None:
        progress.warn(f"{flag('--beta')} was not used, because the objective is {objective}.")
    return None


def check_rollout_settings(settings: TrainSettings, progress: Progress) -> None:
    """Raise if an objective lacks its reward or its teacher, and warn of settings that it does not use."""
    for objective, needed in (("grpo", "reward"), ("distill", "teacher")):
        if settings.objective == objective and not getattr(settings, needed):
            message = f"{objective} needs {flag(flag_name(needed))}."
            raise BadInput("missing_argument", message, "Give it, or choose another objective.")
    if settings.reward and settings.reward_weights and len(settings.reward_weights) != len(settings.reward):
        weights = counted(len(settings.reward_weights), "weight")
        message = f"{flag('--reward-weights')} has {weights} for {counted(len(settings.reward), 'reward')}."
        raise BadInput("invalid_argument", message, "Give one weight for each reward.")
    warn_of_unused_rollout_settings(settings, progress)


def warn_of_unused_rollout_settings(options: RolloutOptions, progress: Progress) -> None:
    """Warn of each setting that was changed from its default, although the objective has no use for it."""
    fields = type(options).model_fields
    for name, objectives in _USED_ONLY_BY.items():
        if name in fields and options.objective not in objectives and getattr(options, name) != fields[name].default:
            progress.warn(f"{flag(flag_name(name))} was not used, because it is for {' and '.join(objectives)}.")


def require_exact_log_probs(objective: ObjectiveName, path: EnginePath, reason: str) -> None:
    """Refuse an objective that needs more than the mean cross-entropy, which is all that the stock path gives."""
    if path == "stock" and not objective_class(objective).is_cross_entropy:
        message = f"{objective} needs each reply's log-probability, which this model does not give, because {reason}."
        raise BadInput("bad_model", message, f"Use {flag('--objective', 'sft')}, or another model.")
