"""Runs one heavy tool call in a child process."""

import json
from typing import Any

from mlkit_core.operation import Operation, Request
from mlkit_core.process import Channel
from mlkit_core.progress import Progress

from ..without_torch import block_torch_import
from .catalog import TOOLS


def call_for(operation: Operation[Any, Any], request: Request) -> dict[str, str]:
    """Return what a child process needs to run the request."""
    return {"tool": str(operation.tool), "request": request.model_dump_json(exclude_unset=True)}


def run_call(call: dict[str, str], progress: Progress) -> dict[str, Any]:
    """Run the tool that `call` names on its request, and return the result's JSON document."""
    operation = TOOLS[call["tool"]]
    request = operation.request.model_validate_json(call["request"])
    if not operation.needs_torch(request):
        block_torch_import()
    with progress.relaying_python_warnings():
        result = operation.run(request, progress)
        return dict(json.loads(result.model_dump_json(ensure_ascii=True)))


def main(call: dict[str, str], channel: Channel) -> dict[str, Any]:
    return run_call(call, channel)
