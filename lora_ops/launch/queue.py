"""Makes local runs take turns. Each slot to train in is a file lock, so the queue needs no process to manage it."""

import time
from contextlib import ExitStack

from mlkit_core.errors import Interrupted, Unavailable
from mlkit_core.locks import lock_free_slot
from mlkit_core.progress import Progress
from mlkit_core.spelling import command
from mlkit_core.store.recorder import RunRecorder
from mlkit_core.store.runs import queued_runs

POLL_SECONDS = 0.5
MAX_QUEUED = 32


def require_room_in_queue() -> None:
    """Raise if too many runs are already waiting."""
    if len(queued_runs()) >= MAX_QUEUED:
        hint = f"Wait for one with {command('tasks wait')}, or stop one with {command('optimize cancel')}."
        raise Unavailable("queue_full", f"{MAX_QUEUED} runs are already waiting.", hint)


def take_slot(recorder: RunRecorder, slots: int, held: ExitStack) -> bool:
    """Try to take one of `slots` slots until `held` closes, and return whether that worked.

    A run never passes one that has waited longer. If it gets no slot, it is recorded as queued.
    """
    waiting = queued_runs()
    is_next = not waiting or waiting[0].id == recorder.id
    has_slot = is_next and lock_free_slot("training place", slots, held)
    recorder.set_queued(not has_slot)
    return has_slot


def wait_for_slot(recorder: RunRecorder, slots: int, held: ExitStack, progress: Progress, hint: str) -> None:
    """Block until the run has a slot. If it is cancelled first, raise an error with this hint."""
    progress.note("Waiting for another run to end")
    while not take_slot(recorder, slots, held):
        if recorder.stop_wanted():
            raise Interrupted("stopped", "Stopped while it was waiting in the queue.", hint)
        time.sleep(POLL_SECONDS)
