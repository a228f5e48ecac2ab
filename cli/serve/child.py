"""The process for one heavy tool call. A request comes on standard input, and closing that cancels it."""

import json
import os
import signal
import sys
import threading
import traceback
from typing import Any, TextIO

from mlkit_core.errors import explain
from mlkit_core.progress import Level, Progress

from ..commands import hide_torch
from .tools import TOOLS


class _Relay(Progress):
    def __init__(self, server: TextIO) -> None:
        super().__init__()
        self._server = server

    def send(self, **message: Any) -> None:
        self._server.write(json.dumps(message) + "\n")

    def show(self, message: str, level: Level) -> None:
        self.send(note=message)

    def advance(self, done: int, total: int, unit: str = "step", **figures: float) -> None:
        self.send(advance=[done, total, unit])


def main(tool: str) -> None:
    relay = _Relay(os.fdopen(os.dup(1), "w", buffering=1))
    os.dup2(2, 1)
    operation = TOOLS[tool]
    request = operation.request.model_validate_json(sys.stdin.buffer.readline())
    if not operation.needs_torch(request):
        hide_torch()

    def stop_with_server() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    try:
        with relay.handling_signals():
            threading.Thread(target=stop_with_server, daemon=True).start()
            relay.send(result=json.loads(operation.run(request, relay).model_dump_json(ensure_ascii=True)))
    except (KeyboardInterrupt, BrokenPipeError):
        return
    except Exception as raised:  # noqa: BLE001 - the last stop
        if (error := explain(raised)).code == "internal_error":
            traceback.print_exc()
        relay.send(error=error.pack())


if __name__ == "__main__":
    main(sys.argv[1])
