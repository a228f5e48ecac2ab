"""The worker. It answers one job at a time, and exits when it is idle, out of date, or its socket is gone."""

import json
import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from filelock import Timeout

from mlkit_core.confinement import lift_confinement
from mlkit_core.home import move_to
from mlkit_core.locks import named_lock
from mlkit_core.process import Channel
from session_ops.backends.interface import LocalModel, Question
from session_ops.worker.protocol import LOCK, address, send, version

IDLE_SECONDS = 600
_FROM_THE_ENVIRONMENT = {"model_not_found", "hub_access_denied", "hub_unreachable"}
"""After these the worker exits, so that the next one has the caller's corrected variables."""


def serve(path: Path, idle_seconds: float) -> None:
    own_version = version()
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen(128)
        listener.settimeout(0.5)
        last_used, wanted = time.monotonic(), True
        while wanted and path.exists() and time.monotonic() - last_used < idle_seconds:
            with suppress(TimeoutError), listener.accept()[0] as connection:
                with suppress(ConnectionError):  # the caller has cancelled
                    wanted = _answer(connection, own_version)
                if not wanted:
                    path.unlink(missing_ok=True)  # before the caller looks again
                last_used = time.monotonic()
        path.unlink(missing_ok=True)


def _answer(connection: socket.socket, own_version: str) -> bool:
    """Whether to go on."""
    send(connection, own_version)
    connection.settimeout(30)
    with connection.makefile("rb") as lines:
        if not (line := lines.readline()).endswith(b"\n"):
            return True
    if (job := json.loads(line)) is None:
        return False
    channel = Channel(connection.sendall)
    try:
        from session_ops.backends.local import LocalBackend

        backend, question = LocalBackend(LocalModel(**job["model"])), Question(**job["question"])
        reply = backend.reply(question, lambda text: channel.send(text=text), channel)
    except (ConnectionError, TimeoutError):
        return True
    except Exception as raised:  # noqa: BLE001 - the caller reports it
        return channel.fail(raised).code not in {*_FROM_THE_ENVIRONMENT, "internal_error"}
    channel.send(result=reply.model_dump())
    return True


def main(argument: None, channel: Channel) -> None:
    lift_confinement()  # each caller has checked the paths against its own
    move_to(Path("/"))
    with suppress(Timeout), named_lock(LOCK).acquire(timeout=1):
        serve(address(), float(os.environ.get("MLKIT_WORKER_IDLE_SECONDS") or IDLE_SECONDS))
    sys.stderr.flush()
    os._exit(0)  # unloading torch takes seconds, during which the memory is not free for the next worker
