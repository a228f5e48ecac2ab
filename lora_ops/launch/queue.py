"""Runs that take turns. A slot to train in is a lock, so the queue needs no process to keep it."""

import time
from contextlib import ExitStack, suppress

from filelock import Timeout

from mlkit_core.errors import Interrupted, Unavailable
from mlkit_core.locks import named_lock
from mlkit_core.progress import Progress
from mlkit_core.store.recorder import RunRecorder
from mlkit_core.store.runs import queued_runs

POLL_SECONDS = 0.5
MAX_QUEUED = 32


def require_room_in_queue() -> None:
    if len(queued_runs()) >= MAX_QUEUED:
        hint = "Wait for one with mlkit tasks wait, or stop one with mlkit optimize cancel."
        raise Unavailable("queue_full", f"{MAX_QUEUED} runs are already waiting.", hint)


def take_slot(recorder: RunRecorder, slots: int, held: ExitStack) -> bool:
    """Take a free slot unless an earlier run waits for it, and record whether this one has to wait."""
    taken = False
    if [run.id for run in queued_runs()[:1]] in ([], [recorder.id]):
        for slot in range(slots):
            with suppress(Timeout):
                taken = taken or bool(held.enter_context(named_lock(f"training place {slot}").acquire(timeout=0)))
    recorder.set_queued(not taken)
    return taken


def wait_for_slot(recorder: RunRecorder, slots: int, held: ExitStack, progress: Progress) -> None:
    progress.note("Waiting for another run to end")
    while not take_slot(recorder, slots, held):
        if recorder.stop_wanted():
            raise Interrupted("stopped", "Stopped while it was waiting in the queue.", "Start it again.")
        time.sleep(POLL_SECONDS)
