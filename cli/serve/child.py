"""The process for one heavy tool call."""

import json
from typing import Any

from mlkit_core.process import Channel

from ..commands import hide_torch
from .catalog import TOOLS


def main(call: dict[str, str], channel: Channel) -> Any:
    operation = TOOLS[call["tool"]]
    request = operation.request.model_validate_json(call["request"])
    if not operation.needs_torch(request):
        hide_torch()
    with channel.relaying_python_warnings():
        return json.loads(operation.run(request, channel).model_dump_json(ensure_ascii=True))
