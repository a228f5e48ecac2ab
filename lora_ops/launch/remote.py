"""Puts a run on a ClearML queue, after checking it here and making its inputs reachable for a worker."""

from pathlib import Path

from clearml_ops.sources.lookup import server_source
from clearml_ops.sources.queues import enqueue, find_queue
from clearml_ops.tracking.facts import gather_facts
from clearml_ops.tracking.script import UserCode, upload_package
from clearml_ops.tracking.tasks import create_once, create_task
from lora_ops.architectures.lora import LoraSpec
from lora_ops.data.sources import as_list
from lora_ops.evaluation.function_names import functions_in, without_folder
from lora_ops.evaluation.user_functions import UserFunctions
from lora_ops.launch.function_flags import SCORE_SETTINGS, function_flags, scores_of
from lora_ops.launch.objective import learning_rate_for, objective_for
from lora_ops.launch.results import TrainResult
from lora_ops.launch.settings import TrainRequest, TrainSettings
from lora_ops.launch.settings_sources import settings_for
from lora_ops.launch.training_data import load_training_data
from lora_ops.launch.worker_inputs import WorkerInputs, require_no_standard_input
from lora_ops.training.state import TrainingState
from mlkit_core.errors import BadInput
from mlkit_core.progress import Progress
from mlkit_core.spelling import by_front_end, command, flag


def enqueue_run(request: TrainRequest, queue_name: str, progress: Progress) -> TrainResult:
    """Check the settings and the data as training would, upload local files, and enqueue a task for an agent."""
    source = server_source()
    with progress.collecting_warnings() as warnings:
        _check_flags_for_queue(request, progress)
        queue = find_queue(source.client, queue_name, progress)
        name_from_output = Path(request.output or "").name or None
        settings, pretrained = settings_for(request, None, name_from_output, progress)
        # These are the settings whose values on the task differ from those that were given here.
        inputs = WorkerInputs(source, request.shared_folder, progress)
        changes = inputs.model(pretrained) | inputs.adapter(pretrained, request.adapter)
        changes |= {setting: list(map(without_folder, getattr(settings, setting))) for setting in SCORE_SETTINGS}
        code = _user_code(settings)
        if settings.teacher:
            changes |= inputs.teacher(settings.teacher, pretrained)
        if pretrained.spec.exact and not pretrained.adapter:
            settings.pick(LoraSpec).check_targets(pretrained.spec)
        data = load_training_data(settings, pretrained, TrainingState.new(""), progress)
        with UserFunctions(functions_in(scores_of(settings)), settings.function_timeout, progress) as functions:
            functions.use_columns_of(data.scored_prompts)
        changes["objective"] = objective_for(settings.objective, data.dataset)
        changes["lr"] = learning_rate_for(settings, changes["objective"])
        changes |= inputs.data(settings, data.image_sources)

    upload_package(source.client)
    name = settings.name or f"{Path(pretrained.name).name} on {Path(as_list(settings.data)[0]).name}"
    parameters = settings.model_dump(mode="json") | changes | {"name": name}
    facts = gather_facts()

    def create(system_tags: list[str]) -> str:
        return create_task(
            source.client,
            name=name,
            project=settings.project,
            tags=settings.tag,
            parameters=parameters,
            facts=facts,
            code=code,
            system_tags=system_tags,
            **({"container": {"image": request.docker}} if request.docker else {}),
        )

    task_id = create_once(source.client, request.request_key(), create)
    status = enqueue(source.client, task_id, queue, only_a_draft=True)
    follow = by_front_end(command_line=" --follow", tool="")
    progress.note(f"Follow it with: {command('tasks logs')} {task_id}{follow}")
    fields = data.counts() | {"warnings": warnings, "objective": changes["objective"]}
    return TrainResult(task_id=task_id, status=status, adapter=task_id, clearml_task_id=task_id, **fields)


def _check_flags_for_queue(request: TrainRequest, progress: Progress) -> None:
    """Raise for a flag that makes no sense on a worker, and warn of one that means less there."""
    if request.resume:
        hint = f"To resume a job, run: {command('tasks update')} ID {flag('--clearml-queue', 'NAME')}"
        raise _conflicts_with_queue("--resume", hint)
    if request.queue:
        raise _conflicts_with_queue("--queue", "Leave it out.")
    if request.trust_remote_code:
        raise _conflicts_with_queue("--trust-remote-code", "Leave it out.")
    if not request.track:
        hint = f"Leave {flag('--track', False)} out."
        raise BadInput("invalid_argument", "A run on a ClearML queue is always tracked.", hint)
    require_no_standard_input(as_list(request.data) + as_list(request.eval_data))
    if "tensorboard" in request.report_to:
        progress.warn("TensorBoard's files stay on the worker. ClearML gets the same curves.")
    if request.output:
        progress.warn(
            f"{flag('--output')} only names the run: its adapter goes to ClearML. "
            f"Get it with: {command('models download')}"
        )


def _conflicts_with_queue(flag_name: str, hint: str) -> BadInput:
    return BadInput("invalid_argument", f"{flag(flag_name)} cannot be used with {flag('--clearml-queue')}.", hint)


def _user_code(settings: TrainSettings) -> UserCode:
    """Return the files of the run's functions, and the flags with which a worker runs them."""
    paths = {Path(function.file) for function in functions_in(scores_of(settings))}
    files = {path.name: path.read_bytes() for path in sorted(paths)}
    if len(files) < len(paths):
        message = "Two of the Python files have the same name, and a worker keeps them in one folder."
        raise BadInput("invalid_argument", message, "Rename one of them.")
    return UserCode(files, function_flags(settings, with_folders=False))
