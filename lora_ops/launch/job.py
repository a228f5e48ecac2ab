"""Turns a training request into a job: it locks the output folder and makes every check that needs no slow import."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lora_ops.launch.first_rows import check_first_rows
from lora_ops.launch.function_flags import spelled_function_flags
from lora_ops.launch.output import Inputs, require_writable
from lora_ops.launch.parent import warn_if_parent_has_changed
from lora_ops.launch.settings import TrainRequest, TrainSettings
from lora_ops.launch.settings_sources import settings_for
from lora_ops.loading.adapter_files import SETTINGS_FILE
from lora_ops.loading.pretrained import Pretrained
from lora_ops.rank_info import RankInfo, own_rank
from lora_ops.training.state import TrainingState, read_state
from mlkit_core.confinement import permitted
from mlkit_core.errors import BadInput, MlkitError, NotFound
from mlkit_core.files import is_empty, sole_writer
from mlkit_core.home import home_folder
from mlkit_core.outputs.checkpoint_adapters import checkpoint_adapters
from mlkit_core.outputs.kinds import ADAPTER, PARENT_COPY
from mlkit_core.outputs.publishing import require_free_names
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag
from mlkit_core.store.run_file import ADAPTER_WEIGHTS, CHECKPOINT_FILE
from mlkit_core.store.runs import GIVEN_SETTINGS_FACT, latest_run_in, new_run_id, runs_starting_with


@dataclass(frozen=True, kw_only=True)
class Job:
    """A run that has passed the first checks and holds the lock on its output folder."""

    task_id: str
    settings: TrainSettings
    pretrained: Pretrained
    output: Path
    resumed: TrainingState | None
    """This is the state in the checkpoint that the run resumes, or None for a new run."""
    only_save: bool
    """The run is resumed only to save its adapter, so it takes no step and loads none of the user's functions."""
    copy_of: str | None
    """If the output folder was copied from another run's, this is that run's id."""
    resume_command: str
    """The user is told to run this command if the run stops early."""
    rank: RankInfo
    warnings: list[str]
    """This list gains every warning that is given while the job is claimed."""


@contextmanager
def claim_job(request: TrainRequest, progress: Progress, agent_task_id: str | None = None) -> Iterator[Job]:
    """Yield the job, with its output folder locked. `agent_task_id` is the task of a ClearML agent that runs it."""
    _check_resume_flags(request)
    new_id = run_id_for(request)
    output = _output_folder(request.output or f"adapters/{new_id}", agent_task_id)
    with sole_writer(output), progress.collecting_warnings() as warnings:
        resumed = read_state(permitted(output)) if request.resume else None
        earlier = resumed
        if request.resume and not resumed:
            earlier = _state_without_checkpoint(output, request, progress)
        settings, pretrained = settings_for(request, earlier, output.name, progress, output)

        _require_usable_output(output, request.overwrite, is_resumed=earlier is not None)
        _require_inputs_kept(output, request, settings, pretrained, is_resumed=resumed is not None)
        require_free_names(output, ADAPTER)
        if request.config and pretrained.adapter and not resumed:
            warn_if_parent_has_changed(Path(request.config).expanduser(), pretrained.adapter, progress)
        if request.detach:
            check_first_rows(settings, pretrained, resumed)

        copy_of = None
        if resumed and _is_copy_of_run(output, resumed.task_id):
            copy_of = resumed.task_id
            progress.warn(f"{output} is a copy of the run {copy_of}, so it goes on as a new run, {new_id}.")
            resumed.copied_from = resumed.copied_from or copy_of
            resumed.task_id = new_id

        rank = own_rank(settings.nproc)
        if settings.shard and rank.world_size == 1:
            progress.warn(
                f"{flag('--shard')} does nothing with one process. Add {flag('--nproc')}, or launch with torchrun."
            )
        yield Job(
            task_id=earlier.task_id if earlier else new_id,
            settings=settings,
            pretrained=pretrained,
            output=output,
            resumed=resumed,
            only_save=request.only_save,
            copy_of=copy_of,
            resume_command=_resume_command(output, settings),
            rank=rank,
            warnings=warnings,
        )


def _resume_command(output: Path, settings: TrainSettings) -> str:
    flags = [flag("--resume", True), flag("--output", _quoted(output)), *spelled_function_flags(settings)]
    return " ".join([command("optimize train"), *flags])


def run_id_for(request: TrainRequest) -> str:
    """Return the id for a new run. A detached request derives it from its request id, so a retry finds the same run."""
    return new_run_id(request.request_id if request.detach else None)


