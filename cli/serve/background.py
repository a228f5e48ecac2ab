"""Runs a long tool call in a process that outlives the server, since many clients give up on a call after a minute.

The call's progress and its outcome are kept in a file under MLKIT_HOME, so any server can wait for it. Its process
holds a lock while it lives, so a call without an outcome whose lock is free has died.
"""

import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mlkit_core.errors import Failed, Interrupted, MlkitError, NotFound, Unavailable, explain
from mlkit_core.home import home_folder
from mlkit_core.locks import is_held, lock_free_slot, named_lock
from mlkit_core.operation import Operation, Repeatable, Request
from mlkit_core.process import Channel, Child
from mlkit_core.progress import LineProgress, Progress
from mlkit_core.store.stored_results import KEPT_SECONDS
from mlkit_core.text import digest_of

from .call_operations import CallRequest, CallState, FinishedCall, WaitForCallRequest
from .child import call_for, run_call

MAX_RUNNING = 2
MAX_ALIVE = 32
POLL_SECONDS = 0.2


class _Record(BaseModel):
    """The content of a call's file."""

    tool: str
    progress: str = "It is starting"
    result: dict[str, Any] | None = None
    error: list[str] | None = None
    """This is a packed `MlkitError`."""


class FailedCall(Exception):
    """Carries the error of a call that was waited for, so that its hint can name that call's own tool."""

    def __init__(self, tool: str, error: MlkitError) -> None:
        super().__init__(tool, error)
        self.tool = tool
        self.error = error


def start_call(operation: Operation[Any, Any], request: Request) -> dict[str, Any]:
    """Start the call, and return its id as soon as its process holds its lock. A retry gets the same id."""
    _forget_old_calls()
    key = request.request_key() if isinstance(request, Repeatable) else None
    call_id = f"call-{digest_of(key) if key else uuid.uuid4().hex}"
    with named_lock(f"start of {call_id}"):
        is_retry = is_held(call_id) or (_file(call_id, ".json").exists() and _read(call_id).result is not None)
        if not is_retry:
            _start_process(call_id, operation, request)
    return {"call_id": call_id}


def _start_process(call_id: str, operation: Operation[Any, Any], request: Request) -> None:
    if sum(is_held(path.stem) for path in home_folder("calls").glob("*.json")) >= MAX_ALIVE:
        message = f"{MAX_ALIVE} calls are already in the background."
        raise Unavailable("queue_full", message, "Wait for one with wait_for_call.")
    _file(call_id, ".stop").unlink(missing_ok=True)  # An earlier try may have been cancelled.
    argument = {"id": call_id, "call": call_for(operation, request)}
    Child(__name__, argument, detached=True, log=_file(call_id, ".log")).result(Progress())


def wait_for_call(request: WaitForCallRequest, progress: Progress) -> FinishedCall:
    """Return a call's result once it has ended, or raise its error."""
    record = _wait_until_ended(request.call_id, request.timeout, progress)
    if record.result is None:
        raise FailedCall(record.tool, _error_of(record))
    return FinishedCall(call_id=request.call_id, tool=record.tool, status="completed", result=record.result)


def cancel_call(request: CallRequest, progress: Progress) -> CallState:
    """Ask a call to stop, and wait until it has ended."""
    _read(request.call_id)
    _file(request.call_id, ".stop").touch()
    record = _wait_until_ended(request.call_id, 50, progress)
    if record.result is not None:
        return CallState(call_id=request.call_id, tool=record.tool, status="completed")
    was_stopped = isinstance(_error_of(record), Interrupted)
    return CallState(call_id=request.call_id, tool=record.tool, status="stopped" if was_stopped else "failed")


def main(argument: dict[str, Any], channel: Channel) -> None:
    """Run a call in its own process, and record how it ends."""
    call_id = argument["id"]
    record = _Record(tool=argument["call"]["tool"])

    def show(line: str) -> None:
        record.progress = line
        _write(call_id, record)

    progress = LineProgress(show)
    with named_lock(call_id), ExitStack() as held_slot:
        _write(call_id, record)
        channel.send(result="started")
        try:
            with progress.handling_signals(), progress.polling(_file(call_id, ".stop").exists), progress.interrupting():
                _wait_for_slot(held_slot, progress)
                record.result = run_call(argument["call"], progress)
        except BaseException as error:
            record.error = explain(error).pack()
            raise
        finally:
            _write(call_id, record)


def _wait_for_slot(held: ExitStack, progress: Progress) -> None:
    progress.note("It is waiting for other calls to end")
    while not lock_free_slot("background call", MAX_RUNNING, held):
        progress.check_stop()
        time.sleep(POLL_SECONDS)
    progress.note("It has begun")


def _wait_until_ended(call_id: str, timeout: float, progress: Progress) -> _Record:
    deadline = time.monotonic() + timeout
    while True:
        is_alive = is_held(call_id)  # This is asked first, so that a call which has ended has its outcome in the file.
        record = _read(call_id)
        if not is_alive:
            return record
        if time.monotonic() >= deadline:
            message = f"The call of {record.tool} has not ended. {record.progress.rstrip('.')}."
            raise Unavailable("timeout", message, "Wait again with wait_for_call.")
        progress.check_stop()
        progress.note(record.progress)
        time.sleep(POLL_SECONDS)


def _error_of(record: _Record) -> MlkitError:
    """Return the error of a call that has ended without a result."""
    if not record.error:
        return Failed("process_died", "The call's process died.", "Memory may have run out; free some.")
    error = MlkitError.unpack(record.error)
    if isinstance(error, Interrupted):
        return Interrupted("cancelled", "The call was cancelled.", f"To have its result, call {record.tool} again.")
    return error


def _file(call_id: str, suffix: str) -> Path:
    return home_folder("calls") / f"{call_id}{suffix}"


def _read(call_id: str) -> _Record:
    try:
        return _Record.model_validate_json(_file(call_id, ".json").read_bytes())
    except FileNotFoundError:
        message = f"There is no call {call_id}. Calls are kept for 30 days."
        raise NotFound("call_not_found", message, "Check the id.") from None


def _write(call_id: str, record: _Record) -> None:
    new_file = _file(call_id, ".new")
    new_file.write_text(record.model_dump_json(ensure_ascii=True), encoding="utf-8")
    new_file.replace(_file(call_id, ".json"))


def _forget_old_calls() -> None:
    for path in home_folder("calls").iterdir():
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > KEPT_SECONDS:
                path.unlink()
