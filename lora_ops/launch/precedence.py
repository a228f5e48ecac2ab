"""Merges a run's settings from all the places that can give them. `merge_settings` holds the order of precedence.

Settings are plain dicts here, keyed by the fields of `TrainRequest`. A dict holds only what its source has set.
`settings_sources.py` gathers those dicts and validates the result.
"""

from dataclasses import dataclass
from typing import Any

from lora_ops.launch.settings import TrainRequest, TrainSettings
from lora_ops.loading.adapter_files import Adapter
from lora_ops.objectives import objective_class
from lora_ops.training.state import how_to_start_again
from mlkit_core.errors import BadInput
from mlkit_core.operation import Request, flag_name
from mlkit_core.spelling import flag

Settings = dict[str, Any]

_MAY_CHANGE_ON_RESUME = {
    "track",
    "report_to",
    "device",
    "backend",
    "memory",
    "memory_limit",
    "stream_weights",
    "nproc",
    "shard",
    "checkpoint_every",
    "keep_checkpoints",
    "data",
    "eval_data",
    "encoding",
    "chat_template",
    "reward",
    "eval_metric",
    "function_timeout",
    "teacher_stream_weights",
}
"""These settings do not change what is learned.

The data may have moved, so its tokens are checked instead. A function's file may have moved or been mended, so only
the names of rewards and metrics are checked.
"""

_DISPLACES = {
    "eval_data": ["eval_fraction"],
    "eval_fraction": ["eval_data"],
    "dtype": ["weight_dtype"],
    "epochs": ["max_steps"],
    "reward": ["teacher", "teacher_quantize"],
    "teacher": ["reward", "reward_weights"],
}
"""A source that sets one of these keys also drops the listed settings of weaker sources, which could conflict."""

_PEFT_CONFIG_KEYS = {
    "rank": "r",
    "alpha": "lora_alpha",
    "dropout": "lora_dropout",
    "rslora": "use_rslora",
    "dora": "use_dora",
}
"""This gives the key in PEFT's adapter_config.json for each setting that an existing adapter fixes."""
SHAPE_SETTINGS = {*_PEFT_CONFIG_KEYS, "targets", "train_tokens"}
"""A run that continues an adapter takes these settings from it."""


@dataclass(frozen=True)
class ConfigFile:
    """The content of a file that was given as --config."""

    settings: Settings
    saved_by_run: bool = False
    """This is true for a run's own mlkit_settings.yaml, which spells out the defaults as well."""


def merge_settings(
    flags: Settings,
    *,
    config: ConfigFile | None = None,
    plan: Settings | None = None,
    task: Settings | None = None,
    checkpoint: Settings | None = None,
    parent: Adapter | None = None,
    defaults: Settings | None = None,
) -> Settings:
    """Return the settings that result from the given sources. From the strongest to the weakest, these are:

    1. The shape of the `parent` adapter, which the run continues. Asking for another shape is an error.
    2. The `checkpoint` that the run resumes. Asking for a change to what it learns is an error.
    3. The parameters of the ClearML `task` that an agent is running.
    4. The `flags`, or a tool's arguments.
    5. The `config` file.
    6. The `plan`.
    7. The quantization, system prompt and image size that the `parent` was trained with, unless the run is resumed.
    8. The `defaults`, and with them an alpha of twice the rank.

    The sources become known one after another: the config file may name the output folder that holds the checkpoint,
    and the checkpoint may name the parent. So a result can be passed in again as `flags`, with the later sources.
    """
    requested = flags
    if config is not None:
        requested = overridden(_still_valid_settings(config, flags), requested)
    if plan is not None:
        requested = overridden(plan, requested)
    if task is not None:
        requested = overridden(requested, task)

    settings = requested
    if checkpoint is not None:
        settings = _resumed_settings(checkpoint, requested)
    if parent is not None:
        shape = _shape_of(parent)
        _require_same_shape(shape, requested)
        settings = settings | shape

    if parent is not None and checkpoint is None:
        settings = _inherited_from(parent) | settings
    if defaults is not None:
        rank = settings.get("rank", TrainSettings.model_fields["rank"].default)
        settings = {"alpha": 2 * rank} | defaults | settings
    return settings


