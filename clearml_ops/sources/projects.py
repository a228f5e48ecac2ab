"""Finds and creates a ClearML server's projects by name, and says where their files go."""

import re

from clearml_ops.server.client import Client
from clearml_ops.sources.server_documents import Document
from clearml_ops.sources.server_values import padded_name
from mlkit_core.errors import BadInput


def find_or_create_project(client: Client, name: str) -> str:
    """Return the id of the project with this name, after creating it if there is none."""
    if project := _find_project(client, name):
        return str(project["id"])
    try:
        return str(client.call("projects.create", name=padded_name(name), description="")["id"])
    except BadInput:
        if project := _find_project(client, name):  # Another run has just created it.
            return str(project["id"])
        raise


def output_destination(client: Client, project_name: str) -> str:
    """Return the address under which a project's files go: its own, this machine's default, or the file server."""
    project = _find_project(client, project_name) or {}
    return project.get("default_output_destination") or client.settings.default_output or client.settings.files


def _find_project(client: Client, name: str) -> Document | None:
    pattern = f"^{re.escape(padded_name(name).strip('/'))}$"
    fields = ["id", "default_output_destination"]
    projects = client.call("projects.get_all", name=pattern, only_fields=fields, search_hidden=True)["projects"]
    return projects[0] if projects else None