def _check_resume_flags(request: TrainRequest) -> None:
    if request.resume and request.overwrite:
        message = f"{flag('--resume')} and {flag('--overwrite')} exclude each other."
        raise BadInput("invalid_argument", message, "Pass one of them.")
    if request.resume and not request.output:
        message = f"{flag('--resume')} needs {flag('--output')}."
        raise BadInput("missing_argument", message, "Name the folder of the unfinished run.")


def _output_folder(given: str, agent_task_id: str | None) -> Path:
    """Return the run's folder. Only an agent's job may train inside MLKIT_HOME, in the folder that is kept for it."""
    if agent_task_id and Path(given) == home_folder() / "jobs" / agent_task_id:
        return Path(given).resolve()
    return permitted(given, writing=True).resolve()


def _state_without_checkpoint(output: Path, request: TrainRequest, progress: Progress) -> TrainingState | None:
    """Return the id and the settings of a run that was stopped before its first checkpoint.

    Return None if a new run may start instead, and raise if there is nothing to resume.
    """
    starts_again = f"{output} has no checkpoint yet, so the run starts from the beginning."
    run = latest_run_in(output)
    stopped_at_once = run and run.status == "stopped" and run.step == 0 and GIVEN_SETTINGS_FACT in run.facts
    # Any files in the folder are an earlier run's, and only a run with --overwrite may replace them.
    if run and stopped_at_once and is_empty(output) and not request.data:
        progress.warn(starts_again)
        return TrainingState.new(run.id).model_copy(update={"settings": run.facts[GIVEN_SETTINGS_FACT]})
    if (output / ADAPTER_WEIGHTS).exists():
        hint = f"To train it further, use {flag('--adapter', _quoted(output))} with a new {flag('--output')}."
        raise BadInput("run_finished", f"The run in {output} has finished.", hint)
    if request.data and is_empty(output):
        # A scheduler restarts a job with the same command line, and the job may have died before its first checkpoint.
        progress.warn(starts_again)
        return None
    hint = f"Check {flag('--output')}, or train without {flag('--resume')}."
    raise NotFound("checkpoint_not_found", f"{output} has no checkpoint.", hint)


def _require_usable_output(output: Path, overwrite: bool, is_resumed: bool) -> None:
    """Raise if the folder cannot be written, or if it has files and the run neither resumes nor overwrites them."""
    may_have_files = overwrite or is_resumed
    if not may_have_files and (output / CHECKPOINT_FILE).exists():
        hint = f"Continue it with {flag('--resume', True)}, or begin again with {flag('--overwrite', True)}."
        raise BadInput("output_exists", f"{output} holds an unfinished run.", hint)
    require_writable(output, may_have_files)


def _require_inputs_kept(
    output: Path, request: TrainRequest, settings: TrainSettings, pretrained: Pretrained, is_resumed: bool
) -> None:
    """Raise if saving the adapter in `output` would replace, or add to, something that the run reads."""
    config = str(Path(request.config).expanduser().absolute()) if request.config else None
    if config and Path(config).resolve() == output / SETTINGS_FILE:
        # A run may be repeated in its own folder. If the file was edited, `require_free_names` refuses to replace it.
        config = None
    # An adapter may be trained further in its own folder, and a resumed run may read its own copy of its parent.
    if is_resumed or pretrained.adapter_folder == str(output):
        pretrained = replace(pretrained, adapter=None)

    inputs = Inputs.of(pretrained, settings.data, settings.eval_data, settings.chat_template, config)
    if settings.teacher and Path(settings.teacher).is_absolute():
        inputs = replace(inputs, model_folders=[*inputs.model_folders, Path(settings.teacher)])
    if not is_resumed:
        inputs.require_outside(output)
    inputs.require_other_folder(output)
    for checkpoint in checkpoint_adapters(output):
        inputs.require_other_folder(checkpoint.folder)
    replaced_names = {*ADAPTER.needed_names, *ADAPTER.present_files(output), *PARENT_COPY.present_files(output)}
    inputs.require_kept(output / name for name in sorted(replaced_names))


def _is_copy_of_run(output: Path, run_id: str) -> bool:
    """Return whether the run that wrote the checkpoint in `output` has finished, or can be resumed in another folder.

    A folder that was moved is not a copy, because it left no checkpoint behind.
    """
    for run in runs_starting_with(run_id):
        if run.status == "completed":
            return True
        recorded_folder = Path(run.output)
        if recorded_folder == output:
            return False
        with suppress(MlkitError):  # A checkpoint that cannot be read cannot be resumed.
            state = read_state(recorded_folder)
            return state is not None and state.task_id == run.id
    return False


def _quoted(path: Path) -> str:
    return shlex.quote(str(path))
