"""Writes a run to the store while it trains."""

import getpass
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from filelock import Timeout

from mlkit_core.errors import BadInput, Interrupted, Misconfigured, MlkitError, NotFound, explain
from mlkit_core.locks import named_lock
from mlkit_core.spelling import command
from mlkit_core.store import history
from mlkit_core.store.database import transaction
from mlkit_core.store.history import Series
from mlkit_core.store.runs import StopRequest, complete_if_saved, complete_run, delete_run, update_run

_RESTORED_COLUMNS = ("status", "status_reason", "finished", "updated", "output", "attempt")
"""A resume that is refused puts these columns back as they were."""
_CREATE_OR_REOPEN = """
    INSERT INTO runs (id, name, project, tags, user, output, parameters, status, created, updated)
    VALUES (?, ?, ?, ?, ?, ?, ?, 'in_progress', ?, ?)
    ON CONFLICT (id) DO UPDATE SET status = 'in_progress', status_reason = '', stop_wanted = 0,
        finished = NULL, output = excluded.output, updated = excluded.updated, attempt = attempt + 1
"""


class RunRecorder:
    """Stores the log, metrics and status of one run. `recording` makes one."""

    def __init__(self, run_id: str) -> None:
        self.id = run_id
        self.has_begun = False
        self.is_watched = False
        """This is True once the caller has left with the run's id, and can learn of a refusal only from the store."""

    def log(self, text: str, level: Literal["info", "warning", "error"] = "info") -> None:
        """Add a message to the run's log."""
        with transaction() as db:
            db.execute(
                "INSERT INTO logs (run_id, level, text, time) VALUES (?, ?, ?, ?)", (self.id, level, text, time.time())
            )

    def start_at(self, step: int, total_steps: int, parameters: Mapping[str, Any]) -> None:
        """Record the resolved settings, and forget points past `step`: a resumed run takes those steps again."""
        self.has_begun = True
        history.forget_after(self.id, step)
        self._update(step=step, total_steps=total_steps, parameters=json.dumps(parameters))

    def add_facts(self, facts: Mapping[str, Any]) -> None:
        """Merge facts about the run's machine, code or data into those that are stored."""
        with transaction() as db:
            db.execute("UPDATE runs SET facts = json_patch(facts, ?) WHERE id = ?", (json.dumps(facts), self.id))

    def report(self, step: int, values: Mapping[Series, float], pace: tuple[float, float] | None = None) -> None:
        """Store a step's metrics. `pace` holds the seconds per step and the tokens per second."""
        with transaction() as db:
            history.add_points(db, self.id, step, values)
            db.execute("UPDATE runs SET step = ?, updated = ? WHERE id = ?", (step, time.time(), self.id))
            if pace:
                db.execute("UPDATE runs SET seconds_per_step = ?, tokens_per_second = ? WHERE id = ?", (*pace, self.id))

    def stop_wanted(self) -> bool:
        """Return whether another process has asked the run to stop."""
        return self.stop_request() != StopRequest.NONE

    def stop_request(self) -> StopRequest:
        """Return what another process has asked of the run."""
        with transaction() as db:
            return StopRequest(db.execute("SELECT stop_wanted FROM runs WHERE id = ?", (self.id,)).fetchone()[0])

    def set_queued(self, queued: bool) -> None:
        """Mark the run as waiting for its turn, or as in progress."""
        self._update(status="queued" if queued else "in_progress")

    @contextmanager
    def finishing(self, result_json: str, metrics: Mapping[str, float]) -> Iterator[None]:
        """Complete the run after the block, which saves the adapter.

        The result is stored before the block, in case the process dies just after saving.
        """
        self._update(result=result_json)
        yield
        complete_run(self.id, metrics)

    def fail(self, error: MlkitError) -> None:
        """Mark the run as stopped if it was interrupted, and otherwise as failed."""
        status = "stopped" if isinstance(error, Interrupted) else "failed"
        self.log(str(error), "info" if status == "stopped" else "error")
        self._update(status=status, status_reason=str(error), result=None, finished=time.time())

    def _update(self, **columns: str | float | None) -> None:
        update_run(self.id, **columns, updated=time.time())


@contextmanager
def recording(
    run_id: str, *, name: str, project: str, tags: Sequence[str], output: str, parameters: Mapping[str, Any]
) -> Iterator[RunRecorder]:
    """Create or reopen a run, hold its lock, and yield its recorder.

    An exception marks the run as stopped or failed. A refusal before training begins leaves the store as it was.
    """
    try:
        lock = named_lock(run_id).acquire(timeout=1)
    except Timeout:
        hint = f"Stop it with: {command('optimize cancel')} {run_id}"
        raise BadInput("run_in_progress", f"The run {run_id} is still in progress.", hint) from None
    with lock:
        now = time.time()
        with transaction() as db:
            before = db.execute(f"SELECT {', '.join(_RESTORED_COLUMNS)} FROM runs WHERE id = ?", (run_id,)).fetchone()
            db.execute(
                _CREATE_OR_REOPEN,
                (run_id, name, project, json.dumps(list(tags)), _user(), output, json.dumps(parameters), now, now),
            )
        recorder = RunRecorder(run_id)
        try:
            yield recorder
        except BaseException as raised:
            error = explain(raised)
            # On a full disk these writes fail too. The freed lock then shows that the run has ended.
            with suppress(MlkitError):
                is_refused = not recorder.has_begun and _is_refusal(error)
                if is_refused and not recorder.is_watched:
                    _undo_attempt(run_id, before, since=now)
                elif is_refused and before:
                    recorder.log(str(error), "error")
                    update_run(run_id, **dict(before, status_reason=f"Not resumed: {error}"))
                elif not complete_if_saved(run_id, Path(output)):
                    recorder.fail(error)
            raise


def _is_refusal(error: MlkitError) -> bool:
    """Return whether the error says that a run cannot start as asked, rather than that its training went wrong."""
    return isinstance(error, BadInput | NotFound | Misconfigured) or error.code in ("does_not_fit", "hub_unreachable")


def _undo_attempt(run_id: str, before: Mapping[str, Any] | None, since: float) -> None:
    """Delete a new run, or give a reopened one back the columns and the log that it had before."""
    if before is None:
        delete_run(run_id)
        return
    update_run(run_id, **before)
    with transaction() as db:
        db.execute("DELETE FROM logs WHERE run_id = ? AND time >= ?", (run_id, since))


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return ""
