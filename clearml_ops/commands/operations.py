"""Declares the `tasks` and `models` operations, from which their commands, MCP tools and man pages are generated.

A `description` is the help of the command, and `guidance` is what an agent reads about the tool. An operation without
a command exists only so that clearml-mcp's tool of that name keeps working. An aside in square brackets is shown
only if the tools that it names are offered.
"""

from functools import partial
from typing import Any

from clearml_ops.commands import requests, results
from mlkit_core.operation import Operation, Safety
from mlkit_core.page import PageRequest

# These declare an operation that only reads, one that writes local files, and one that changes tasks or models.
_read = partial(Operation, safety=Safety(read_only=True, destructive=False, idempotent=True, open_world=True))
_write = partial(Operation, safety=Safety(read_only=False, destructive=True, idempotent=True, open_world=True))
_manage = partial(
    Operation, toolset="manage", safety=Safety(read_only=False, destructive=True, idempotent=True, open_world=True)
)
_EXAMPLE_ID = "4bed24f3"

OPERATIONS: tuple[Operation[Any, Any], ...] = (
    _read(
        command="tasks list",
        tool="list_tasks",
        description="List tasks, newest first. Filters by project, state, tags, dates or a metric, and sorts.",
        guidance="List ClearML or local tasks by project, state, tags, dates or a metric[; to match free text, use "
        "search_tasks]. Returns a page of tasks with their ids.",
        request=requests.ListTasksRequest,
        result=results.TaskPage,
        handler="clearml_ops.commands.listing:list_tasks",
        examples=("--project LLM --status failed --since 7d", "--sort eval_loss --limit 5", "--all --format csv"),
    ),
    _read(
        command="tasks search",
        tool="search_tasks",
        description="Find tasks by text. Looks in the name, comment, tags and id. Filters as {tasks list} does.",
        guidance="Find tasks whose name, comment, tags or id contain a text; otherwise use list_tasks. Returns a "
        "page of tasks with their ids.",
        request=requests.SearchTasksRequest,
        result=results.TaskPage,
        handler="clearml_ops.commands.listing:list_tasks",
        positional=("query",),
        examples=("alpaca --project LLM",),
    ),
    _read(
        command=None,
        tool="find_experiment_in_project",
        description="Find a project's tasks by a part of their name. Returns a page of tasks.",
        guidance="Find one project's tasks by a part of their name; search_tasks looks wider. list_projects gives the "
        "project. Returns a page of tasks.",
        request=requests.FindExperimentRequest,
        result=results.TaskPage,
        handler="clearml_ops.commands.listing:find_experiment",
    ),
    _read(
        command="tasks show",
        tool="get_task_info",
        description="Show one task. Gives its state and progress, and the reason if it failed.",
        guidance="Show one task now, by an id from list_tasks[ or start_lora_training]; wait_for_task blocks "
        "instead. Returns its status, its step and why it failed.",
        request=requests.TaskRequest,
        result=results.TaskInfo,
        handler="clearml_ops.commands.tasks:show_task",
        positional=("task_id",),
        examples=(_EXAMPLE_ID,),
    ),
    _read(
        command="tasks params",
        tool="get_task_parameters",
        description="Show a task's parameters and configuration objects. Values are typed as they were stored.",
        guidance="Read one task's settings, by an id from list_tasks; for differences, use compare_tasks. Returns its "
        "parameters and configuration objects, typed as stored.",
        request=requests.TaskRequest,
        result=results.Parameters,
        handler="clearml_ops.commands.tasks:task_parameters",
        positional=("task_id",),
        examples=(f"{_EXAMPLE_ID} --json",),
    ),
    _read(
        command="tasks metrics",
        tool="get_task_metrics",
        description="Show a task's metrics. Gives the exact last, lowest and highest values, and curves on request.",
        guidance="Read one task's metrics, by an id from list_tasks; for several tasks, use compare_tasks. Returns "
        "each series' last, lowest and highest value, and with points its curve.",
        request=requests.MetricsRequest,
        result=results.Metrics,
        handler="clearml_ops.commands.metrics:task_metrics",
        positional=("task_id",),
        examples=(
            f"{_EXAMPLE_ID} --metric loss --plot",
            f"{_EXAMPLE_ID} --all --format csv",
            f"{_EXAMPLE_ID} --png curves.png",
        ),
    ),
    _read(
        command="tasks compare",
        tool="compare_tasks",
        description="Compare tasks. Shows the parameters that differ beside the metrics, and can overlay curves.",
        guidance="Compare several tasks, by ids from list_tasks; check_task_metrics gives a verdict instead. "
        "Returns the parameters that differ, and each task's metrics. Name the metrics to keep the result short.",
        request=requests.CompareRequest,
        result=results.Comparison,
        handler="clearml_ops.commands.metrics:compare_tasks",
        positional=("task_ids",),
        examples=(f"{_EXAMPLE_ID} 90d6d436 --metric loss/val --plot",),
    ),
    _read(
        command="tasks logs",
        tool="get_task_logs",
        description="Show the end of a task's log. Progress bars are reduced to their last state.",
        guidance="Read the end of a task's log, when get_task_info does not explain a failure. Returns the last "
        "lines, and a cursor for earlier ones.",
        request=requests.LogsRequest,
        result=results.Log,
        handler="clearml_ops.commands.tasks:task_log",
        positional=("task_id",),
        examples=(f"{_EXAMPLE_ID} --tail 20", f"{_EXAMPLE_ID} --follow"),
    ),
    _read(
        command="tasks artifacts",
        tool="get_task_artifacts",
        description="List a task's artifacts. Gives each one's address, size and hash.",
        guidance="List a task's files, by an id from list_tasks[; its weights are under get_model_artifacts]. Returns "
        "names, addresses, sizes and hashes, for download_task_artifact.",
        request=requests.ArtifactsRequest,
        result=results.Artifacts,
        handler="clearml_ops.commands.tasks:task_artifacts",
        positional=("task_id",),
        examples=(_EXAMPLE_ID,),
    ),
    _write(
        command="tasks download",
        tool="download_task_artifact",
        may_be_long=True,
        description="Download a task's artifacts. Checks their hashes, and writes all of the files or none.",
        guidance="Save a task's artifacts to a folder, after get_task_artifacts has named them[; for weights, use "
        "download_model]. Returns the files written.",
        request=requests.DownloadArtifactRequest,
        result=results.Download,
        handler="clearml_ops.commands.downloads:download_artifact",
        positional=("task_id", "artifact"),
        examples=(f"{_EXAMPLE_ID} adapter --extract --output my-adapter",),
    ),
    _read(
        command="tasks projects",
        tool="list_projects",
        description="List projects. Returns a page of their ids and full paths.",
        guidance="List the projects, to learn the project_name that list_tasks and get_project_stats take. Returns a "
        "page of ids and full paths.",
        request=requests.ProjectsRequest,
        result=results.ProjectPage,
        handler="clearml_ops.commands.listing:list_projects",
        positional=("pattern",),
        examples=("lora",),
    ),
    _read(
        command=None,
        tool="find_project_by_pattern",
        description="Find projects by a part of their path. Returns a page of their ids and full paths.",
        guidance="Find projects by a part of their path, when list_projects gives too many. Returns a page of ids and "
        "full paths.",
        request=requests.FindProjectRequest,
        result=results.ProjectPage,
        handler="clearml_ops.commands.listing:list_projects",
    ),
    _read(
        command="tasks stats",
        tool="get_project_stats",
        description="Count a project's tasks. Gives the counts by state and by type, with child projects included.",
        guidance="Count the tasks in a project from list_projects and its children; list_tasks gives the tasks "
        "themselves. Returns counts by state and by type.",
        request=requests.StatsRequest,
        result=results.ProjectStats,
        handler="clearml_ops.commands.listing:project_stats",
        positional=("project_name",),
        examples=("LLM/finetune",),
    ),
    _read(
        command="tasks wait",
        tool="wait_for_task",
        description="Wait for a task to end. A task that fails or is stopped gives exit code 1, and a timeout gives 5.",
        guidance="Block until a task[, such as one from start_lora_training,] ends; get_task_info does not wait. "
        "Returns the task, its adapter and losses. After a timeout error, call it again.",
        request=requests.WaitRequest,
        result=results.FinishedTask,
        handler="clearml_ops.commands.tasks:wait_for_task",
        positional=("task_id",),
        tool_defaults={"timeout": 50},  # many clients give up after a minute
        examples=(f"{_EXAMPLE_ID} --timeout 3600",),
    ),
    _read(
        command="tasks check",
        tool="check_task_metrics",
        description="Check a task's metrics against conditions. Exits with 6 if one fails or its metric is missing.",
        guidance="Check a finished task against conditions such as eval_loss<0.9, or against a baseline task; "
        "get_task_metrics names the metrics. Returns passed, and each verdict.",
        request=requests.CheckRequest,
        result=results.Check,
        handler="clearml_ops.commands.check:check_task",
        positional=("task_id", "conditions"),
        examples=(f'{_EXAMPLE_ID} "eval_loss<0.9"', f'{_EXAMPLE_ID} "eval_loss<=baseline+2%" --baseline 90d6d436'),
    ),
    Operation(
        command="tasks push",
        tool="push_task",
        description="Send a local run to ClearML. Sends only what the server lacks, so it is safe to repeat.",
        guidance="Send a local run from list_tasks to the configured ClearML server, if it was not tracked there. "
        "Safe to repeat. Returns its ClearML task and model ids.",
        request=requests.PushRequest,
        result=results.Push,
        safety=Safety(read_only=False, destructive=False, idempotent=True, open_world=True),
        handler="clearml_ops.commands.push:push_task",
        positional=("task_id",),
        examples=("local-3f9c2a71d0be",),
    ),
    _manage(
        command="tasks update",
        tool="update_task",
        description="Rename, tag, archive or enqueue a task. A tracked run changes both locally and in ClearML.",
        guidance="Rename, tag or archive a task from list_tasks, or enqueue a stopped job again. Safe to repeat. "
        "Returns the task.",
        request=requests.UpdateTaskRequest,
        result=results.TaskInfo,
        handler="clearml_ops.commands.updates:update_task",
        positional=("task_id",),
        examples=(f"{_EXAMPLE_ID} --add-tag candidate --name best-so-far", f"{_EXAMPLE_ID} --clearml-queue gpu"),
    ),
    Operation(
        command="tasks delete",
        tool=None,
        description="Forget a local run. Its ClearML task stays, and so do its files unless {--files} is given.",
        request=requests.DeleteRequest,
        result=results.Deleted,
        safety=Safety(read_only=False, destructive=True, idempotent=False, open_world=False),
        handler="clearml_ops.commands.delete:delete_task",
        positional=("task_id",),
        examples=("local-3f9c2a71d0be --files",),
    ),
    _read(
        command="tasks queues",
        tool="list_queues",
        description="List ClearML's queues. Gives each one's workers and waiting tasks.",
        guidance="List ClearML's queues; get_task_info says where one task is. Returns a page of them, with their "
        "workers and waiting tasks.",
        request=PageRequest,
        result=results.QueuePage,
        handler="clearml_ops.commands.listing:list_queues",
        examples=("--json",),
    ),
    _read(
        command="tasks datasets",
        tool="list_datasets",
        description="List ClearML's datasets, newest first. To train on one, pass {--data} clearml://ID.",
        guidance="List ClearML's datasets[; inspect_training_data reads one as clearml://ID]. Returns a page of their "
        "versions.",
        request=requests.DatasetsRequest,
        result=results.DatasetPage,
        handler="clearml_ops.commands.listing:list_datasets",
        examples=("--project LLM",),
    ),
    _manage(
        command="models update",
        tool="update_model",
        description="Rename, tag, archive or publish a model. A local model shares its name and tags with its run.",
        guidance="Rename, tag, archive or publish a model from list_models. Safe to repeat. Returns the model.",
        request=requests.UpdateModelRequest,
        result=results.ModelInfo,
        handler="clearml_ops.commands.updates:update_model",
        positional=("model_id",),
        examples=("47d9fe1a --add-tag production --publish",),
    ),
    _read(
        command="models list",
        tool="list_models",
        description="List models, newest first. The local ones are the adapters of finished runs.",
        guidance="List stored models in ClearML, or local adapters[; for what can be chatted with, use "
        "list_session_models]. Returns a page of models with their ids.",
        request=requests.ListModelsRequest,
        result=results.ModelPage,
        handler="clearml_ops.commands.models:list_models",
        examples=("--project LLM --tag candidate",),
    ),
    _read(
        command="models show",
        tool="get_model_info",
        description="Show a model, or a task's models. Gives the metadata and the configuration.",
        guidance="Describe a model from list_models, or a task's models; give model_id or task_id. Returns metadata "
        "and configuration; get_model_artifacts has the files.",
        request=requests.ModelRequest,
        result=results.ModelInfo,
        handler="clearml_ops.commands.models:show_model",
        positional=("model_id",),
        examples=("47d9fe1a", f"--task {_EXAMPLE_ID}"),
    ),
    _read(
        command="models artifacts",
        tool="get_model_artifacts",
        description="List the files of a model, or of a task's models. Gives their addresses.",
        guidance="List the files of a model from list_models, or of a task's models; give model_id or task_id. "
        "Returns their addresses; download_model fetches them.",
        request=requests.ModelFilesRequest,
        result=results.ModelFiles,
        handler="clearml_ops.commands.models:model_artifacts",
        positional=("model_id",),
        examples=("47d9fe1a",),
    ),
    _write(
        command="models download",
        tool="download_model",
        may_be_long=True,
        description="Download a model. A task's id gives the last model that it made.",
        guidance="Save a model from list_models, or a task's last one, to a folder[; create_session needs no "
        "download]. Returns the files written.",
        request=requests.DownloadModelRequest,
        result=results.Download,
        handler="clearml_ops.commands.downloads:download_model",
        positional=("model_id",),
        examples=("47d9fe1a --extract --output my-adapter",),
    ),
)