def given_settings(request: Request) -> Settings:
    """Return the training settings that a request sets, without its defaults or options such as --resume."""
    return request.model_dump(include=set(TrainSettings.model_fields), exclude_unset=True)


def overridden(weaker: Settings, stronger: Settings) -> Settings:
    """Return the settings of both sources, without the weaker ones that a stronger one replaces or conflicts with."""
    # A plan spells out an empty list of rewards, which conflicts with nothing.
    displaced = {other for name, value in stronger.items() if value != [] for other in _DISPLACES.get(name, ())}
    both_name_a_model = "model" in weaker and "model" in stronger
    if both_name_a_model and weaker["model"] != stronger["model"]:
        displaced.add("revision")  # It was a revision of the other model.
    kept = {name: value for name, value in weaker.items() if name not in displaced}
    return kept | stronger


def outdated_defaults(saved: Settings, changes: Settings) -> set[str]:
    """Return the names of the saved settings that hold a default which `changes` makes out of date.

    The default alpha depends on the rank, and the default learning rate and beta depend on the objective.
    """
    before = TrainRequest.parse(saved)
    outdated = set()
    if "rank" in changes and before.alpha == 2 * before.rank:
        outdated.add("alpha")
    if "objective" in changes and changes["objective"] != before.objective:
        outdated.add("beta")
        if before.lr == _default_lr(before):
            outdated.add("lr")
    return outdated - changes.keys()


def _default_lr(settings: TrainSettings) -> float:
    """Return the learning rate that a run with these saved settings had by default."""
    if settings.objective == "auto":  # A release that had no choice of objective saved none.
        default: float = TrainSettings.model_fields["lr"].default
        return default
    return objective_class(settings.objective).default_lr


def _still_valid_settings(config: ConfigFile, flags: Settings) -> Settings:
    """Return a config file's settings, without any defaults that a run saved and that the flags make out of date."""
    if not config.saved_by_run:
        return config.settings
    outdated = outdated_defaults(config.settings, flags)
    return {name: value for name, value in config.settings.items() if name not in outdated}


def _resumed_settings(checkpoint: Settings, requested: Settings) -> Settings:
    """Return the checkpoint's settings with the requested changes, and raise if one would change what is learned."""
    settings = dict(checkpoint)
    for name, value in requested.items():
        saved = settings.get(name)
        if name in _MAY_CHANGE_ON_RESUME:
            settings[name] = value
        elif value != "auto" and not _is_same_value(value, saved):
            message = f"The run began with {flag(flag_name(name), str(saved))}, and cannot resume with {value}."
            hint = f"Leave out {flag(flag_name(name))} to resume. {how_to_start_again()}"
            raise BadInput("settings_changed", message, hint)
    return settings


def _shape_of(adapter: Adapter) -> Settings:
    """Return the settings that cannot change when an existing adapter is trained further."""
    shape = {name: adapter.config[key] for name, key in _PEFT_CONFIG_KEYS.items() if key in adapter.config}
    # PEFT saves all-linear as a list of modules, so the targets that mlkit recorded are preferred.
    targets = adapter.settings.get("targets") or adapter.config.get("target_modules")
    if targets:
        shape["targets"] = [targets] if isinstance(targets, str) else sorted(targets)
    shape["train_tokens"] = adapter.settings.get("train_tokens", [])
    return shape


def _require_same_shape(shape: Settings, requested: Settings) -> None:
    for name, value in shape.items():
        if name in requested and not _is_same_value(value, requested[name]):
            setting = flag(flag_name(name), str(value))
            message = f"The adapter has {setting}, and cannot continue with {requested[name]}."
            raise BadInput("settings_changed", message, "Drop that setting, or train a new adapter.")


def _inherited_from(adapter: Adapter) -> Settings:
    """Return the settings of an adapter that are the defaults of a run that continues it."""
    return {name: adapter.settings[name] for name in ("quantize", "system", "image_size") if adapter.settings.get(name)}


def _is_same_value(first: Any, second: Any) -> bool:
    """Compare two values of a setting, ignoring the order in lists of names."""
    if isinstance(first, list) and isinstance(second, list) and all(isinstance(item, str) for item in first):
        return set(first) == set(second)
    return bool(first == second)
