"""Gathers the sources of a run's settings for `merge_settings`, and validates what it returns.

This takes two steps. `with_config_and_plan` runs as soon as a request arrives, because a retry is recognized by the
completed request. `settings_for` runs in the process that trains, once it has locked the output folder.
"""

import warnings
from pathlib import Path

from lora_ops.chat.template_files import locate_template
from lora_ops.data.sources import as_list, locate
from lora_ops.evaluation.function_names import locate_score, short_name
from lora_ops.launch.function_flags import SCORE_SETTINGS, require_no_functions, require_same_scores
from lora_ops.launch.objective import check_rollout_settings
from lora_ops.launch.parent import parent_to_resume_from
from lora_ops.launch.precedence import Settings, given_settings, merge_settings
from lora_ops.launch.recorded import report_quantization, report_system_prompt
from lora_ops.launch.settings import RolloutOptions, TrainRequest, TrainSettings
from lora_ops.launch.settings_files import read_config_file
from lora_ops.loading.adapter_files import is_commit
from lora_ops.loading.pretrained import Pretrained, find_pretrained
from lora_ops.loading.teacher import locate_teacher
from lora_ops.training.state import TrainingState
from mlkit_core.confinement import permitted
from mlkit_core.errors import BadInput
from mlkit_core.operation import flag_name
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag
from mlkit_core.store.plans import planned_settings


def with_config_and_plan(request: TrainRequest) -> TrainRequest:
    """Return the request, completed with the settings of the config file and the plan that it names."""
    if request.config is None and request.plan is None:
        return request
    flags = request.model_dump(exclude_unset=True)
    config_path = Path(request.config).expanduser() if request.config else None
    config = read_config_file(config_path) if config_path else None
    plan = planned_settings(request.plan) if request.plan else None

    def label_in_errors(name: str) -> str:
        is_from_file = config is not None and name in config.settings and name not in flags
        return f"{name} in {config_path}" if is_from_file else flag(flag_name(name))

    completed = TrainRequest.parse(merge_settings(flags, config=config, plan=plan), label_in_errors)
    for setting in SCORE_SETTINGS:
        is_in_file = config is not None and bool(config.settings.get(setting))
        if setting not in flags:
            require_no_functions(setting, getattr(completed, setting), str(config_path) if is_in_file else "The plan")
    if "reward" in flags and config is not None and config.settings.get("reward"):
        _check_replaced_rewards(completed, config.settings, str(config_path), has_own_weights="reward_weights" in flags)
    return completed


def _check_replaced_rewards(request: TrainRequest, in_file: Settings, file: str, has_own_weights: bool) -> None:
    """Refuse to give a file's weights to other rewards than its own, and warn of any reward that the flags drop."""
    saved_names = list(map(short_name, RolloutOptions.parse({"reward": in_file["reward"]}).reward))
    names = list(map(short_name, request.reward))
    if names != saved_names and request.reward_weights and not has_own_weights:
        message = f"The weights in {file} are for {', '.join(saved_names)}, but the flags give {', '.join(names)}."
        hint = f"Repeat those rewards in their order, or give {flag('--reward-weights')} too."
        raise BadInput("invalid_argument", message, hint)
    if dropped := [name for name in saved_names if name not in names]:
        warnings.warn(f"{flag('--reward')} replaces the rewards in {file}, so {dropped[0]} is not used.", stacklevel=1)


def settings_for(
    request: TrainRequest,
    resumed: TrainingState | None,
    name: str | None,
    progress: Progress,
    output: Path | None = None,
) -> tuple[TrainSettings, Pretrained]:
    """Return a run's settings, and the model and the parent adapter that they name.

    `resumed` is the state in the checkpoint that the run resumes, `output` is the folder that holds that checkpoint,
    and `name` is the run's default name.
    """
    checkpoint = resumed.settings if resumed else None
    flags = given_settings(request)
    if checkpoint is not None:
        flags = _without_pinned_settings(flags, checkpoint, progress)
        flags = _with_scores_of(checkpoint, flags)
    flags = _with_absolute_paths(flags)

    to_load = merge_settings(flags, checkpoint=checkpoint)
    if resumed and output and to_load.get("adapter"):
        to_load = to_load | {"adapter": parent_to_resume_from(output, to_load["adapter"])}
    pretrained = _find_model(to_load, request.trust_remote_code)

    settings = merge_settings(flags, checkpoint=checkpoint, parent=pretrained.adapter, defaults={"name": name})
    if not resumed:
        report_quantization(flags.get("quantize"), pretrained.adapter, progress)
        report_system_prompt(flags.get("system"), pretrained.adapter, progress)
    located = {"model": pretrained.name, "data": locate(settings.get("data"))}
    parsed = TrainSettings.parse(settings | located)
    for setting in SCORE_SETTINGS:
        if setting not in flags and not request.only_save:
            require_no_functions(setting, getattr(parsed, setting), "The checkpoint")
    check_rollout_settings(parsed, progress)
    return parsed, pretrained


def _without_pinned_settings(flags: Settings, checkpoint: Settings, progress: Progress) -> Settings:
    """Drop the parent adapter and the model's branch from the flags, where the checkpoint has already pinned them.

    This lets a run resume with its first command line, even if the parent or the branch has moved since.
    """
    flags = dict(flags)
    adapter = flags.get("adapter")
    if adapter and str(permitted(adapter).resolve()) == checkpoint.get("adapter"):
        del flags["adapter"]

    revision = flags.get("revision")
    pinned_commit = checkpoint.get("revision")
    if revision and pinned_commit and not is_commit(revision):
        del flags["revision"]
        progress.note(f"The run goes on with its own revision, {pinned_commit}, wherever {revision} points now")
    return flags


def _with_scores_of(checkpoint: Settings, flags: Settings) -> Settings:
    """Check that the flags name the checkpoint's rewards and metrics. The metrics may be repeated in any order."""
    flags = dict(flags)
    if "eval_metric" in flags:
        order = {short_name(score): index for index, score in enumerate(as_list(checkpoint.get("eval_metric")))}
        flags["eval_metric"] = sorted(flags["eval_metric"], key=lambda score: order.get(short_name(score), -1))
    for setting in SCORE_SETTINGS:
        if setting in flags:
            require_same_scores(setting, flags[setting], as_list(checkpoint.get(setting)))
    return flags


def _with_absolute_paths(flags: Settings) -> Settings:
    """Make every path absolute, so that the run can be resumed or repeated from any folder. Null values are dropped."""
    located = {name: value for name, value in flags.items() if value is not None}
    for name in ("data", "eval_data"):
        if name in located:
            located[name] = locate(located[name])
    if "chat_template" in located:
        located["chat_template"] = locate_template(located["chat_template"])
    for setting in located.keys() & SCORE_SETTINGS:
        located[setting] = list(map(locate_score, located[setting]))
    if "teacher" in located:
        located["teacher"] = locate_teacher(located["teacher"])
    if "model" in located or "adapter" in located:
        pretrained = _find_model(located, trust_remote_code=False)
        located["model"] = pretrained.name
        if pretrained.adapter:
            located["adapter"] = pretrained.adapter.clearml_id or str(pretrained.adapter.folder)
    return located


def _find_model(settings: Settings, trust_remote_code: bool) -> Pretrained:
    return find_pretrained(settings.get("model"), settings.get("adapter"), trust_remote_code, settings.get("revision"))
