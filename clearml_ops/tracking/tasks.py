"""Creates the ClearML task for a run, and writes the run's parameters to it."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from clearml_ops.domain.entities import DATASET_SCHEME, PARAMETER_SECTION
from clearml_ops.server.client import Client
from clearml_ops.sources.projects import find_or_create_project, output_destination
from clearml_ops.sources.server_values import padded_name
from clearml_ops.tracking.requirements import job_requirements
from clearml_ops.tracking.script import NO_USER_CODE, UserCode, job_script
from mlkit_core.text import digest_of

RECORDED_PARAMETERS = "mlkit"
"""This configuration object holds the parameters as mlkit wrote them, so that a job can tell which were edited."""
DATASETS_SECTION = "Datasets"
"""The web app links the ids in this parameter section to their datasets."""
_REQUEST_TAG_PREFIX = "mlkit-request:"


def create_task(
    client: Client,
    *,
    name: str,
    project: str,
    tags: Sequence[str],
    parameters: Mapping[str, Any],
    facts: Mapping[str, Any],
    code: UserCode = NO_USER_CODE,
    **other_fields: Any,
) -> str:
    """Create a draft task that an agent can run, and its project if need be. Return the task's id.

    The task is made in one call, so that no failure leaves half of one.
    """
    hyperparams: dict[str, dict[str, Any]] = {}
    for entry in _hyperparams(parameters, PARAMETER_SECTION):
        section = hyperparams.setdefault(entry["section"], {})
        section[entry["name"]] = entry
    requirements = job_requirements(output_destination(client, project), parameters.get("report_to", []))
    script = job_script(client, requirements, code)
    script |= {"version_num": facts.get("commit", ""), "branch": facts.get("branch", "")}
    created = client.call_once(
        "tasks.create",
        name=padded_name(name),
        project=find_or_create_project(client, project),
        type="training",
        tags=list(tags),
        script=script,
        hyperparams=hyperparams,
        configuration={RECORDED_PARAMETERS: _recorded_parameters(parameters)},
        **other_fields,
    )
    return str(created["id"])


def send_parameters(client: Client, task_id: str, parameters: Mapping[str, Any], section: str) -> None:
    """Write the parameters into a section of an existing task, and record them as mlkit's own values."""
    if section == PARAMETER_SECTION:
        # A clone would otherwise still link to its original's data.
        client.call("tasks.delete_hyper_params", task=task_id, hyperparams=[{"section": DATASETS_SECTION}], force=True)
    client.call("tasks.edit_hyper_params", task=task_id, hyperparams=_hyperparams(parameters, section), force=True)
    client.call("tasks.edit_configuration", task=task_id, configuration=[_recorded_parameters(parameters)], force=True)


def create_once(client: Client, request_key: str | None, create: Callable[[list[str]], str]) -> str:
    """Return the id of the task that an earlier try of this request made, or else call `create` for a new one.

    `create` must give the task the system tags that it is passed. They identify it if the server's answer is lost.
    """
    if request_key is None:
        return create([])
    tags = [_REQUEST_TAG_PREFIX + digest_of(request_key)]
    query = {"system_tags": tags, "only_fields": ["id"], "order_by": ["created"], "search_hidden": True}
    earlier = client.call("tasks.get_all_ex", **query)["tasks"]
    return str(earlier[0]["id"]) if earlier else create(tags)


def _hyperparams(parameters: Mapping[str, Any], section: str) -> list[dict[str, str]]:
    """Return the parameters in the server's form, followed by a link to each ClearML dataset that they name."""
    entries = [hyperparam(section, name, value) for name, value in parameters.items()]
    for name in ("data", "eval_data"):
        value = parameters.get(name) or []
        data_sources = value if isinstance(value, list) else [value]
        for number, data_source in enumerate(data_sources, start=1):
            if data_source.startswith(DATASET_SCHEME):
                link_name = name if number == 1 else f"{name}_{number}"
                entries.append(hyperparam(DATASETS_SECTION, link_name, data_source.removeprefix(DATASET_SCHEME)))
    return entries


def hyperparam(section: str, name: str, value: Any) -> dict[str, str]:
    """Return one parameter as the server stores it: as text, with the name of its type."""
    if value is None:
        return {"section": section, "name": name, "value": "", "type": ""}
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)
    return {"section": section, "name": name, "value": text, "type": type(value).__name__}


def _recorded_parameters(parameters: Mapping[str, Any]) -> dict[str, str]:
    return {
        "name": RECORDED_PARAMETERS,
        "type": "json",
        "value": json.dumps(parameters, indent=1),
        "description": "The Args as mlkit last wrote them. To change a setting, edit Args.",
    }
